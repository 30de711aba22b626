"""A check, made while an update is traced, for a loss whose gradient reaches none of its parameters."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from repertory.core import modes
from repertory.core.chunk import Tree
from repertory.core.errors import UsageError

__all__ = ["strictly", "value_and_grad"]

_STRICT = contextvars.ContextVar("strict", default=False)


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    """Turns the check on for every update that is traced inside the `with` block."""
    with modes.setting(_STRICT, True):
        yield


def value_and_grad(name: str, total: Callable[[Tree], Any], params: Tree) -> Any:
    """Applies `jax.value_and_grad(total, has_aux=True)` to `params`, which are keyed by network name.

    Inside `strictly`, it raises UsageError if the gradient of the loss `name` reaches no parameter.
    """
    if not _STRICT.get():
        return jax.value_and_grad(total, has_aux=True)(params)
    reached = []

    def backward(_: None, gradient: Any) -> Any:
        reached.append(not isinstance(gradient, SymbolicZero))
        return (gradient,)

    tap = jax.custom_vjp(lambda leaf: leaf)
    tap.defvjp(lambda leaf: (leaf.value, None), backward, symbolic_zeros=True)
    result = jax.value_and_grad(lambda params: total(jax.tree.map(tap, params)), has_aux=True)(params)
    if not any(reached):
        nets = " or ".join(map(repr, params)) or "any network"
        raise UsageError(
            f"The loss {name!r} reaches no parameter of {nets}, which it should train. "
            "Does it call `target` in place of `net`, or pass a stop_gradient or an argmax?"
        )
    return result
