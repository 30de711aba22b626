"""A small process that kills its parent if native code holds the GIL for too long, so that no Python can run.

It is started as `python gil_monitor.py NUMBERS...`, with the signals that ask for a stop. Standard input is a
socket on which it gets the number of each of the parent's signals, and sends it back. Standard output is a
socket on which the parent shows that it is alive, with lines that say for how many seconds it may be silent.
"""

import contextlib
import math
import os
import select
import signal
import sys

# How long the parent may be silent after one stop signal, and after a second.
SECONDS_TO_STOP, _SECONDS_WHEN_REPEATED = 15, 2
_HINT_SECONDS, _TICK_SECONDS = 3, 0.25
_SIGNALS, _SIGNS_OF_LIFE = 0, 1


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode())


def _is_paused(pid: int) -> bool:
    """Whether SIGSTOP or a debugger has paused a process. Only Linux says so here."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(") ")[2].startswith(("T", "t"))
    return False


def _monitor(stop_signals: set[int]) -> None:
    parent, allowed, silence, stops = os.getppid(), math.inf, 0.0, 0
    while os.getppid() == parent:
        readable = select.select([_SIGNALS, _SIGNS_OF_LIFE], [], [], _TICK_SECONDS)[0]
        for link in readable:
            if not (data := os.read(link, 2**16)):
                return
            if link == _SIGNS_OF_LIFE:
                allowed, silence = float(data.split()[-1]), 0.0
            else:
                os.write(link, data)
                if heard := [number for number in data if number in stop_signals]:
                    # A closing terminal sends SIGHUP twice, which is not a user's impatience.
                    stops, silence = max(1, stops + len(heard) - heard.count(signal.SIGHUP)), 0.0
        # Ticks are counted and not seconds, so that a pause by Ctrl-Z does not count.
        if readable or _is_paused(parent):
            continue
        silence += _TICK_SECONDS
        if stops == 1 and silence == _HINT_SECONDS:
            _say("Waiting for native code to return, so that the run can save. Press Ctrl-C again to end it.")
        if silence >= min(allowed, (math.inf, SECONDS_TO_STOP, _SECONDS_WHEN_REPEATED)[min(stops, 2)]):
            _say(
                "repertory: native code has held Python's GIL for too long, so the process is killed "
                "unsaved. Under --launcher processes, that costs only the restart of an actor."
            )
            return os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # The parent has closed its end.
        _monitor(set(map(int, sys.argv[1:])))
