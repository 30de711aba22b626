"""Packs a tree of arrays into few buffers, because each argument adds microseconds to a compiled call."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Tree


class TreeBuffers:
    """The first buffer holds all 32-bit leaves. Any other leaf, such as an image, has its own buffer."""

    def __init__(self, shapes: Tree) -> None:
        self._leaves, self._structure = jax.tree.flatten(shapes)
        self._places: list[slice | int] = []
        self._words, self._apart = 0, []
        for leaf in self._leaves:
            if leaf.dtype.itemsize == 4:
                self._places.append(slice(self._words, self._words + math.prod(leaf.shape)))
                self._words += math.prod(leaf.shape)
            else:
                self._apart.append(leaf)
                self._places.append(len(self._apart))

    def buffers(self, rows: int) -> list[np.ndarray]:
        """Allocates buffers that hold one tree in each of `rows` rows."""
        words = np.zeros((rows, self._words), np.uint32)
        return [words, *(np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self._apart)]

    def split(self, buffers: Sequence[Array]) -> Tree:
        """Rebuilds the tree from one row of each buffer, or from all rows. NumPy buffers give views."""
        words = buffers[0]
        leaves = [
            words[..., place].view(leaf.dtype).reshape(words.shape[:-1] + leaf.shape)
            if isinstance(place, slice)
            else buffers[place]
            for leaf, place in zip(self._leaves, self._places, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def join(self, tree: Tree) -> list[Array]:
        """The inverse of `split`, for one row and under jit."""
        words, apart = [jnp.zeros(0, jnp.uint32)], []
        for value, leaf in zip(jax.tree.leaves(tree), self._leaves, strict=True):
            value = jnp.broadcast_to(value, leaf.shape).astype(leaf.dtype)
            if leaf.dtype.itemsize == 4:
                words.append(value.ravel().view(jnp.uint32))
            else:
                apart.append(value)
        return [jnp.concatenate(words), *apart]
