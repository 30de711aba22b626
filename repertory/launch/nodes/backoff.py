"""How long a node sleeps when it has nothing to do."""

import collections
import time

_SHORTEST_SLEEP = 0.0005


class Backoff:
    """Polling replay costs CPU time on both the node and the server.

    So an idle node first sleeps through most of the shortest wait that it has had recently, and only then
    polls often.
    """

    def __init__(self, longest: float) -> None:
        self._longest, self._recent_waits = longest, collections.deque([0.0], maxlen=8)
        self._idle_since: float | None = None
        self._waited = 0.0

    def after(self, did_work: bool) -> float:
        """The seconds to sleep after a step of the node's worker."""
        if did_work:
            if self._idle_since is not None:
                self._recent_waits.append(self._waited)  # The wait ended when the work began.
            self._idle_since = None
            return 0.0
        now = time.monotonic()
        self._idle_since = self._idle_since or now
        idle = now - self._idle_since
        sleep = min(self._longest, max(_SHORTEST_SLEEP, idle / 32, 0.7 * min(self._recent_waits) - idle))
        self._waited = idle + sleep
        return sleep
