"""How far a run has got: the updates that its steps have earned, and the counters that a checkpoint keeps."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from repertory.core.chunk import Array
from repertory.core.sources import Replay
from repertory.data.plan import Plan

_BASE = 2**24  # A float32 holds every whole number up to this.
_ROUNDING = 1e-3  # Fewer steps than this earn no update.


def _as_float(count: Array) -> Array:
    return float(count) if isinstance(count, int) else count.astype(np.float32)


class StepCount(NamedTuple):
    """The number `high * 2**24 + low`. A GPU can take more steps than an int32 holds."""

    high: Array
    low: Array

    @staticmethod
    def of(steps: Array) -> "StepCount":
        """From a whole number, or a list of them, on the host."""
        high, low = np.divmod(np.array(np.minimum(np.array(steps, object), 2**54), np.int64), _BASE)
        return StepCount(high.astype(np.int32), low.astype(np.int32))

    def exact(self) -> Array:
        """The inverse of `of`."""
        return np.asarray(self.high, np.int64) * _BASE + np.asarray(self.low)

    def plus(self, steps: Array) -> "StepCount":
        low = self.low + steps
        return StepCount(self.high + low // _BASE, low % _BASE)

    def minus(self, other: "StepCount") -> Array:
        """The difference as a float, whose sign is always right."""
        return _as_float(self.high - other.high) * _BASE + _as_float(self.low - other.low)

    def as_float(self) -> Array:
        return self.minus(StepCount(0, 0))


class Progress(NamedTuple):
    """Tracks the updates that the replay ratio calls for: in numbers on the host, or in arrays under jit.

    Attributes:
        steps: the environment steps taken.
        steps_to_learn: those that still await their updates from replay. In the warm-up it is negative.
    """

    steps: StepCount
    steps_to_learn: Array

    @staticmethod
    def at_start(plan: Plan, steps: int = 0, items: int = 0) -> "Progress":
        """After a resume with `items` in replay, earlier steps earn nothing, and any warm-up goes on."""
        held = min(items * plan.advance, steps) if plan.has_extra_rows else items * plan.advance
        warmup = plan.source.warmup if isinstance(plan.source, Replay) else 0
        return Progress(StepCount(*divmod(steps, _BASE)), float(min(0, held - warmup)))

    @property
    def position(self) -> Array:
        """The steps that have had their updates. Schedules follow these, as the actors are somewhat ahead."""
        return self.steps.as_float() - self.steps_to_learn

    def after_steps(self, count: Array) -> "Progress":
        return Progress(self.steps.plus(count), self.steps_to_learn + count)

    def after_updates(self, source: Replay, packs: int = 1) -> "Progress":
        """After some packs of updates. With no replay ratio, that pays for all the steps so far."""
        paid = packs * source.pack / source.ratio if source.ratio else self.steps_to_learn
        return self._replace(steps_to_learn=self.steps_to_learn - paid)

    def updates_are_due(self, plan: Plan) -> Array:
        return self._unpaid(plan) > _ROUNDING

    def packs_due(self, plan: Plan) -> int:
        """On the host, and with a replay ratio: after how many packs no more updates will be due."""
        return max(0, math.ceil((self._unpaid(plan) - _ROUNDING) / plan.steps_of_a_pack))

    def _unpaid(self, plan: Plan) -> Array:
        """Steps beyond the budget earn no updates."""
        beyond = self.steps.minus(StepCount(*divmod(min(plan.steps, 2**54), _BASE)))
        return self.steps_to_learn - beyond * (beyond > 0)


@dataclasses.dataclass(kw_only=True)
class Counters:
    """What a checkpoint keeps beside its arrays. Any launcher can go on from any other's.

    Attributes:
        evaluations: how many evaluations, or offline validations, there have been.
        score: the latest one's, which the plateau schedule reads.
        diverged_steps: how many steps have ended an episode with NaN or infinity, if any have.
        random: the state of the generator from which the host's learner draws.
        priority_scale: the fields of its PriorityScale.
        evaluated_at: in a compiled run, the steps at its latest evaluation.
        ring: in a compiled run, its replay's `position` and `held`, and its `steps_to_learn`.
        envs_made_with: in a compiled run, the arguments of the environments whose state it saved.
    """

    env_steps: int = 0
    episodes: int = 0
    updates: int = 0
    evaluations: int = 0
    score: float = 0
    diverged_steps: int | None = None
    random: Mapping[str, Any] | None = None
    priority_scale: Mapping[str, float] | None = None
    evaluated_at: int | None = None
    ring: Mapping[str, Any] | None = None
    envs_made_with: str | None = None

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "Counters":
        return Counters(**{name: saved[name] for name in vars(Counters()) if name in saved})

    def to_save(self, **changed: Any) -> dict[str, Any]:
        return {name: value for name, value in (vars(self) | changed).items() if value is not None}
