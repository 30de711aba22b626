"""Trees of arrays: as named leaves, as raw bytes, and chosen row by row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Tree

# In a fine-tuning run's state, the names of the trust region's leaves start with this.
TRUST_REGION = ".trust_region"


def without_weak_types(tree: Tree) -> Tree:
    """Drops JAX's weak types, so that a state has the same type before and after an update."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def where_rows(flags: Array, chosen: Tree, other: Tree) -> Tree:
    """Takes the rows of `chosen` whose flag is set, and the rest from `other`."""
    return jax.tree.map(
        lambda yes, no: jnp.where(flags.reshape(-1, *(1,) * (jnp.ndim(no) - 1)), yes, no), chosen, other
    )


def named_leaves(tree: Tree) -> dict[str, Any]:
    """A tree's leaves, in order, each under the path that leads to it."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.flatten_with_path(tree)[0]}


def is_key(leaf: Any) -> bool:
    """Whether an array, or the shape of one, is of JAX's typed random keys."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(tree: Tree) -> Tree:
    """Copies a tree into NumPy arrays. A typed random key becomes its raw numbers."""
    return jax.tree.map(lambda leaf: np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf), tree)


def from_host(arrays: Tree, like: Tree) -> Tree:
    """The inverse of `to_host`. The result shares no memory with `arrays`, so it can be donated."""

    def one(array: np.ndarray, like: Any) -> Any:
        # A CPU's device_put may share the memory. On an accelerator, `jnp.array` would need room for two.
        copy = jnp.array(array) if jax.default_backend() == "cpu" else jax.device_put(array)
        return jax.random.wrap_key_data(copy, impl=like.dtype._impl) if is_key(like) else copy

    return jax.tree.map(one, arrays, like)


def record_fields(data: Array, record: np.dtype) -> list[Array]:
    """Under jit, reads [..., record.itemsize] bytes as each field of a NumPy record type."""
    fields: Any = record.fields
    return [
        data[..., start : start + field.itemsize].view(field.base).reshape(data.shape[:-1] + field.shape)
        for field, start in fields.values()
    ]


class TreeLayout:
    """Turns trees of one structure, shapes and dtypes into bytes and back."""

    def __init__(self, shapes: Tree) -> None:
        self.shapes = shapes
        self._leaves, self._structure = jax.tree.flatten(shapes)
        self._sizes = [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves]

    def to_bytes(self, tree: Tree) -> bytes:
        return b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))

    def to_buffer(self, tree: Tree) -> Array:
        """Under jit, the same bytes as one array, which takes one transfer. `to_bytes` takes that too."""
        leaves = (jnp.ravel(leaf).view(jnp.uint8) for leaf in jax.tree.leaves(tree))
        return jnp.concatenate([jnp.zeros(0, jnp.uint8), *leaves])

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
