"""Flow control: from an agent's source and a run's size to an item's geometry and a table's limiter."""

import dataclasses
import math
import sys

from repertory.core.errors import UsageError
from repertory.core.replay.items import ItemGeometry
from repertory.core.replay.service import Table
from repertory.core.sources import Dataset, Queue, Replay, Source, has_rounds

_OFFLINE_PACK = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The numbers that every node of a run must agree on.

    A row is a real step, or the step of weight zero between two episodes.
    """

    source: Source
    steps: int
    actors: int
    envs_per_actor: int

    def __post_init__(self) -> None:
        if isinstance(self.source, Replay) and self.source.capacity // self.advance < self.warmup_items:
            raise UsageError(
                f"Learning could never start: it needs {self.warmup_items * self.advance} steps (warmup, in "
                f"whole items of {self.advance}), and capacity is {self.source.capacity}. "
                "Raise capacity, or lower warmup or pack."
            )

    @property
    def offline(self) -> bool:
        """Whether the agent learns from a dataset alone. `steps` then counts updates."""
        return isinstance(self.source, Dataset)

    def position(self, env_steps: int, updates: int) -> int:
        """Whichever of the two the budget counts."""
        return updates if self.offline else env_steps

    @property
    def pack(self) -> int:
        """Windows in an item, and so updates in a fused call."""
        if self.offline:
            return _OFFLINE_PACK
        return self.source.pack if isinstance(self.source, Replay) else 1

    @property
    def stride(self) -> int:
        """Rows between the starts of two windows."""
        return self.source.stride if isinstance(self.source, Replay) else self.source.length

    @property
    def span(self) -> int:
        """Rows that an item holds."""
        return self.geometry.span

    @property
    def geometry(self) -> ItemGeometry:
        return ItemGeometry(self.pack, self.source.length, self.stride)

    @property
    def advance(self) -> int:
        """Rows between the starts of two items of one environment."""
        return self.pack * self.stride

    @property
    def synchronous(self) -> bool:
        return has_rounds(self.source)

    @property
    def whole_episodes(self) -> bool:
        return isinstance(self.source, Queue) and self.source.episodes

    @property
    def limited(self) -> bool:
        """Whether the learner ever has to wait for the actors, once it has begun."""
        return isinstance(self.source, Queue) or getattr(self.source, "ratio", None) is not None

    @property
    def batch(self) -> int:
        """Items fetched for a call. An actor fills slots with all of its environments at once."""
        if self.synchronous:
            return math.ceil(self.source.batch / self.envs_per_actor) * self.envs_per_actor
        return self.source.batch

    @property
    def warmup_items(self) -> int:
        return max(1, math.ceil(self.source.warmup / self.advance)) if isinstance(self.source, Replay) else 1

    def table(self, item_bytes: int) -> Table:
        """The experience table, with a limiter that cannot hold both sides up at once."""
        source = self.source
        if isinstance(source, Dataset):
            return Table(item_bytes=1, size=1, min_diff=0, max_diff=1)  # Only the other tables are used.
        if isinstance(source, Queue):
            size = self.batch * max(1, source.max_lag)
            return Table(item_bytes=item_bytes, size=size, queue=True, min_diff=0, max_diff=size)
        # An episode has at least one real step to each of weight zero, so the run cannot write more.
        reach = math.ceil(2 * self.steps / self.advance) + 2 * self.actors * self.envs_per_actor
        table = Table(
            item_bytes=item_bytes,
            size=max(self.warmup_items, min(source.capacity // self.advance, reach)),
            exponent=source.priority.exponent if source.priority else None,
            min_size=self.warmup_items,
            min_diff=-sys.float_info.max,
            max_diff=sys.float_info.max,
        )
        if source.ratio is None:
            return table
        # An item earns `ratio * advance` updates, and `pack` updates cost one fetch of `batch` items.
        per_insert = source.ratio * self.stride * self.batch
        warm = per_insert * self.warmup_items
        # Below: the first fetch, and half a sample against rounding. Above: two fetches and one actor's
        # burst. The other actors' bursts wait in their writers.
        return dataclasses.replace(
            table,
            samples_per_insert=per_insert,
            min_diff=warm - self.batch - 0.5,
            max_diff=warm + 2 * self.batch + per_insert * self.envs_per_actor,
        )
