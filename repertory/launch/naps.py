"""How long a node sleeps when it has nothing to do."""

import time

_SHORTEST = 0.0005


class Naps:
    """Every poll costs both ends, so polls crowd around the moment at which the last wait ended."""

    def __init__(self, longest: float) -> None:
        self._longest, self._expected = longest, 0.0
        self._since: float | None = None

    def after(self, worked: bool) -> float:
        now = time.monotonic()
        if worked:
            if self._since is not None:  # One long wait says little about the next.
                self._expected, self._since = min(now - self._since, 2 * self._expected + _SHORTEST), None
            return 0.0
        self._since = self._since or now
        early = self._expected - (now - self._since)
        return min(self._longest, max(_SHORTEST, early / 2, -early / 8))
