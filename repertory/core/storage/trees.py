"""Trees of arrays as named leaves, and as raw bytes."""

import math
from typing import Any

import jax
import numpy as np

from repertory.core.chunk import Tree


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
