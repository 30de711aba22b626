"""Where an agent's batches come from."""

import dataclasses

from repertory.core.errors import UsageError

__all__ = ["Dataset", "Priority", "Queue", "Replay", "Source", "has_rounds"]


def _at_least(source: object, **floors: int) -> None:
    for name, floor in floors.items():
        if not getattr(source, name) >= floor:
            kind = type(source).__name__
            raise UsageError(f"{kind}.{name} must be at least {floor}, not {getattr(source, name)}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Priority:
    """Prioritised replay (Schaul et al. 2016, arXiv 1511.05952).

    Attributes:
        exponent: an item is drawn in proportion to its priority to this power.
        importance: the importance weights' exponent at the start. It rises to 1 over the run.
    """

    exponent: float = 0.6
    importance: float = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """Windows drawn at random from the most recent experience.

    Attributes:
        length: steps in a window.
        batch: windows in an update's batch.
        capacity: steps kept.
        warmup: steps gathered before the first update.
        ratio: updates for each environment step after the warm-up. None lets both sides run free.
        pack: consecutive windows stored as one item, and updates fused into one call.
        stride: steps from the start of one window to the start of the next.
        priority: None draws uniformly.
    """

    length: int = 1
    batch: int = 256
    capacity: int = 1_000_000
    warmup: int = 1_000
    ratio: float | None = 1.0
    pack: int = 16
    stride: int = 1
    priority: Priority | None = None

    def __post_init__(self) -> None:
        _at_least(self, length=1, batch=1, capacity=1, warmup=0, pack=1, stride=1)
        if self.ratio is not None and not self.ratio > 0:
            raise UsageError(f"Replay.ratio must be above 0, or None, not {self.ratio}.")
        if self.stride > self.length:
            raise UsageError(f"Replay.stride ({self.stride}) above length ({self.length}) would skip steps.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Queue:
    """Fresh rollouts, each learned from once.

    Attributes:
        length: steps in a rollout.
        batch: rollouts in an update's batch.
        max_lag: zero makes every rollout come from the current parameters, in a fixed order; `batch`
            is then rounded up to a multiple of the environments that one actor steps. Above zero,
            actors run on while at most this many batches wait.
        episodes: every rollout is one episode from its start, padded at weight zero. One that reaches
            `length` steps ends there, as at a time limit.
    """

    length: int = 128
    batch: int = 8
    max_lag: int = 0
    episodes: bool = False

    def __post_init__(self) -> None:
        _at_least(self, length=1, batch=1, max_lag=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    """Windows from the run's `--dataset`, in a fresh order on each pass.

    An agent with no other source is offline: no actors start. These Chunks have no extras.

    Attributes:
        length: steps in a window.
        batch: windows in an update's batch.
        stride: steps from the start of one window to the start of the next.
        rewards: whether the data must have rewards. Where it has none, they are zero.
        terminals: whether it must say where episodes terminate. With rewards, it always must.
    """

    length: int = 1
    batch: int = 256
    stride: int = 1
    rewards: bool = False
    terminals: bool = False

    def __post_init__(self) -> None:
        _at_least(self, length=1, batch=1, stride=1)


Source = Replay | Queue | Dataset
"""Any of the three places that an agent's batches can come from."""


def has_rounds(source: Source) -> bool:
    """Whether actors fill leased slots, round by round."""
    return isinstance(source, Queue) and source.max_lag == 0
