"""An item as a NumPy record. That is all that an actor needs to know of it, so there is no JAX here."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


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
