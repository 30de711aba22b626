"""How long a node sleeps when it has nothing to do."""

import collections
import time

_SHORTEST = 0.0005


class Naps:
    """Every poll costs both ends. So it sleeps through most of the shortest recent wait, and then polls."""

    def __init__(self, longest: float) -> None:
        self._longest, self._waits = longest, collections.deque([0.0], maxlen=8)
        self._since: float | None = None

    def after(self, worked: bool) -> float:
        now = time.monotonic()
        if worked:
            if self._since is not None:
                self._waits.append(now - self._since)
            self._since = None
            return 0.0
        self._since = self._since or now
        idle = now - self._since
        return min(self._longest, max(_SHORTEST, idle / 32, 0.7 * min(self._waits) - idle))
