"""A small process that kills its parent if that cannot answer Ctrl-C: `python signal_guard.py NUMBERS...`.

Native code that holds the GIL keeps all of the parent's Python from running. Standard input is a socket. On
it the guard gets the number of each of the parent's signals, which it sends back, and signs of life.
"""

import os
import select
import signal
import sys

ALIVE = b"\0"
_SECONDS, _TICK_SECONDS = 8, 0.25


def _guard(stop_signals: set[int]) -> None:
    parent, is_stopping, silent_ticks = os.getppid(), False, 0
    while os.getppid() == parent:
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            if not (data := os.read(0, 256)):
                return
            silent_ticks = 0 if ALIVE in data else silent_ticks
            is_stopping |= bool(stop_signals.intersection(data))
            os.write(0, data.replace(ALIVE, b""))
        elif is_stopping:
            silent_ticks += 1  # Ticks are counted and not seconds, so that a pause by Ctrl-Z does not count.
        if silent_ticks * _TICK_SECONDS >= _SECONDS:
            try:
                print(
                    f"repertory: native code has held Python's GIL for {_SECONDS} s since the signal, so "
                    "the process is killed. Any earlier checkpoint is whole.",
                    file=sys.stderr,
                )
            finally:
                os.kill(parent, signal.SIGKILL)
            return


if __name__ == "__main__":
    try:
        _guard(set(map(int, sys.argv[1:])))
    except OSError:  # The parent has closed its end.
        sys.exit()
