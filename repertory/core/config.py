"""Settings that several agents share.

Each alias here is the type of a config field, as in `discount: Discount = 0.99`. Its annotation holds the
field's line in `--help` and its valid range.
"""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic

from repertory.core.sources import Priority, Replay

__all__ = [
    "Activation",
    "ActorEvery",
    "Batch",
    "Capacity",
    "Discount",
    "Encoder",
    "EntropyWeight",
    "GaeLambda",
    "Hidden",
    "ImportanceExponent",
    "LayerNorm",
    "LearningRate",
    "Length",
    "MaxGradNorm",
    "MemoryConfig",
    "MemoryKind",
    "NStep",
    "NetworkConfig",
    "NormaliseObservations",
    "Optimiser",
    "OptimiserConfig",
    "Pack",
    "Prioritised",
    "PriorityExponent",
    "ReplayConfig",
    "ReplayRatio",
    "RewardScale",
    "Rollouts",
    "Schedule",
    "SharedEncoder",
    "TargetEvery",
    "TargetRate",
    "ValueWeight",
    "Warmup",
    "about",
]


def about(text: str, **limits: float) -> Any:
    """Gives a setting its help line and its range, inside `Annotated`.

    The limits are any of `gt`, `ge`, `lt` and `le`, or `max_length` for a tuple.

    Example:
        ```python
        temperature: Annotated[float, about("temperature of the softmax in the target", gt=0)] = 0.03
        ```
    """
    return pydantic.Field(description=text, **limits)  # type: ignore[call-overload]


Discount = Annotated[float, about("discount factor (gamma) for each step", ge=0, le=1)]
"""The discount factor, gamma."""
_Width = Annotated[int, pydantic.Field(gt=0, le=1_000_000)]
Hidden = Annotated[tuple[_Width, ...], about("widths of the hidden layers", max_length=256)]
"""The widths of a network's hidden layers."""
Activation = Annotated[
    Literal["relu", "tanh", "elu", "gelu", "swish"], about("activation function of the hidden layers")
]
"""The name of an activation function in `jax.nn`."""
Encoder = Annotated[
    Literal["auto", "flat", "small", "pooled", "nature", "resnet", "btr"],
    about("image encoder: flat, small, pooled, nature, resnet or btr; auto chooses by image size"),
]
"""The name of an image encoder that `networks.features` can build."""
SharedEncoder = Annotated[
    bool, about("the default actor and critic share one image encoder, which only the critic trains")
]
"""Whether an actor reads images through its critic's encoder."""
LayerNorm = Annotated[bool, about("apply layer normalisation in each hidden layer")]
"""Whether each hidden layer has layer normalisation."""
LearningRate = Annotated[float, about("the optimiser's learning rate", gt=0)]
"""An optimiser's learning rate."""
Optimiser = Annotated[
    Literal["adam", "adamw", "rmsprop", "sgd", "adafactor", "radam"],
    about("the optimiser: adam, adamw, radam, rmsprop, sgd or adafactor"),
]
"""The name of an optimiser that `optimisers.from_config` can build."""
Schedule = Annotated[
    Literal["constant", "linear", "cosine", "plateau", "adaptive"],
    about("learning-rate schedule; plateau halves when evaluation stalls, and adaptive follows PPO's KL"),
]
"""The name of a learning-rate schedule that `optimisers.from_config` can build."""
MaxGradNorm = Annotated[float | None, about("clip gradients to this global norm; none does not clip", gt=0)]
"""The global norm that gradients are clipped to, or None for no clipping."""
TargetRate = Annotated[
    float, about("Polyak averaging rate (tau) of the target networks; 1 is a hard update", gt=0, le=1)
]
"""The Polyak averaging rate of a target network, for `Target.rate`."""
TargetEvery = Annotated[int, about("updates between target network updates", ge=1, le=1_000_000_000)]
"""The number of updates between target network updates, for `Target.every`."""
ActorEvery = Annotated[int, about("critic updates for each update of the actor", ge=1, le=1_000_000_000)]
"""The number of critic updates for each update of the actor, for `Objective.every`."""
MemoryKind = Annotated[
    Literal["lstm", "transformer"] | None, about("the network's memory: none, lstm or transformer")
]
"""The kind of sequence layer that `memory.from_config` builds, or None for a feed-forward network."""
Rollouts = Annotated[int, about("rollouts in each update's batch", ge=1, le=100_000)]
"""The number of rollouts in an on-policy batch, for `Queue.batch`."""
Length = Annotated[int, about("environment steps in each rollout", ge=1, le=1_000_000)]
"""The number of steps in a rollout, for `Queue.length`."""
GaeLambda = Annotated[float, about("lambda of the return estimates, as in GAE or V-trace", ge=0, le=1)]
"""The lambda of generalised advantage estimation, or of V-trace."""
EntropyWeight = Annotated[
    float | None, about("weight of the entropy bonus; none is 0.01, or 0 for Box actions", ge=0)
]
"""The weight of the entropy bonus. `ActorCritic` replaces None with 0.01, or with 0 for Box actions."""
ValueWeight = Annotated[float, about("weight of the value loss", ge=0)]
"""The weight of the value loss in an actor-critic's loss."""
Batch = Annotated[int, about("batch size, in windows of consecutive steps", ge=1, le=1_000_000)]
"""The number of windows in a batch, for `Replay.batch` or `Dataset.batch`."""
Capacity = Annotated[int, about("size of the replay buffer, in steps", ge=1)]
"""The size of the replay buffer in steps, for `Replay.capacity`."""
Pack = Annotated[
    int, about("windows in each replay item, and updates in each compiled call", ge=1, le=10_000)
]
"""The number of windows in a replay item, and of updates in one compiled call, for `Replay.pack`."""
Warmup = Annotated[int, about("environment steps before the first update", ge=0)]
"""The number of steps gathered before the first update, for `Replay.warmup`."""
ReplayRatio = Annotated[float | None, about("updates for each environment step; none sets no limit", gt=0)]
"""The number of updates for each environment step, or None for no limit, for `Replay.ratio`."""
RewardScale = Annotated[float, about("factor that multiplies every reward", gt=0)]
"""The factor by which a loss multiplies rewards."""
NormaliseObservations = Annotated[bool, about("standardise floating-point observations")]
"""Whether the agent is wrapped in `normalise.normalise_observations`."""
NStep = Annotated[
    int, about("the n of n-step returns: rewards summed before bootstrapping", ge=1, le=100_000)
]
"""The n of n-step returns."""
Prioritised = Annotated[bool, about("prioritised replay: sample by TD error instead of uniformly")]
"""Whether replay is prioritised."""
PriorityExponent = Annotated[
    float, about("prioritised replay's alpha: 0 is uniform, 1 proportional to the error", ge=0, le=1)
]
"""The exponent of the priorities, for `Priority.exponent`."""
ImportanceExponent = Annotated[
    float, about("prioritised replay's initial beta, which rises to 1 over the run", ge=0, le=1)
]
"""The first exponent of the importance weights, for `Priority.importance`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimiserConfig:
    """The settings that `optimisers.from_config` reads."""

    optimiser: Optimiser = "adam"
    learning_rate: LearningRate = 1e-3
    schedule: Schedule = "constant"
    patience: Annotated[
        int,
        about(
            "for the plateau schedule: evaluations without improvement before the rate halves",
            ge=1,
            le=1_000_000_000,
        ),
    ] = 3
    max_grad_norm: MaxGradNorm = None
    momentum: Annotated[float, about("momentum of sgd, or beta1 of adam, adamw and radam", ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, about("weight decay of adamw", ge=0)] = 1e-2
    accumulate: Annotated[
        int,
        about("gradient accumulation: gradients averaged into each optimiser step", ge=1, le=1_000_000_000),
    ] = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The settings that shape an agent's default networks."""

    encoder: Encoder = "auto"
    hidden: Hidden = (256, 256)
    activation: Activation = "relu"
    layer_norm: LayerNorm = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """The settings that `memory.from_config` reads."""

    memory: MemoryKind = None
    memory_size: Annotated[int, about("width of the LSTM or the transformer", ge=1, le=65_536)] = 64
    attention_layers: Annotated[int, about("number of transformer layers", ge=1, le=256)] = 1
    attention_heads: Annotated[int, about("attention heads in each transformer layer", ge=1, le=1_024)] = 4
    attention_window: Annotated[
        int, about("earlier steps that each transformer layer attends to", ge=1, le=100_000)
    ] = 8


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
    priority_exponent: PriorityExponent = 0.6
    importance_exponent: ImportanceExponent = 0.4

    def replay(self, length: int | None = None, stride: int = 1) -> Replay:
        """Returns the Replay that these settings describe. `length` defaults to `n_step`."""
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
