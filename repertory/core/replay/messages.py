"""The format of parameters and events: a JSON header, then raw arrays whose shapes both sides know."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any


def encode(header: Mapping[str, Any], payload: bytes = b"") -> bytes:
    return json.dumps(header).encode() + b"\n" + payload


def decode(message: bytes) -> tuple[dict[str, Any], bytes]:
    header, _, payload = message.partition(b"\n")
    return json.loads(header), payload


def without_payload(message: bytes) -> bytes:
    return message[: message.index(b"\n") + 1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParameterHeader:
    """The header that the learner publishes in front of its parameters. The field names are JSON keys.

    Attributes:
        updates: the number of updates that produced these parameters, which is their version.
        env_steps: the environment steps that actors have reported.
        inserted: a count of inserted items whose steps are all included in `env_steps`.
        priority: the priority that actors give to new items.
        leases: in a synchronous round, the id of the actor assigned to each group of slots.
        finished: whether these are the run's final parameters.
        env_changes: a curriculum's changes to the actors' environments so far, from `changes.encode`.
    """

    updates: int
    env_steps: int
    inserted: int
    priority: float
    leases: list[str]
    finished: bool
    env_changes: str = ""

    def steps_at_most(self, inserted: int, rows_per_item: int) -> int:
        """An upper bound on the run's steps at the time when the table has received `inserted` items."""
        return self.env_steps + max(0, inserted - self.inserted) * rows_per_item
