"""Chooses between two trees of arrays, row by row."""

import jax
import jax.numpy as jnp

from repertory.core.chunk import Array, Tree

__all__: list[str] = []  # This is no part of the public kit.


def where_rows(flags: Array, chosen: Tree, other: Tree) -> Tree:
    """Takes the rows of `chosen` whose flag is set, and the rest from `other`."""
    return jax.tree.map(
        lambda yes, no: jnp.where(flags.reshape(-1, *(1,) * (jnp.ndim(no) - 1)), yes, no), chosen, other
    )
