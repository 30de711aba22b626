"""What crosses between processes: a JSON header, then raw arrays whose shapes both sides know."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from repertory.core.chunk import Tree


def encode(header: Mapping[str, Any], payload: bytes = b"") -> bytes:
    return json.dumps(header).encode() + b"\n" + payload


def decode(message: bytes) -> tuple[dict[str, Any], bytes]:
    header, _, payload = message.partition(b"\n")
    return json.loads(header), payload


@dataclasses.dataclass(frozen=True, kw_only=True)
class Notice:
    """The header of what the learner publishes, ahead of the parameters.

    Attributes:
        updates: updates behind these parameters, and so their version.
        env_steps: steps that actors have reported.
        inserted: items in the table's count that `env_steps` is sure to cover.
        priority: what to give new items.
        leases: in a synchronous round, the actor that fills each group of slots.
        finished: these parameters are the last.
    """

    updates: int
    env_steps: int
    inserted: int
    priority: float
    leases: list[str]
    finished: bool

    def steps_at_most(self, inserted: int, rows_per_item: int) -> int:
        """The most steps there can be by the time that the table has counted `inserted` items."""
        return self.env_steps + max(0, inserted - self.inserted) * rows_per_item


def named_leaves(tree: Tree) -> dict[str, Any]:
    """A tree's leaves, in order, each under the path that leads to it."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.flatten_with_path(tree)[0]}


class TreeLayout:
    """Turns trees of one structure, shapes and dtypes into bytes and back."""

    def __init__(self, shapes: Tree) -> None:
        self.shapes = shapes
        self._leaves, self._structure = jax.tree.flatten(shapes)
        self._sizes = [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves]

    def to_bytes(self, tree: Tree) -> bytes:
        return b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))

    def from_bytes(self, data: bytes) -> Tree:
        if len(data) != sum(self._sizes):
            raise ValueError(f"Received {len(data)} bytes of parameters, where {sum(self._sizes)} were due.")
        arrays, offset = [], 0
        for leaf, size in zip(self._leaves, self._sizes, strict=True):
            arrays.append(np.frombuffer(data, leaf.dtype, math.prod(leaf.shape), offset).reshape(leaf.shape))
            offset += size
        return jax.tree.unflatten(self._structure, arrays)

    def zeros(self) -> Tree:
        return self.from_bytes(bytes(sum(self._sizes)))
