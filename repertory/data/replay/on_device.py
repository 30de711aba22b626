"""Replay as a ring of items on the device, with pure functions for a compiled program.

A function that takes `is_active` changes nothing where that is false, and never copies the ring. That is for
a seed that runs only because another one in its program has to.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Chunk
from repertory.data.item_layout import ItemLayout
from repertory.data.replay import saved_replay
from repertory.data.replay.service import PriorityScale, Table

_BLOCK = 128


class Ring(NamedTuple):
    """The items, of which the first `held` are in use. The next one goes to the index `position`.

    Attributes:
        weights: each item's priority to the power alpha, and zero for an empty place. It is None if
            sampling is uniform.
    """

    items: Chunk
    weights: Array | None
    position: Array
    held: Array
    scale: PriorityScale


class DeviceReplay:
    """The operations on the Ring that a Table describes."""

    def __init__(self, table: Table, layout: ItemLayout) -> None:
        self._size, self._exponent, self._layout = table.size, table.exponent, layout

    def empty(self) -> Ring:
        items = jax.tree.map(
            lambda leaf: jnp.zeros((self._size, *leaf.shape), leaf.dtype), self._layout.stored_shapes
        )
        blocks = -(-self._size // _BLOCK)
        weights = None if self._exponent is None else jnp.zeros(blocks * _BLOCK, jnp.float32)
        return Ring(items, weights, jnp.int32(0), jnp.int32(0), jax.tree.map(jnp.float32, PriorityScale()))

    def insert(self, ring: Ring, items: Chunk, is_active: Array) -> Ring:
        """Writes items over the oldest ones. `is_active` may be a flag for each, to take the first few."""
        count = len(items.first)
        taken = jnp.sum(is_active, dtype=jnp.int32) if jnp.ndim(is_active) else count * is_active
        places = self._or_nowhere((ring.position + jnp.arange(count)) % self._size, is_active)
        ring = ring._replace(
            items=jax.tree.map(lambda kept, new: kept.at[places].set(new, mode="drop"), ring.items, items),
            position=(ring.position + taken) % self._size,
            held=jnp.minimum(ring.held + taken, self._size),
        )
        if ring.weights is None:
            return ring
        weight = ring.scale.for_new_items**self._exponent
        return ring._replace(weights=ring.weights.at[places].set(weight, mode="drop"))

    def sample(self, ring: Ring, count: int, key: Array) -> tuple[Array, Chunk, Array]:
        """Draws items. It returns their places, the items, and numbers in proportion to their chances."""
        if ring.weights is None:
            places, chances = jax.random.randint(key, (count,), 0, ring.held), jnp.ones(count, jnp.float32)
        else:
            # Drawing a block and then a place in it keeps both cumulative sums short, and so precise.
            blocks, uniform = ring.weights.reshape(-1, _BLOCK), jax.random.uniform(key, (2, count, 1))
            block = jnp.minimum(_draw(blocks.sum(1), uniform[0]), (ring.held - 1) // _BLOCK)
            places = jnp.minimum(block * _BLOCK + _draw(blocks[block], uniform[1]), ring.held - 1)
            chances = ring.weights[places]
        return places, jax.tree.map(lambda leaf: leaf[places], ring.items), chances

    def update_priorities(self, ring: Ring, places: Array, errors: Array, is_active: Array) -> Ring:
        """An item that was drawn twice gets the larger priority, in whichever order the device writes."""
        assert ring.weights is not None
        priorities, scale = ring.scale.after(errors.astype(jnp.float32))
        places = self._or_nowhere(places, is_active)
        weights = ring.weights.at[places].set(0, mode="drop")
        return ring._replace(
            weights=weights.at[places].max(priorities**self._exponent, mode="drop"),
            scale=jax.tree.map(lambda new, old: jnp.where(is_active, new, old), scale, ring.scale),
        )

    def save(self, ring: Ring, folder: Path, read: Callable[[np.ndarray], Chunk] | None = None) -> None:
        """Writes a Ring of NumPy arrays in the format that every launcher reads.

        If its items have stayed on the device, `read` fetches those at some places.
        """

        def block(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            items = self._layout.empty(len(places))
            found = read(places) if read else jax.tree.map(lambda kept: kept[places], ring.items)
            jax.tree.map(np.copyto, self._layout.chunk(items), found)
            if ring.weights is None or not self._exponent:
                return items, np.ones(len(places))
            # In float64, raising this to the exponent again gives back the very same float32.
            return items, ring.weights[places].astype(np.float64) ** (1 / self._exponent)

        oldest_first = np.arange(ring.position - ring.held, ring.position) % self._size
        saved_replay.write(folder, oldest_first, self._layout.item_bytes, block)

    def restore(self, ring: Ring, blocks: Iterable[tuple[np.ndarray, np.ndarray]], oldest: int) -> None:
        """Fills an empty Ring of NumPy arrays with saved items, from the place `oldest` on."""
        for items, priorities in blocks:
            places = (oldest + ring.held + np.arange(len(items))) % self._size
            for kept, field in zip(
                *map(jax.tree.leaves, (ring.items, self._layout.chunk(items))), strict=True
            ):
                kept[places] = field
            if ring.weights is not None:
                ring.weights[places] = priorities**self._exponent
            ring.held[...] += len(items)
        ring.position[...] = (oldest + ring.held) % self._size

    def _or_nowhere(self, places: Array, is_active: Array) -> Array:
        return jnp.where(is_active, places, self._size + _BLOCK)


def _draw(weights: Array, uniform: Array) -> Array:
    """For each of [n, 1] numbers in [0, 1), an index into the last dimension, in proportion to its weight."""
    sums = jax.lax.associative_scan(jnp.add, weights, axis=weights.ndim - 1)
    return jnp.sum(sums[..., :-1] <= uniform * sums[..., -1:], axis=-1, dtype=jnp.int32)
