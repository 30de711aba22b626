"""Items as NumPy records, and the assembler that cuts streams of turns into them. There is no JAX here."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from repertory.envs.batch import FIRST, Row


class ItemGeometry(NamedTuple):
    """How windows lie in an item. A row is a real step, or the step of weight zero between two episodes.

    Attributes:
        pack: windows in an item.
        length: rows in a window.
        stride: rows from the start of one window to the start of the next.
    """

    pack: int
    length: int
    stride: int

    @property
    def span(self) -> int:
        """Rows that an item holds."""
        return (self.pack - 1) * self.stride + self.length

    @property
    def advance(self) -> int:
        """Rows between the starts of two items of one stream."""
        return self.pack * self.stride


class ItemRecord:
    """The NumPy record type of an item: two labels, and then the arrays of a Chunk as a flat list of fields.

    The label `version` is the update count of the parameters that acted. The label `slot` is the item's
    position in a synchronous round's batch.

    Attributes:
        names: each field's place in the Chunk, such as `obs['image']`.
        stacked: whether the observations are a frame stack, of which each frame is stored once.
    """

    def __init__(self, fields: Mapping[str, tuple[np.dtype, tuple[int, ...]]], stacked: bool) -> None:
        self.names, self.stacked = list(fields), stacked
        self._keys = [f"leaf{index}" for index in range(len(fields))]
        described = [(key, *field) for key, field in zip(self._keys, fields.values(), strict=True)]
        self.dtype = np.dtype([("version", np.int64), ("slot", np.int32), *described], align=True)

    @property
    def without_labels(self) -> np.dtype:
        """The same bytes, as a record type with only the Chunk's fields."""
        return self.dtype[self._keys]

    def empty(self, count: int) -> np.ndarray:
        return np.zeros((count, self.dtype.itemsize), np.uint8)

    def labels(self, items: np.ndarray) -> np.ndarray:
        """A view of [n, item_bytes] items as records, whose fields include `version` and `slot`."""
        return items.view(self.dtype)[:, 0]

    def fields(self, items: np.ndarray) -> list[np.ndarray]:
        """A view of each field of [n, item_bytes] items."""
        records = self.labels(items)
        return [records[key] for key in self._keys]

    def by_name(self, items: np.ndarray) -> dict[str, np.ndarray]:
        """The same views as `fields`, under their `names`."""
        return dict(zip(self.names, self.fields(items), strict=True))


class StepRows(NamedTuple):
    """The policy's inputs and outputs, as [rows, N, ...] arrays. A tree is a flat list of its arrays.

    Attributes:
        step_type: FIRST resets an environment's memory, and PAUSED leaves it as it was.
        carry: the memory that the policy had before each step.
    """

    obs: list[np.ndarray]
    step_type: np.ndarray
    action: np.ndarray
    extras: list[np.ndarray]
    carry: list[np.ndarray]

    @property
    def outputs(self) -> list[np.ndarray]:
        return [self.action, *self.extras, *self.carry]

    def with_room_for(self, rows: int) -> "StepRows":
        """New arrays of the same kinds, with that many rows."""

        def like(array: np.ndarray) -> np.ndarray:
            return np.zeros((rows, *array.shape[1:]), array.dtype)

        obs, extras, carry = (list(map(like, part)) for part in (self.obs, self.extras, self.carry))
        return StepRows(obs, like(self.step_type), like(self.action), extras, carry)


class Rows:
    """Rows of experience. Time is the first dimension, so that a step writes one row of each array.

    Attributes:
        from_envs: the arrays that environments write.
        arrays: those, and the ones that the policy writes.
    """

    def __init__(self, policy: StepRows, info_shapes: Iterable[tuple[int, ...]] = ()) -> None:
        self.policy = policy
        self.info = [np.zeros((*policy.step_type.shape, *shape), np.float32) for shape in info_shapes]
        self.reward, self.discount = np.zeros((2, *policy.step_type.shape), np.float32)
        self.from_envs = [policy.step_type, self.reward, self.discount, *policy.obs, *self.info]
        self.arrays = [*self.from_envs, *policy.outputs]

    def for_envs(self, row: int) -> Row:
        fields, info = ([each[row] for each in arrays] for arrays in (self.policy.obs, self.info))
        return Row(self.policy.step_type[row], self.reward[row], self.discount[row], fields, info)


class Transform(Protocol):
    """A change that actors make to their items before writing them. See `data/transforms.py`."""

    def restart(self) -> None:
        """Forgets the episodes in progress."""

    def __call__(self, items: np.ndarray, which: Any) -> list[np.ndarray]:
        """Takes the next item of each of the streams `which`, may edit them, and returns extra items."""


class Assembler:
    """Cuts streams of turns into items. A stream's items overlap, so that no window is skipped or repeated.

    Streams in lock step write straight into `rows`. Others fill their items at their own pace, through
    `add_turns` and `add_actions`, and may run `SPARE_ROWS` ahead of a full item.

    Attributes:
        counts: how many rows each stream has been given through `add_turns`.
    """

    SPARE_ROWS = 2  # A stream may get an episode's last turn and the next one's first at once.

    def __init__(
        self, rows: Rows, record: ItemRecord, geometry: ItemGeometry, transforms: Sequence[Transform]
    ) -> None:
        self.rows, self._record, self._geometry, self._transforms = rows, record, geometry, transforms
        self.counts = np.zeros(rows.reward.shape[1], np.intp)
        self._items: list[np.ndarray] = []

    def restart(self) -> None:
        """Drops the items in progress."""
        self.counts[:], self._items = 0, []
        for transform in self._transforms:
            transform.restart()

    def take_items(self) -> list[np.ndarray]:
        """The blocks of items that have been cut since the last call."""
        items, self._items = self._items, []
        return items

    def add_turns(self, present: Rows, which: np.ndarray) -> None:
        """Appends a row to some streams. Its policy outputs are placeholders until `add_actions`."""
        self._copy(self.rows.arrays, present.arrays, which, self.counts[which])
        self.counts[which] += 1

    def add_actions(self, present: Rows, which: np.ndarray) -> None:
        """Writes the policy's action, extras and carry into the latest row of some streams."""
        self._copy(self.rows.policy.outputs, present.policy.outputs, which, self.counts[which] - 1)

    @property
    def full(self) -> np.ndarray:
        """The streams that have enough rows for an item."""
        return np.flatnonzero(self.counts > self._geometry.span)

    def cut(self, which: Any = slice(None)) -> None:
        """Makes an item of the first rows of some streams, and keeps the rows of their next ones."""
        self._make_items(which)
        advance = self._geometry.advance
        for array in self.rows.arrays:
            array[:-advance, which] = array[advance:, which]
        self.counts[which] -= advance

    def cut_all_short(self, present: Rows) -> None:
        """Makes an item of every stream, at a round's end. A stream that is not full is truncated.

        It is padded with steps of weight zero, which repeat its last row. That row also begins the stream's
        next item, so a move that still awaits its reward is learned from in the next round.
        """
        rows, span, empty = self.rows, self._geometry.span, np.flatnonzero(self.counts == 0)
        self._copy(rows.arrays, present.arrays, empty, 0)
        last, streams = np.clip(self.counts - 1, 0, span), np.arange(len(self.counts))
        from_last = last + np.arange(1 + self.SPARE_ROWS)[:, None]
        following = [array[from_last, streams] for array in rows.arrays]
        padding = np.nonzero(np.arange(span + 1)[:, None] > last)
        for array in rows.arrays:
            array[padding] = array[last[padding[1]], padding[1]]
        rows.policy.step_type[padding], rows.reward[padding], rows.discount[padding] = FIRST, 0, 1
        self._make_items(slice(None))
        for array, own in zip(rows.arrays, following, strict=True):
            array[: len(own)] = own
        self.counts -= last

    def _copy(
        self, kept: list[np.ndarray], present: list[np.ndarray], which: np.ndarray, places: Any
    ) -> None:
        for target, source in zip(kept, present, strict=True):
            target[places, which] = source[0, which]

    def _make_items(self, which: Any) -> None:
        """Copies the rows of some streams into one item each, and checks that every float is finite."""
        rows = self.rows
        obs, step_type, action, extras, carry = rows.policy
        obs = [each[:, which] for each in obs]
        if self._record.stacked:  # Of [rows, N, depth, ...] stacks, only the distinct frames are stored.
            obs = [np.concatenate([each[0, :, :-1].swapaxes(0, 1), each[:, :, -1]]) for each in obs]
        starts = [each[:: self._geometry.stride] for each in carry]
        first = step_type == FIRST
        info = [np.where(first.T, 0, each.T).T[1:] for each in rows.info]  # Only a real step has any.
        others = first, action, rows.reward[1:], rows.discount[1:] == 0, *extras, *starts, *info
        sources, items = [*obs, *(each[:, which] for each in others)], self._record.empty(obs[0].shape[1])
        for name, source, field in zip(self._record.names, sources, self._record.fields(items), strict=True):
            field[...] = source[: field.shape[1]].swapaxes(0, 1)
            if field.dtype.kind == "f" and not np.isfinite(field).all():
                raise FloatingPointError(f"NaN or infinity in {name.replace('obs', 'observation', 1)}.")
        self._items.append(items)
        for transform in self._transforms:
            self._items += transform(items, which)
