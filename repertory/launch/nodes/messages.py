"""Every message that a node sends to its supervisor, heartbeats included. The only answer is "stop".

These go directly, and not through replay, so that a replay server that hangs cannot silence the nodes.
"""

import dataclasses
import functools
import importlib
import sys
import threading
import traceback
import typing
from collections.abc import Callable, Mapping
from typing import Any

from repertory.data.replay import service
from repertory.runtime import nodes
from repertory.runtime.nodes import Activity

# JAX reports the start and the end of all tracing, lowering and compiling under names that begin so.
_JAX_COMPILE_EVENTS = "/jax/core/compile/"


def follow_jax_if_imported() -> None:
    """Declares JAX's compilations as an activity, wherever they happen: an environment may call `jit` too."""
    if "jax" in sys.modules:
        _follow_jax()


@functools.cache
def _follow_jax() -> None:
    import jax.monitoring

    def on_start(event: str, value: float, **_: Any) -> None:
        if event.startswith(_JAX_COMPILE_EVENTS):
            nodes.declared().append(Activity.COMPILING)

    def on_end(event: str, duration_secs: float, **_: Any) -> None:
        if event.startswith(_JAX_COMPILE_EVENTS) and nodes.declared()[-1:] == [Activity.COMPILING]:
            nodes.declared().pop()
            if not nodes.declared():
                nodes.slow_work_has_ended.set()

    jax.monitoring.register_scalar_listener(on_start)
    jax.monitoring.register_event_duration_secs_listener(on_end)


class ProgressMonitor:
    """Follows the thread that creates it. That thread calls `count_step`, and another one calls `read`.

    Attributes:
        worker: the worker that the thread runs. Steps of its environments count as progress, so that a
            long rollout is not taken for a stall.
    """

    def __init__(self) -> None:
        follow_jax_if_imported()
        self._thread_id, self._declared = threading.get_ident(), nodes.declared()
        self._milestones = nodes.milestones()
        self._steps = self._useful_steps = 0
        self._last_progress = 0, self._milestones[0]
        self.worker: Any = None

    def count_step(self, did_work: bool) -> None:
        """Notes one pass of the thread's loop."""
        self._steps, self._useful_steps = self._steps + 1, self._useful_steps + did_work

    def read(self) -> Activity:
        """What the thread has been doing since the previous reading."""
        env_steps = getattr(self.worker, "env_steps", 0)
        progress = self._steps, self._useful_steps + self._milestones[0] + env_steps
        before, self._last_progress = self._last_progress, progress
        if progress != before:
            return Activity.IDLE if progress[1] == before[1] else Activity.WORKING
        if innermost := self._declared[-1:]:
            return innermost[0]
        return Activity.LOADING if self._is_importing() else Activity.STUCK

    def _is_importing(self) -> bool:
        """An environment may import a slow library at any time, and cannot declare that."""
        frames = traceback.walk_stack(sys._current_frames()[self._thread_id])
        return any(frame.f_globals is importlib.__import__.__globals__ for frame, _ in frames)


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
