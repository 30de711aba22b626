"""A tree of arrays in as few buffers as can be, since each one adds microseconds to a compiled call."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Tree


class TreeBuffers:
    """Leaves of 32 bits lie end to end in the first buffer. Any other, such as an image, has its own."""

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
        """Room for so many trees, one in each row."""
        words = np.zeros((rows, self._words), np.uint32)
        return [words, *(np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self._apart)]

    def split(self, buffers: Sequence[Array]) -> Tree:
        """The tree in a row of each buffer, or in all their rows. Of NumPy arrays, it is made of views."""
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
