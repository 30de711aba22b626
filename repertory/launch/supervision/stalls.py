"""Stall detection: from a node's heartbeats, and by a watchdog for work in the caller's own thread."""

import contextlib
import math
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from repertory.launch.nodes.link import ProgressMonitor
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS
from repertory.launch.supervision import signals
from repertory.runtime import nodes
from repertory.runtime.console import say
from repertory.runtime.nodes import SLOW_WORK, Activity

# Compiling, loading and saving are allowed at least this long, however short the stall timeout is.
SLOW_WORK_SECONDS = 600.0
_MAKING_PROGRESS = (Activity.WORKING, Activity.IDLE)
_SIGNAL = getattr(signal, "SIGUSR1", None)
_STOP_SECONDS = 2.0
# Code that has not let the interruption through in this time is taken to be stuck in a native call.
_NATIVE_SECONDS = 1.0


class StallTimer:
    """Adds up how long a node has spent on one activity without making progress.

    Attributes:
        activity: the last one that the node reported. Before its first heartbeat, it is loading its code.
        seconds: the time that it has spent on that activity.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self.activity, self.seconds = timeout, Activity.LOADING, 0.0

    def hear(self, activity: Activity) -> None:
        """Takes a heartbeat. Progress, or a change of activity, restarts the timer."""
        if activity != self.activity or activity in _MAKING_PROGRESS:
            self.activity, self.seconds = activity, 0.0

    def is_overdue(self, elapsed: float) -> bool:
        """Adds `elapsed` seconds, and says whether the node has now stalled."""
        self.seconds += min(elapsed, 1.0)  # A longer gap means that the supervisor itself was suspended.
        if self._timeout is None:
            return False
        if self.activity == Activity.WAITING_FOR_REPLAY:
            # Replay must time out before those who wait for it, so that it is the one to be restarted.
            return self.seconds > 2 * self._timeout + 5
        least = SLOW_WORK_SECONDS if self.activity in SLOW_WORK else 4 * HEARTBEAT_SECONDS
        return self.seconds > max(self._timeout, least)

    def describe(self, is_frozen: bool = False) -> str:
        """The stall, as a phrase to follow the node's name. A frozen process is one that a signal stopped."""
        activity = Activity.STUCK if self.activity in _MAKING_PROGRESS else self.activity
        doing = "frozen" if is_frozen and activity == Activity.STUCK else activity.value
        return f"was {doing} for {self.seconds:.0f} s (see --stall-timeout)"


class Stalled(BaseException):
    """Interrupts a worker that has stalled. It is no Exception, so that an environment does not catch it."""

    def __init__(self, description: str, seconds: float) -> None:
        super().__init__(description)
        self.seconds = seconds


class Watchdog:
    """Raises Stalled in the main thread when the code there stalls. In any other thread, it does nothing.

    No exception can be raised in native code. If the stall is there, the watchdog's own thread calls
    `abandon` with a description, to save what it can and end the process. The main thread never runs again.

    Attributes:
        progress: counts the steps of the launcher's loop.
        armed: whether a worker's code is running now, so that Stalled may be raised.
        may_interrupt: whether that worker may be interrupted just to let the run stop promptly.
        stopping_seconds: how long that worker has had to stop, since a signal.
    """

    def __init__(self, timeout: float | None, abandon: Callable[[str], NoReturn]) -> None:
        self.progress, self._timer, self._abandon = ProgressMonitor(), StallTimer(timeout), abandon
        # What the code is doing cannot be known while it holds the GIL, so it gets the longest allowance.
        self._gil_limit = math.inf if timeout is None else max(timeout, SLOW_WORK_SECONDS)
        self.armed = self.may_interrupt = False
        self.stopping_seconds = 0.0
        self._stalled: Stalled | None = None  # It is waiting for the main thread to raise it.
        self._stack = contextlib.ExitStack()
        self._answering, self._closed = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        in_main_thread = threading.current_thread() is threading.main_thread()
        if _SIGNAL is not None and in_main_thread and signal.getsignal(_SIGNAL) is not None:
            self._previous_handler = signal.signal(_SIGNAL, self._handle)
            self._stack.callback(signal.signal, _SIGNAL, self._previous_handler)
            self._stack.enter_context(signals.limiting_gil_holds(self._gil_limit))
            self._thread.start()
            self._stack.callback(self._thread.join)
            self._stack.callback(self._closed.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def watching(self, may_interrupt: bool) -> Iterator[None]:
        """Arms the watchdog for the length of a `with` block."""
        self.armed, self.may_interrupt = True, may_interrupt
        try:
            yield
        finally:
            self.armed = False

    def _watch(self) -> None:
        unanswered = 0.0
        while not self._closed.wait(HEARTBEAT_SECONDS):
            self._timer.hear(self.progress.read())
            self.stopping_seconds += HEARTBEAT_SECONDS * bool(signals.received())
            is_slow_to_stop = self.may_interrupt and self.stopping_seconds >= _STOP_SECONDS
            unanswered = unanswered + HEARTBEAT_SECONDS if self._stalled else 0.0
            if signals.may_end_process(unanswered - _NATIVE_SECONDS):
                self._abandon_native_call()
            elif not self._stalled and (self._timer.is_overdue(HEARTBEAT_SECONDS) or is_slow_to_stop):
                self._stalled = Stalled(self._timer.describe(), self._timer.seconds)
                self._timer.hear(Activity.IDLE)
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL or 0)

    def _abandon_native_call(self) -> None:
        with self._answering:  # If the call returns after all, the main thread waits in `_handle`.
            if self._stalled and self.armed:
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                place = traceback.extract_stack(frame, limit=1)[0]
                nodes.declared_by_main_thread().append(Activity.SAVING)
                how = "did not stop" if signals.received() else str(self._stalled)
                self._abandon(f"{how}, in native code called from {place.filename}, line {place.lineno}")

    def _handle(self, number: int, frame: Any) -> None:
        with self._answering:
            stalled, self._stalled = self._stalled, None
        if stalled and self.armed:
            raise stalled
        if not stalled and callable(self._previous_handler):  # The signal was somebody else's.
            self._previous_handler(number, frame)


def _abandon_trial(stall: str) -> NoReturn:
    say(f"repertory: The environment {stall}. Native code cannot be interrupted, so the process ends.")
    signals.end_process()


@contextlib.contextmanager
def giving_up_after(timeout: float | None) -> Iterator[None]:
    """Leaves the `with` block, with no error, if its code stalls for `timeout` seconds or a signal comes."""
    with (
        Watchdog(timeout, _abandon_trial) as watchdog,
        contextlib.suppress(Stalled),
        watchdog.watching(may_interrupt=True),
    ):
        yield
