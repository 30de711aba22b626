"""Every message that a node sends to its supervisor, heartbeats included. The only answer is "stop".

These go directly, and not through replay, so that a replay server that hangs cannot silence the nodes.
"""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Any

from repertory.data.replay import service
from repertory.runtime.nodes import Activity

HEARTBEAT_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Heartbeat:
    """Says what the node is doing. It comes every `HEARTBEAT_SECONDS`, from a thread of its own."""

    activity: Activity


@dataclasses.dataclass(frozen=True)
class Done:
    """An actor or the evaluator has closed its environments, and its process may be ended."""


@dataclasses.dataclass(frozen=True)
class Failed:
    """The node has raised an exception, whose traceback is `report`."""

    report: str


@dataclasses.dataclass(frozen=True)
class Refused:
    """The node has found bad input that only it could find, such as a request for too many devices."""

    reason: str


@dataclasses.dataclass(frozen=True)
class ReplayLost:
    """The learner has found that replay was restarted, so the two must return to a checkpoint together."""


@dataclasses.dataclass(frozen=True)
class Notice:
    """A line to show to the user."""

    text: str


@dataclasses.dataclass(frozen=True)
class Metrics:
    """A row of the learner's, for `metrics.jsonl`."""

    row: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A row of the evaluator's, with the parameters that it scored."""

    row: Mapping[str, Any]
    params: bytes


@dataclasses.dataclass(frozen=True)
class PolicyToSave:
    """The learner's parameters at a checkpoint, for the run's `policy` folder."""

    params: bytes
    is_last: bool


@dataclasses.dataclass(frozen=True)
class ActorDone:
    """An actor's final count of environment steps, under the name by which the learner knows it."""

    actor_steps: Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class LearnerDone:
    """The learner has saved its last checkpoint. It gives its throughput, and each actor's steps."""

    rates: Mapping[str, float]
    actor_steps: Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class SeedMetrics:
    """A row of one of the runs in a sweep's worker, which waits to hear whether that run should stop."""

    seed: int
    row: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class SeedFailed:
    """One of the runs in a sweep's worker has failed. Any others go on."""

    seed: int
    reason: str


Message = (
    Heartbeat
    | Done
    | Failed
    | Refused
    | ReplayLost
    | Notice
    | Metrics
    | Evaluation
    | PolicyToSave
    | ActorDone
    | LearnerDone
    | SeedMetrics
    | SeedFailed
)
Send = Callable[[Message], None]
_BY_NAME = {kind.__name__: kind for kind in typing.get_args(Message)}


def encode(message: Message) -> bytes:
    """A message as JSON, followed by its `params` as raw bytes if it has them."""
    fields = dict(vars(message))
    params = fields.pop("params", b"")
    return service.encode_message({"kind": type(message).__name__, "fields": fields}, params)


def decode(data: bytes) -> Message:
    """The inverse of `encode`."""
    header, params = service.decode_message(data)
    kind, fields = _BY_NAME[header["kind"]], header["fields"]
    if kind is Heartbeat:
        return Heartbeat(Activity(fields["activity"]))
    return kind(**fields, params=params) if "params" in kind.__dataclass_fields__ else kind(**fields)
