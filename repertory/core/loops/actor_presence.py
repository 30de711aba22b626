"""Tracks which actors are alive. A joined actor, on another host, may arrive or leave without warning."""

import time
from collections.abc import Mapping
from typing import Any

from repertory.core.run.node import JOINED_PREFIX

HELLO_SECONDS = 1.0  # How often a joined actor with no slots to fill tells the learner that it is alive.
_SILENCE_SECONDS = 5.0


class ActorPresence:
    """An actor counts as gone after a silence of five seconds plus twice the time that its last item took."""

    def __init__(self) -> None:
        self._last_seen: dict[str, float] = {}
        self._item_seconds: dict[str, float] = {}
        self._latest_item_seconds = 0.0

    def record_event(self, event: Mapping[str, Any]) -> None:
        self._last_seen[event["from"]] = time.monotonic()
        if "seconds" in event:
            self._item_seconds[event["from"]] = self._latest_item_seconds = sum(event["seconds"].values())

    def present(self) -> list[str]:
        """Forgets the actors that have gone, and returns the ids of the rest."""
        now = time.monotonic()
        for name, last_seen in list(self._last_seen.items()):
            if now - last_seen > _SILENCE_SECONDS + 2 * self._item_seconds.get(
                name, self._latest_item_seconds
            ):
                del self._last_seen[name]
                self._item_seconds.pop(name, None)
        return sorted(self._last_seen)

    def joined_actors(self) -> list[str]:
        return [name for name in self.present() if name.startswith(JOINED_PREFIX)]
