"""For the inline launcher, which has no process to kill: an exception in a thread that is stuck."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from repertory.launch.nodes import heartbeat as health

_SIGNAL = getattr(signal, "SIGUSR1", None)
_STOP_SECONDS = 2.0


class Stalled(BaseException):
    """Not an Exception, so that an environment's own handlers let it through."""

    def __init__(self, complaint: str, seconds: float) -> None:
        super().__init__(complaint)
        self.seconds = seconds


class Watchdog:
    """Works only in the main thread, and only where the stuck code lets Python's signal handlers run.

    Attributes:
        pulse: to be turned by the launcher's loop.
        armed: whether a worker has the thread now.
        expendable: whether that worker may be cut short in order to stop in time.
        stopping_for: the seconds that it has had to stop in.
    """

    def __init__(self, timeout: float | None, stopping: Callable[[], bool]) -> None:
        self.pulse, self._watch, self._stopping = health.Pulse(), health.Watch(timeout), stopping
        self.armed = self.expendable = False
        self.stopping_for = 0.0
        self._stalled: Stalled | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        main = threading.current_thread() is threading.main_thread()
        if _SIGNAL is not None and main and signal.getsignal(_SIGNAL) is not None:
            self._previous = signal.signal(_SIGNAL, self._handle)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if _SIGNAL is not None and self._thread.ident is not None:
            self._done.set()
            self._thread.join()
            signal.signal(_SIGNAL, self._previous)

    def _run(self) -> None:
        while not self._done.wait(health.BEAT_SECONDS):
            self._watch.hear(self.pulse.read())
            self.stopping_for += health.BEAT_SECONDS * self._stopping()
            if self._watch.is_overdue(health.BEAT_SECONDS) or (
                self.expendable and self.stopping_for >= _STOP_SECONDS
            ):
                self._stalled = Stalled(self._watch.complaint, self._watch.seconds)
                self._watch.hear(health.IDLE)
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL or 0)

    def _handle(self, number: int, frame: Any) -> None:
        stalled, self._stalled = self._stalled, None
        if stalled and self.armed:
            raise stalled
        if not stalled and callable(self._previous):
            self._previous(number, frame)
