"""Computes the wide layers of haiku and of Flax in bfloat16. Their parameters and outputs stay float32."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from repertory.core import modes
from repertory.core.chunk import Array

__all__: list[str] = []  # Agents choose a precision through `Context`.

# Layers narrower than this stay float32. Raw observations and value heads need more than bfloat16's eight
# bits of precision, and such layers cost almost nothing.
_NARROW = 32
_IS_ON = contextvars.ContextVar("half_precision", default=False)


@contextlib.contextmanager
def in_bfloat16() -> Iterator[None]:
    """Applies to the layers that are called inside the `with` block."""
    with hk.intercept_methods(_call_haiku_layer), modes.setting(_IS_ON, True):
        yield


def _call_haiku_layer(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__" or not args or not isinstance(layer, hk.Linear | hk.ConvND):
        return call(*args, **kwargs)
    if isinstance(layer, hk.Linear) and min(args[0].shape[-1], layer.output_size) < _NARROW:
        return call(*args, **kwargs)
    with hk.custom_getter(lambda get, value, _: get(value.astype(jnp.bfloat16))):
        return call(args[0].astype(jnp.bfloat16), *args[1:], **kwargs).astype(jnp.float32)


def _halved(product: Any, x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    return product(x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16), *args, **kwargs).astype(x.dtype)


def _dot(x: Array, kernel: Array, dimensions: Any, **kwargs: Any) -> Array:
    inputs = math.prod(kernel.shape[axis] for axis in dimensions[0][1])
    if min(inputs, kernel.size // inputs) < _NARROW:
        return jax.lax.dot_general(x, kernel, dimensions, **kwargs)
    return _halved(jax.lax.dot_general, x, kernel, dimensions, **kwargs)


def _convolve(*args: Any, **kwargs: Any) -> Array:
    return _halved(jax.lax.conv_general_dilated, *args, **kwargs)


def flax_attributes(layer: Any) -> dict[str, Any]:
    """The attributes to set on a Linen or NNX layer, so that it follows `in_bfloat16`.

    Flax lets a layer's matrix product or convolution be replaced. A layer whose author has done that, or has
    given it a `dtype`, is left as it is.
    """
    own = vars(layer)
    if not _IS_ON.get() or own.get("dtype") is not None:
        return {}
    products = {"dot_general": _dot, "conv_general_dilated": _convolve}
    return {
        name: product
        for name, product in products.items()
        if name in own and own[name] in (None, getattr(jax.lax, name))
    }
