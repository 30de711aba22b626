"""How long a node sleeps when it has nothing to do."""

import collections
import time

_SHORTEST = 0.0005


class Naps:
    """Every poll costs both ends. So it sleeps through most of the shortest recent wait, and then polls."""

    def __init__(self, longest: float) -> None:
        self._longest, self._waits = longest, collections.deque([0.0], maxlen=8)
        self._since: float | None = None
        self._waited = 0.0

    def after(self, worked: bool) -> float:
        if worked:
            if self._since is not None:
                self._waits.append(self._waited)  # Up to the start of the work, and not its end.
            self._since = None
            return 0.0
        now = time.monotonic()
        self._since = self._since or now
        idle = now - self._since
        nap = min(self._longest, max(_SHORTEST, idle / 32, 0.7 * min(self._waits) - idle))
        self._waited = idle + nap
        return nap
