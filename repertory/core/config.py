"""Settings that several agents share. A field's annotation holds its help line and its range."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic

from repertory.core.sources import Priority, Replay


def about(text: str, **limits: float) -> Any:
    """Describes a setting, inside `Annotated`. The limits are any of `gt`, `ge`, `lt` and `le`.

    Example:
        temperature: Annotated[float, about("softness of the target", gt=0)] = 0.03
    """
    return pydantic.Field(description=text, **limits)  # type: ignore[call-overload]


Discount = Annotated[float, about("discount for each step", ge=0, le=1)]
Hidden = Annotated[tuple[pydantic.PositiveInt, ...], about("widths of the hidden layers")]
Activation = Annotated[Literal["relu", "tanh", "elu", "gelu"], about("the hidden layers' activation")]
LayerNorm = Annotated[bool, about("normalise each hidden layer")]
LearningRate = Annotated[float, about("the optimiser's step size", gt=0)]
Schedule = Annotated[Literal["constant", "linear", "cosine"], about("how the step size falls over the run")]
MaxGradNorm = Annotated[float | None, about("clip gradients to this global norm", gt=0)]
TargetRate = Annotated[float, about("how far the target moves at each target update; 1 copies", gt=0, le=1)]
TargetEvery = Annotated[int, about("updates between target updates", ge=1)]
Batch = Annotated[int, about("windows in each update", ge=1)]
Warmup = Annotated[int, about("steps before the first update", ge=0)]
ReplayRatio = Annotated[float | None, about("updates for each environment step; none sets no limit", gt=0)]
NStep = Annotated[int, about("rewards in a target before it bootstraps", ge=1)]
Prioritised = Annotated[bool, about("draw items by their error")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimiserConfig:
    """What `optimisers.from_config` reads."""

    learning_rate: LearningRate = 1e-3
    schedule: Schedule = "constant"
    max_grad_norm: MaxGradNorm = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """The settings of an agent that learns from replay."""

    batch: Batch = 256
    capacity: Annotated[int, about("steps kept in replay", ge=1)] = 1_000_000
    warmup: Warmup = 1_000
    replay_ratio: ReplayRatio = 1.0
    pack: Annotated[int, about("windows in a replay item, and updates fused into one call", ge=1)] = (
        Replay.pack
    )
    n_step: NStep = 1
    prioritised: Prioritised = False
    priority_exponent: Annotated[float, about("0 is uniform, 1 proportional to the error", ge=0, le=1)] = 0.6
    importance_exponent: Annotated[float, about("bias correction at the start; ends at 1", ge=0, le=1)] = 0.4

    def replay(self) -> Replay:
        """The source that these settings describe."""
        priority = Priority(exponent=self.priority_exponent, importance=self.importance_exponent)
        return Replay(
            length=self.n_step,
            batch=self.batch,
            capacity=self.capacity,
            warmup=self.warmup,
            ratio=self.replay_ratio,
            pack=self.pack,
            priority=priority if self.prioritised else None,
        )
