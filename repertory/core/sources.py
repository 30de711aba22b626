"""Where an agent's batches come from."""

import dataclasses
from typing import TYPE_CHECKING

from repertory.core.chunk import Array
from repertory.core.errors import UsageError

if TYPE_CHECKING:  # It imports Gymnasium, which `--help` does without.
    from repertory.core.hindsight import Hindsight

__all__ = ["RUNNING_RETURN", "Dataset", "Priority", "Queue", "Replay", "Source", "has_rounds"]

RUNNING_RETURN = "running_return"
"""The key in a Chunk's extras of G_t = discount * G_{t-1} + r_t, which starts from zero in each episode."""


def next_running_return(previous: Array, first: Array, reward: Array, discount: float) -> Array:
    """One step of `RUNNING_RETURN`, for numbers, NumPy's arrays and JAX's alike."""
    return discount * previous * (first == 0) + reward


def _at_least(source: object, **floors: int) -> None:
    for name, floor in floors.items():
        if not getattr(source, name) >= floor:
            kind = type(source).__name__
            raise UsageError(f"{kind}.{name} must be at least {floor}, not {getattr(source, name)}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Priority:
    """Prioritised replay (Schaul et al. 2016, arXiv 1511.05952).

    Attributes:
        exponent: alpha. An item is sampled in proportion to its priority raised to this power.
        importance: beta, the exponent of the importance weights, at the start. It rises to 1 over the run.
    """

    exponent: float = 0.6
    importance: float = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """A replay buffer: windows of consecutive steps, sampled at random from the most recent experience.

    Attributes:
        length: steps in a window.
        batch: windows in an update's batch.
        capacity: how many steps the buffer keeps.
        warmup: steps gathered before the first update.
        ratio: updates for each environment step after the warm-up. With None, the actors and the learner
            never wait for each other.
        pack: how many consecutive windows are stored as one item. The learner also runs this many updates in
            one compiled call.
        stride: steps from the start of one window to the start of the next.
        priority: the settings of prioritised replay. None samples uniformly.
        running_return: with this discount, actors compute each step's running return. The policy's extras
            must be a dict, in which they overwrite the float under `RUNNING_RETURN`.
        hindsight: how actors store each episode again with other goals. The copies count toward `capacity`.
    """

    length: int = 1
    batch: int = 256
    capacity: int = 1_000_000
    warmup: int = 1_000
    ratio: float | None = 1.0
    pack: int = 16
    stride: int = 1
    priority: Priority | None = None
    running_return: float | None = None
    hindsight: "Hindsight | None" = None

    def __post_init__(self) -> None:
        _at_least(self, length=1, batch=1, capacity=1, warmup=0, pack=1, stride=1)
        if self.ratio is not None and not self.ratio > 0:
            raise UsageError(f"Replay.ratio must be above 0, or None, not {self.ratio}.")
        if self.stride > self.length:
            raise UsageError(f"Replay.stride ({self.stride}) above length ({self.length}) would skip steps.")
        if self.hindsight and self.stride > 1:
            raise UsageError(f"Replay.hindsight needs a stride of 1, not {self.stride}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Queue:
    """An on-policy source: fresh rollouts, each of which goes into one update.

    Attributes:
        length: steps in a rollout.
        batch: rollouts in an update's batch.
        max_lag: how many batches may wait for the learner while the actors keep going. With zero, the run
            goes in rounds: every rollout comes from the current parameters, and rollouts are batched in a
            fixed order. `batch` is then rounded up to a multiple of the environments per actor.
        episodes: whether every rollout is one episode from its start, padded with steps of weight zero. An
            episode that reaches `length` steps is cut there, as at a time limit.
        may_cut: with False, such an episode fails the run instead, since its later rewards would be lost.
    """

    length: int = 128
    batch: int = 8
    max_lag: int = 0
    episodes: bool = False
    may_cut: bool = True

    def __post_init__(self) -> None:
        _at_least(self, length=1, batch=1, max_lag=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    """Windows from the run's `--dataset`, shuffled anew for each epoch.

    An agent with no other source is offline, and no actors start. A Dataset's Chunks have no extras,
    but for any running return.

    Attributes:
        length: steps in a window.
        batch: windows in an update's batch.
        stride: steps from the start of one window to the start of the next.
        rewards: whether the data must have rewards. If it need not and has none, they are zero.
        terminals: whether the data must say where episodes terminate. With `rewards`, it always must.
        running_return: with this discount, the extras hold each step's `RUNNING_RETURN`.
    """

    length: int = 1
    batch: int = 256
    stride: int = 1
    rewards: bool = False
    terminals: bool = False
    running_return: float | None = None

    def __post_init__(self) -> None:
        _at_least(self, length=1, batch=1, stride=1)


Source = Replay | Queue | Dataset
"""Any of the three places that an agent's batches can come from."""


def why_too_long(source: Source) -> str | None:
    """The failure for an episode that outlasts the source's length, or None if it is cut there."""
    if not isinstance(source, Queue) or source.may_cut or not source.episodes:
        return None
    return (
        f"An episode has outlasted {source.length:,} steps, and the agent learns from whole episodes, so "
        "a cut would hide its later rewards. Set --agent.max-length to the length of the longest episode, or "
        "to a step at which a cut does no harm."
    )


def has_rounds(source: Source) -> bool:
    """Whether the source is filled in rounds, in which the learner assigns the batch's slots to actors."""
    return isinstance(source, Queue) and source.max_lag == 0
