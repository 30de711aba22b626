"""Stall detection for the inline launcher. It has no process to kill, so it raises in the stuck thread."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from repertory.core.activity import Activity
from repertory.launch.nodes.heartbeat import ProgressMonitor
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS
from repertory.launch.supervision.stall_timer import StallTimer

_SIGNAL = getattr(signal, "SIGUSR1", None)
_STOP_SECONDS = 2.0


class Stalled(BaseException):
    """Interrupts a worker that has stalled. It is no Exception, so that an environment does not catch it."""

    def __init__(self, description: str, seconds: float) -> None:
        super().__init__(description)
        self.seconds = seconds


class Watchdog:
    """It works only in the main thread, and only where the stuck code lets Python's signal handlers run.

    Attributes:
        progress: counts the steps of the launcher's loop.
        armed: whether a worker's code is running now, so that Stalled may be raised.
        may_interrupt: whether that worker may be interrupted just to let the run stop promptly.
        stopping_seconds: how long that worker has had to stop.
    """

    def __init__(self, timeout: float | None, is_stopping: Callable[[], bool]) -> None:
        self.progress, self._timer, self._is_stopping = ProgressMonitor(), StallTimer(timeout), is_stopping
        self.armed = self.may_interrupt = False
        self.stopping_seconds = 0.0
        self._stalled: Stalled | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        in_main_thread = threading.current_thread() is threading.main_thread()
        if _SIGNAL is not None and in_main_thread and signal.getsignal(_SIGNAL) is not None:
            self._previous_handler = signal.signal(_SIGNAL, self._handle)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if _SIGNAL is not None and self._thread.ident is not None:
            self._closed.set()
            self._thread.join()
            signal.signal(_SIGNAL, self._previous_handler)

    def _watch(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            self._timer.hear(self.progress.read())
            self.stopping_seconds += HEARTBEAT_SECONDS * self._is_stopping()
            is_slow_to_stop = self.may_interrupt and self.stopping_seconds >= _STOP_SECONDS
            if self._timer.is_overdue(HEARTBEAT_SECONDS) or is_slow_to_stop:
                self._stalled = Stalled(self._timer.describe(), self._timer.seconds)
                self._timer.hear(Activity.IDLE)
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL or 0)

    def _handle(self, number: int, frame: Any) -> None:
        stalled, self._stalled = self._stalled, None
        if stalled and self.armed:
            raise stalled
        if not stalled and callable(self._previous_handler):  # The signal was somebody else's.
            self._previous_handler(number, frame)


@contextlib.contextmanager
def giving_up_after(timeout: float | None) -> Iterator[None]:
    """Leaves the `with` block, with no error, if its code stalls for `timeout` seconds."""
    with Watchdog(timeout, lambda: False) as watchdog, contextlib.suppress(Stalled):
        watchdog.armed = True
        try:
            yield
        finally:
            watchdog.armed = False
