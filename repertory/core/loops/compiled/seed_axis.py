"""Lets code that is written for one seed run for several at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from repertory.core.chunk import Array, Tree

_NAME = "repertory_seeds"


class SeedAxis:
    """The seeds of one program. On the host, their arrays always have a leading dimension of `count`.

    Inside the program one seed has no such dimension and no `vmap`, under which a `cond` in an agent would
    compute both of its branches.
    """

    def __init__(self, count: int) -> None:
        self.count, self._is_mapped = count, count > 1

    def enter(self, tree: Tree) -> Tree:
        return tree if self._is_mapped else jax.tree.map(lambda leaf: leaf[0], tree)

    def leave(self, tree: Tree) -> Tree:
        return tree if self._is_mapped else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Applies a function of one seed's arrays to those of all seeds."""
        return jax.vmap(function, axis_name=_NAME) if self._is_mapped else function

    def anywhere(self, flags: Array) -> Array:
        """Inside `each`, whether a flag is set for any seed. A `cond` on that runs only one branch."""
        found = jnp.any(flags)
        return jax.lax.pmax(found.astype(jnp.int32), _NAME) > 0 if self._is_mapped else found

    def only_if(self, is_active: Array, new: Tree, old: Tree) -> Tree:
        """Inside `each`, undoes the work of a seed that only ran because another one had to."""
        if not self._is_mapped:
            return new
        return jax.tree.map(lambda new, old: jnp.where(is_active, new, old), new, old)
