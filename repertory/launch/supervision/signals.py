"""Treats Ctrl-C, SIGTERM and a closed terminal as requests to stop, while a run lasts."""

import signal
import threading
from typing import Any

_HANG_UP = getattr(signal, "SIGHUP", None)


class StopSignals:
    """The first signal is noted, so that the run can save and end. A second one raises at once.

    Attributes:
        received: the first signal's number, or zero.
        repeated: whether there has been a second.
    """

    def __init__(self) -> None:
        self.received, self.repeated = 0, False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            under_nohup = _HANG_UP is None or signal.getsignal(_HANG_UP) == signal.SIG_IGN
            for number in filter(None, (signal.SIGINT, signal.SIGTERM, None if under_nohup else _HANG_UP)):
                # None means a handler that was not set from Python, and so could not be put back.
                if signal.getsignal(number) is not None:
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def exception(self) -> BaseException:
        """The exception that stands for the signal, to be raised once the run has saved."""
        return KeyboardInterrupt() if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def _handle(self, number: int, _: object) -> None:
        # A closing terminal sends SIGHUP twice, and a logout may add SIGTERM. Neither is a user's impatience.
        if self.received and number != signal.SIGINT and _HANG_UP in (number, self.received):
            return
        if self.received:
            self.repeated = True
            raise self.exception()
        self.received = number
