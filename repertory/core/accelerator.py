"""Chooses between a program's two forms, and has the pieces of the accelerator's form.

On a GPU, a small computation takes as long as its count of kernels, loop turns and branches, whatever their
sizes. So there a program does more arithmetic in fewer of them. On a CPU, that would only slow it down.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError

__all__: list[str] = []  # No agent needs to know its device.

FORM = "REPERTORY_FORM"
# To copy a larger array, or larger rows of a batch, would take longer than a kernel of their own.
_LARGEST_JOINED, _LARGEST_JOINED_ROW = 2**17, 2**10
_SHUFFLE_ROUNDS, _LEAST_FACTOR = 6, 16


def forced() -> bool | None:
    """Whether the environment asks for the accelerator's form, or None if it leaves that to the platform."""
    if (form := os.environ.get(FORM)) not in (None, "", "cpu", "accelerator"):
        raise UsageError(f"{FORM} should be cpu or accelerator, not {form!r}.")
    return form == "accelerator" if form else None


def in_use() -> bool:
    """Whether what is traced now should take the accelerator's form."""
    return jax.default_backend() != "cpu" if (is_forced := forced()) is None else is_forced


def joined(tree: Tree, leading: int = 0) -> tuple[list[Array], Callable[[list[Array]], Tree]]:
    """Joins a tree's small arrays into one for each dtype, keeping their `leading` dimensions.

    It also returns the inverse, which takes arrays with any leading dimensions.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    shapes, groups = [leaf.shape[leading:] for leaf in leaves], dict[Any, list[int]]()
    largest = _LARGEST_JOINED_ROW if leading else _LARGEST_JOINED
    for index, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
        groups.setdefault(str(leaf.dtype) if math.prod(shape) <= largest else index, []).append(index)

    def join(group: list[int]) -> Array:
        rows = [leaves[i].reshape(*leaves[i].shape[:leading], math.prod(shapes[i])) for i in group]
        return jnp.concatenate(rows, -1) if len(group) > 1 else leaves[group[0]]

    def separate(arrays: list[Array]) -> Tree:
        found = {}
        for array, group in zip(arrays, groups.values(), strict=True):
            ends = np.cumsum([math.prod(shapes[i]) for i in group])
            for i, end in zip(group, ends, strict=True):
                part = array[..., end - math.prod(shapes[i]) : end] if len(group) > 1 else None
                found[i] = array if part is None else part.reshape((*part.shape[:-1], *shapes[i]))
        return jax.tree.unflatten(structure, [found[i] for i in range(len(leaves))])

    return list(map(join, groups.values())), separate


def scan(
    body: Callable[[Any, Any], Any], carry: Tree, inputs: Tree, unroll: int = 1, joins_carry: bool = False
) -> tuple[Any, Any]:
    """`lax.scan`. On an accelerator, a turn stores all of its small outputs at once.

    With `joins_carry`, it computes all of its small carried arrays at once too. For a learner's state, that
    is one pass for every optimiser and target network. To separate them afterwards takes a kernel each.
    """
    if not in_use():
        return jax.lax.scan(body, carry, inputs)
    inverses = []
    carry, carried = joined(carry) if joins_carry else (carry, lambda carry: carry)

    def joining(carry: Tree, inputs: Tree) -> Any:
        carry, outputs = body(carried(carry), inputs)
        arrays, separate = joined(outputs)
        inverses.append(separate)
        return joined(carry)[0] if joins_carry else carry, arrays

    carry, arrays = jax.lax.scan(joining, carry, inputs, unroll=unroll)
    return carried(carry), inverses[-1](arrays)


def row_picker(batch: Tree) -> Callable[[Array], Tree]:
    """A function from indices to those rows of every array. On an accelerator, one gather takes them all."""
    arrays, separate = joined(batch, leading=1) if in_use() else (batch, lambda rows: rows)
    return lambda picks: separate(jax.tree.map(lambda array: array[picks], arrays))


def _hashed(numbers: Array) -> Array:
    """MurmurHash3's last step, after which every bit depends on all 32 of the input's."""
    numbers = (numbers ^ (numbers >> 16)) * np.uint32(0x85EBCA6B)
    numbers = (numbers ^ (numbers >> 13)) * np.uint32(0xC2B2AE35)
    return numbers ^ (numbers >> 16)


def permutation(key: Array, size: int) -> Array:
    """A random order of `size` indices. On an accelerator it needs no sort, if `size` has two large factors.

    The indices are then a grid, whose rows and columns are rotated in turn by random amounts. That is a
    Feistel network (Black and Rogaway 2002, "Ciphers with arbitrary finite domains").
    """
    rows = max((each for each in range(1, math.isqrt(size) + 1) if size % each == 0), default=0)
    if not in_use() or rows < _LEAST_FACTOR:
        return jax.random.permutation(key, size)
    columns, secrets = size // rows, jax.random.bits(key, (_SHUFFLE_ROUNDS // 2, 2), jnp.uint32)
    row, column = jnp.divmod(jnp.arange(size, dtype=jnp.uint32), np.uint32(columns))
    for first, second in secrets:
        column = (column + _hashed(_hashed(row) ^ first) % columns) % columns
        row = (row + _hashed(_hashed(column) ^ second) % rows) % rows
    return (row * columns + column).astype(jnp.int32)


def recurrence(factors: Array, terms: Array, reverse: bool = False) -> Array:
    """Solves x_t = factor_t x_{t-1} + term_t for [B, T] arrays, from zero and with no loop over time.

    With `reverse`, it is x_{t+1} in the place of x_{t-1}.
    """

    def compose(earlier: Any, later: Any) -> Any:
        return [earlier[0] * later[0], earlier[1] * later[0] + later[1]]

    return jax.lax.associative_scan(compose, [factors, terms], reverse, axis=1)[1]
