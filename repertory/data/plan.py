"""Flow control: derives the items' geometry and the rate limiter from an agent's source and a run's size."""

import dataclasses
import functools
import math
import sys

from repertory.core.errors import UsageError
from repertory.core.sources import Dataset, Queue, Replay, Source, has_rounds
from repertory.data import transforms
from repertory.data.items import ItemGeometry
from repertory.data.replay import saved_replay
from repertory.data.replay.service import Table

_OFFLINE_PACK = 16
_UPDATES_OF_AN_INTAKE = 64
_INTAKE_WITH_NO_RATIO, _QUEUE_BYTES_WITH_NO_RATIO = 256, 2**26


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The numbers that every node of a run must agree on.

    A row is a real step, or the step of weight zero between two episodes.

    Attributes:
        envs_per_actor: in a game, it counts each agent of each copy, since each has rows of its own.
        agents_per_env: the streams of each copy.
        learned_share: a lower bound on the share of turns that are stored. An opponent's are not.
    """

    source: Source
    steps: int
    actors: int
    envs_per_actor: int
    agents_per_env: int = 1
    learned_share: float = 1.0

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
        """The progress in the budget's unit: updates offline, and otherwise environment steps."""
        return updates if self.offline else env_steps

    @property
    def pack(self) -> int:
        """Windows in an item, which is also the number of updates in a compiled call."""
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

    @functools.cached_property
    def geometry(self) -> ItemGeometry:
        return ItemGeometry(self.pack, self.source.length, self.stride)

    @property
    def advance(self) -> int:
        """Rows between the starts of two items of one environment."""
        return self.geometry.advance

    @property
    def synchronous(self) -> bool:
        """Whether the run goes in rounds, with actors waiting for new parameters after each."""
        return has_rounds(self.source)

    @property
    def whole_episodes(self) -> bool:
        return isinstance(self.source, Queue) and self.source.episodes

    @property
    def _rows_per_step(self) -> int:
        return self.agents_per_env * (1 + transforms.copies_of_a_step(self.source))

    @property
    def has_extra_rows(self) -> bool:
        """Whether an environment step may give several rows, so that items say little of the steps taken."""
        return self._rows_per_step > 1

    @property
    def limited(self) -> bool:
        """Whether the learner ever has to wait for the actors, once it has begun."""
        return isinstance(self.source, Queue) or getattr(self.source, "ratio", None) is not None

    @property
    def batch(self) -> int:
        """Items fetched for a call. In a round, it is rounded up, as an actor fills one slot for each env."""
        if self.synchronous:
            return math.ceil(self.source.batch / self.envs_per_actor) * self.envs_per_actor
        return self.source.batch

    @property
    def warmup_items(self) -> int:
        return max(1, math.ceil(self.source.warmup / self.advance)) if isinstance(self.source, Replay) else 1

    @property
    def steps_of_a_pack(self) -> float:
        """The environment steps that earn one pack of updates, or zero with no replay ratio."""
        ratio = getattr(self.source, "ratio", None)
        return self.pack / ratio if ratio else 0.0

    def intake(self, item_bytes: int) -> int:
        """How many new items cross to a replay on the device at once: enough to earn many updates.

        With no replay ratio, whatever has arrived crosses, and this is only the most in one transfer.
        """
        items = _INTAKE_WITH_NO_RATIO
        if ratio := getattr(self.source, "ratio", None):
            items = math.ceil(_UPDATES_OF_AN_INTAKE / ratio * self._rows_per_step / self.advance)
        most = min(saved_replay.items_in_a_write(item_bytes), self.table(item_bytes).size)
        return min(max(items, self.envs_per_actor), most)

    def intake_table(self, item_bytes: int) -> Table:
        """The queue in which items wait for a replay on the device. When it is full, the actors wait."""
        intake = self.intake(item_bytes)
        size = intake + max(intake, self.envs_per_actor)
        if not self.limited:  # Such actors should not have to wait while a call runs.
            size += _QUEUE_BYTES_WITH_NO_RATIO // item_bytes
        return Table(item_bytes=item_bytes, size=size, queue=True, min_diff=0, max_diff=size)

    def table(self, item_bytes: int) -> Table:
        """The experience table, whose rate limiter can never block the actors and the learner at once."""
        source = self.source
        if isinstance(source, Dataset):
            return Table(item_bytes=1, size=1, min_diff=0, max_diff=1)  # Offline, it stays empty.
        if isinstance(source, Queue):
            size = self.batch * max(1, source.max_lag)
            return Table(item_bytes=item_bytes, size=size, queue=True, min_diff=0, max_diff=size)
        # Every zero-weight row follows at least one real step, so a run writes at most twice its steps in
        # rows, and as many again for each relabelled copy. The table need not be larger than that.
        most_items = math.ceil(2 * self.steps / self.advance) + 2 * self.actors * self.envs_per_actor
        most_items *= self._rows_per_step
        table = Table(
            item_bytes=item_bytes,
            size=max(self.warmup_items, min(source.capacity // self.advance, most_items)),
            exponent=source.priority.exponent if source.priority else None,
            min_size=self.warmup_items,
            min_diff=-sys.float_info.max,
            max_diff=sys.float_info.max,
        )
        if source.ratio is None:
            return table
        # An item allows `ratio * advance` updates, and `pack` updates take one fetch of `batch` items.
        per_insert = source.ratio * self.stride * self.batch / self.learned_share
        warm = per_insert * self.warmup_items
        # The lower limit leaves room for the first fetch, plus half a sample for rounding errors. The upper
        # limit leaves room for two fetches and one actor's write. Other actors' writes wait in their clients.
        return dataclasses.replace(
            table,
            samples_per_insert=per_insert,
            min_diff=warm - self.batch - 0.5,
            max_diff=warm + 2 * self.batch + per_insert * self.envs_per_actor,
        )
