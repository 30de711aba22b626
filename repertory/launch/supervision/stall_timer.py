"""Decides from a node's heartbeats whether it has stalled."""

from repertory.launch.nodes.messages import HEARTBEAT_SECONDS
from repertory.runtime.nodes import SLOW_WORK, Activity

# Compiling, loading and saving are allowed at least this long, however short the stall timeout is.
SLOW_WORK_SECONDS = 600.0
_MAKING_PROGRESS = (Activity.WORKING, Activity.IDLE)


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
