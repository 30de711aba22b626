"""Settings that several agents share. A field's annotation holds its help line and its range."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic

from repertory.core.sources import Priority, Replay

__all__ = [
    "Activation",
    "Batch",
    "Capacity",
    "Discount",
    "EntropyWeight",
    "GaeLambda",
    "Hidden",
    "LayerNorm",
    "LearningRate",
    "Length",
    "MaxGradNorm",
    "MemoryConfig",
    "MemoryKind",
    "NStep",
    "NetworkConfig",
    "Optimiser",
    "OptimiserConfig",
    "Pack",
    "Prioritised",
    "ReplayConfig",
    "ReplayRatio",
    "Rollouts",
    "Schedule",
    "TargetEvery",
    "TargetRate",
    "ValueWeight",
    "Warmup",
    "about",
]


def about(text: str, **limits: float) -> Any:
    """Describes a setting, inside `Annotated`. The limits are any of `gt`, `ge`, `lt` and `le`.

    Example:
        ```python
        temperature: Annotated[float, about("temperature of the softmax in the target", gt=0)] = 0.03
        ```
    """
    return pydantic.Field(description=text, **limits)  # type: ignore[call-overload]


Discount = Annotated[float, about("discount for each step", ge=0, le=1)]
"""The discount factor, gamma."""
Hidden = Annotated[tuple[pydantic.PositiveInt, ...], about("widths of the hidden layers")]
"""The widths of a network's hidden layers."""
Activation = Annotated[Literal["relu", "tanh", "elu", "gelu"], about("the hidden layers' activation")]
"""The name of an activation function in `jax.nn`."""
LayerNorm = Annotated[bool, about("normalise each hidden layer")]
"""Whether each hidden layer has layer normalisation."""
LearningRate = Annotated[float, about("the optimiser's step size", gt=0)]
"""An optimiser's learning rate."""
Optimiser = Annotated[
    Literal["adam", "adamw", "rmsprop", "sgd", "adafactor"], about("adam, adamw, rmsprop, sgd or adafactor")
]
"""The name of an optimiser that `optimisers.from_config` can build."""
Schedule = Annotated[
    Literal["constant", "linear", "cosine", "plateau"],
    about("constant, linear, cosine, or plateau, which halves the step size when evaluation stalls"),
]
"""The name of a learning-rate schedule that `optimisers.from_config` can build."""
MaxGradNorm = Annotated[float | None, about("clip gradients to this global norm", gt=0)]
"""The global norm that gradients are clipped to, or None for no clipping."""
TargetRate = Annotated[float, about("how far the target moves at each target update; 1 copies", gt=0, le=1)]
"""The Polyak averaging rate of a target network, for `Target.rate`."""
TargetEvery = Annotated[int, about("updates between target updates", ge=1)]
"""The number of updates between target network updates, for `Target.every`."""
MemoryKind = Annotated[Literal["lstm", "transformer"] | None, about("none, lstm or transformer")]
"""The kind of sequence layer that `memory.from_config` builds, or None for a feed-forward network."""
Rollouts = Annotated[int, about("rollouts in an update", ge=1)]
"""The number of rollouts in an on-policy batch, for `Queue.batch`."""
Length = Annotated[int, about("steps in a rollout", ge=1)]
"""The number of steps in a rollout, for `Queue.length`."""
GaeLambda = Annotated[float, about("trace decay of the returns", ge=0, le=1)]
"""The lambda of generalised advantage estimation, or of V-trace."""
EntropyWeight = Annotated[float | None, about("of the entropy bonus; none is 0.01, or 0 for a Box", ge=0)]
"""The weight of the entropy bonus. `ActorCritic` replaces None with 0.01, or with 0 for Box actions."""
ValueWeight = Annotated[float, about("weight of the value's squared error", ge=0)]
"""The weight of the value loss in an actor-critic's loss."""
Batch = Annotated[int, about("windows in each update", ge=1)]
"""The number of windows in a batch, for `Replay.batch` or `Dataset.batch`."""
Capacity = Annotated[int, about("steps kept in replay", ge=1)]
"""The size of the replay buffer in steps, for `Replay.capacity`."""
Pack = Annotated[int, about("windows in a replay item, and updates fused into one call", ge=1)]
"""The number of windows in a replay item, and of updates in one compiled call, for `Replay.pack`."""
Warmup = Annotated[int, about("steps before the first update", ge=0)]
"""The number of steps gathered before the first update, for `Replay.warmup`."""
ReplayRatio = Annotated[float | None, about("updates for each environment step; none sets no limit", gt=0)]
"""The number of updates for each environment step, or None for no limit, for `Replay.ratio`."""
NStep = Annotated[int, about("rewards in a target before it bootstraps", ge=1)]
"""The n of n-step returns."""
Prioritised = Annotated[bool, about("draw items by their error")]
"""Whether replay is prioritised."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimiserConfig:
    """What `optimisers.from_config` reads."""

    optimiser: Optimiser = "adam"
    learning_rate: LearningRate = 1e-3
    schedule: Schedule = "constant"
    patience: Annotated[int, about("for plateau: evaluations without a gain before it acts", ge=1)] = 3
    max_grad_norm: MaxGradNorm = None
    momentum: Annotated[float, about("for sgd, adam and adamw", ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, about("for adamw", ge=0)] = 1e-2
    accumulate: Annotated[int, about("gradients averaged into each step", ge=1)] = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The shape of an agent's default networks."""

    encoder: Annotated[
        Literal["auto", "flat", "small", "nature", "resnet"],
        about("for images: flat, small, nature or resnet; auto goes by their size"),
    ] = "auto"
    hidden: Hidden = (256, 256)
    activation: Activation = "relu"
    layer_norm: LayerNorm = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """What `memory.from_config` reads."""

    memory: MemoryKind = None
    memory_size: Annotated[int, about("width of the memory", ge=1)] = 64
    attention_layers: Annotated[int, about("for transformer: its depth", ge=1)] = 1
    attention_heads: Annotated[int, about("for transformer: heads in a layer", ge=1)] = 4
    attention_window: Annotated[int, about("for transformer: earlier steps that a layer sees", ge=1)] = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """The settings of an agent that learns from replay."""

    batch: Batch = 256
    capacity: Capacity = 1_000_000
    warmup: Warmup = 1_000
    replay_ratio: ReplayRatio = 1.0
    pack: Pack = Replay.pack
    n_step: NStep = 1
    prioritised: Prioritised = False
    priority_exponent: Annotated[float, about("0 is uniform, 1 proportional to the error", ge=0, le=1)] = 0.6
    importance_exponent: Annotated[float, about("bias correction at the start; ends at 1", ge=0, le=1)] = 0.4

    def replay(self, length: int | None = None, stride: int = 1) -> Replay:
        """The source that these settings describe. Its windows are `n_step` long, unless told otherwise."""
        priority = Priority(exponent=self.priority_exponent, importance=self.importance_exponent)
        return Replay(
            length=length or self.n_step,
            stride=stride,
            batch=self.batch,
            capacity=self.capacity,
            warmup=self.warmup,
            ratio=self.replay_ratio,
            pack=self.pack,
            priority=priority if self.prioritised else None,
        )
