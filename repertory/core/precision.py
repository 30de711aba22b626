"""bfloat16 arithmetic in the learner's wide layers. Parameters, optimisers and losses stay float32."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import haiku as hk
import jax.numpy as jnp

__all__: list[str] = []

_HALF = contextvars.ContextVar("half", default=False)
# Layers narrower than this stay float32. Raw observations and value heads need more than bfloat16's eight
# bits of precision, and such layers cost almost nothing.
_NARROW = 32


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Sets the precision of the Networks that are called inside the `with` block."""
    token = _HALF.set(precision == "bfloat16")
    try:
        yield
    finally:
        _HALF.reset(token)


def _call_in_bfloat16(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__" or not args or not isinstance(layer, hk.Linear | hk.ConvND):
        return call(*args, **kwargs)
    if isinstance(layer, hk.Linear) and min(args[0].shape[-1], layer.output_size) < _NARROW:
        return call(*args, **kwargs)
    with hk.custom_getter(lambda get, value, _: get(value.astype(jnp.bfloat16))):
        return call(args[0].astype(jnp.bfloat16), *args[1:], **kwargs).astype(jnp.float32)


def layers() -> contextlib.AbstractContextManager[Any]:
    """Returns a context manager that applies the current precision. Enter it inside a haiku function."""
    return hk.intercept_methods(_call_in_bfloat16) if _HALF.get() else contextlib.nullcontext()
