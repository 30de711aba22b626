"""The layout of an item: `pack` consecutive windows of one environment, stored as one array of bytes.

Reverb's cost depends on the number of items and columns, and hardly on their size. So packing many windows
into one column is the main source of throughput.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Chunk, Tree
from repertory.data.items import ItemGeometry, ItemRecord
from repertory.envs.kept_info import Shapes
from repertory.runtime.trees import named_leaves, record_fields


def _restack(frames: Array, first: Array, start: Array, size: int) -> Array:
    """Rebuilds the stacks of `size` rows of one item, from row `start`. Each frame is stored once.

    At the start of an episode, the stack is padded with the episode's first frame.
    """
    depth, rows = len(frames) - len(first) + 1, jnp.arange(len(first))
    oldest = jax.lax.cummax(jnp.where(first, rows + depth - 1, 0))
    picks = jnp.maximum(rows[:, None] + jnp.arange(depth), oldest[:, None])
    return frames[jax.lax.dynamic_slice_in_dim(picks, start, size)]


class ItemLayout:
    """What an item holds: a Chunk of `span` steps, with a carry for each window.

    Weights are not stored, since `first` implies them. `shapes` has whole observations, and `stored_shapes`
    has each frame of a stack once.
    """

    def __init__(
        self,
        geometry: ItemGeometry,
        obs: Tree,
        action: Any,
        extras: Tree,
        carry: Tree,
        stacked: bool,
        info: Shapes | None = None,
    ) -> None:
        """The four trees give shapes and dtypes for a batch of one. `info` gives shapes for one step."""

        def rows(count: int, tree: Tree) -> Tree:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype), tree)

        flag, number = np.zeros(1, bool), np.zeros(1, np.float32)
        self.geometry, self.stacked = geometry, stacked
        self.shapes = Chunk(
            obs=rows(geometry.span + 1, obs),
            first=rows(geometry.span + 1, flag),
            action=rows(geometry.span, action),
            reward=rows(geometry.span, number),
            terminal=rows(geometry.span, flag),
            extras=rows(geometry.span, extras),
            weight=None,
            carry=rows(geometry.pack, carry),
            info={
                key: jax.ShapeDtypeStruct((geometry.span, *shape), np.float32)
                for key, shape in (info or {}).items()
            },
        )
        stored = self.shapes
        if stacked:
            stored = stored._replace(obs=rows(geometry.span + obs.shape[1], obs[:, 0]))
        self.stored_shapes, self._structure = stored, jax.tree.structure(stored)
        fields = {name[1:]: (leaf.dtype, leaf.shape) for name, leaf in named_leaves(stored).items()}
        self.record = ItemRecord(fields, stacked)
        self.item_bytes = self.record.dtype.itemsize
        self.empty, self.labels = self.record.empty, self.record.labels

    @property
    def signature(self) -> str:
        """A description of the layout. Saved items can be read by any layout with the same signature."""
        geometry = self.geometry
        return f"{geometry.pack} x {geometry.length} by {geometry.stride}: {self.record.dtype.descr}"

    def chunk(self, items: np.ndarray) -> Chunk:
        """A view of [n, item_bytes] items as a Chunk. Writing to the Chunk changes the items."""
        return jax.tree.unflatten(self._structure, self.record.fields(items))

    def traced_chunk(self, items: Array) -> Chunk:
        """Does what `chunk` does under jit, so that items can cross to a device as one array."""
        fields = record_fields(items, self.record.without_labels)
        return jax.tree.unflatten(self._structure, fields)

    def window(self, items: Chunk, index: Array, importance: Array) -> Chunk:
        """Cuts window `index[i]` out of each item i, weighted by `importance[i]`. It runs under jit."""
        geometry, length = self.geometry, self.geometry.length

        def cut(tree: Tree, start: Array, size: int) -> Tree:
            if geometry.pack == 1:
                return tree
            take = jax.vmap(lambda rows, start: jax.lax.dynamic_slice_in_dim(rows, start, size))
            return jax.tree.map(lambda leaf: take(leaf, start), tree)

        start = index * geometry.stride
        first = cut(items.first, start, length + 1)
        if self.stacked:
            obs = jax.vmap(functools.partial(_restack, size=length + 1))(items.obs, items.first, start)
        else:
            obs = cut(items.obs, start, length + 1)
        action, reward, terminal, extras, info = cut(
            (items.action, items.reward, items.terminal, items.extras, items.info), start, length
        )
        carry = jax.tree.map(lambda leaf: leaf[:, 0], cut(items.carry, index, 1))
        weight = jnp.where(first[:, 1:], 0.0, importance[:, None])
        return Chunk(obs, first, action, reward, terminal, extras, weight, carry, info)
