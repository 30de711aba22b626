"""Which actors are there. A guest, on another host, may come and go without a word."""

import time
from collections.abc import Mapping
from typing import Any

from repertory.core.run.node import JOINED_PREFIX

HELLO_SECONDS = 1.0
_SILENCE_SECONDS = 5.0


class ActorPresence:
    """An actor has gone once it has been silent for five seconds, and twice as long as its last item took."""

    def __init__(self) -> None:
        self._heard: dict[str, float] = {}
        self._busy: dict[str, float] = {}
        self._usual = 0.0

    def hear(self, event: Mapping[str, Any]) -> None:
        self._heard[event["from"]] = time.monotonic()
        if "seconds" in event:
            self._busy[event["from"]] = self._usual = sum(event["seconds"].values())

    def present(self) -> list[str]:
        now = time.monotonic()
        for name, heard in list(self._heard.items()):
            if now - heard > _SILENCE_SECONDS + 2 * self._busy.get(name, self._usual):
                del self._heard[name]
                self._busy.pop(name, None)
        return sorted(self._heard)

    def guests(self) -> list[str]:
        return [name for name in self.present() if name.startswith(JOINED_PREFIX)]
