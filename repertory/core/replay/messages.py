"""What crosses between processes: a JSON header, then raw arrays whose shapes both sides know."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any


def encode(header: Mapping[str, Any], payload: bytes = b"") -> bytes:
    return json.dumps(header).encode() + b"\n" + payload


def decode(message: bytes) -> tuple[dict[str, Any], bytes]:
    header, _, payload = message.partition(b"\n")
    return json.loads(header), payload


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParameterHeader:
    """The header of what the learner publishes, ahead of the parameters.

    Attributes:
        updates: updates behind these parameters, and so their version.
        env_steps: steps that actors have reported.
        inserted: items in the table's count that `env_steps` is sure to cover.
        priority: what to give new items.
        leases: in a synchronous round, the actor that fills each group of slots.
        finished: these parameters are the last.
    """

    updates: int
    env_steps: int
    inserted: int
    priority: float
    leases: list[str]
    finished: bool

    def steps_at_most(self, inserted: int, rows_per_item: int) -> int:
        """The most steps there can be by the time that the table has counted `inserted` items."""
        return self.env_steps + max(0, inserted - self.inserted) * rows_per_item
