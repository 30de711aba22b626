"""Rewrites a traced function's convolutions and max-pooling into forms that XLA runs quickly on a CPU.

XLA has a fast CPU kernel only for channels-last convolutions. It transposes other layouts itself, but not
inside a loop. A convolution's gradient always has another layout, so inside a loop it would take ten times as
long. A convolution with a small patch (the kernel's area times its input channels) becomes a matrix product.
The gradient of max-pooling with a small window becomes elementwise.
See "Speed tricks" in docs/benchmarks.md.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from repertory.core.chunk import Array

# XLA's CPU kernel is slow for few channels. Up to this size of patch, a product is faster.
_SMALL_PATCH = 64
_SMALL_WINDOW = 4  # A wider pooling window would take long to compile as slices.


def _as_product(image: Array, kernel: Array, precision: Any) -> Array:
    """A channels-last convolution with no stride or padding, as the product of the patches and the kernel."""
    window = kernel.shape[:-2]
    sides = np.subtract(image.shape[1:-1], window) + 1
    boxes = ((slice(None), *map(slice, corner, corner + sides)) for corner in np.ndindex(window))
    patches = [image[box] for box in boxes]
    rows = jnp.concatenate(patches, axis=-1).reshape(-1, math.prod(kernel.shape[:-1]))
    return jnp.dot(rows, kernel.reshape(-1, kernel.shape[-1]), precision=precision).reshape(
        len(image), *sides, -1
    )


def _is_plain(params: Mapping[str, Any]) -> bool:
    """Whether a convolution has no stride, dilation, groups, padding or output type of its own."""
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    is_dense = {*steps, params["feature_group_count"], params["batch_group_count"]} == {1}
    return is_dense and not np.any(params["padding"]) and params["preferred_element_type"] is None


def _channels_last(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    (batch, channel, *lhs_space), (outputs, inputs, *rhs_space), out = dimension_numbers
    last = lhs.ndim - 1
    image = 0, last, *range(1, last)
    lhs, rhs = lhs.transpose(batch, *lhs_space, channel), rhs.transpose(*rhs_space, inputs, outputs)
    if math.prod(rhs.shape[:-1]) <= _SMALL_PATCH and _is_plain(params):
        result = _as_product(lhs, rhs, params["precision"])
    else:
        layouts = jax.lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
        result = core.primitives.conv_general_dilated_p.bind(lhs, rhs, dimension_numbers=layouts, **params)
    return result.transpose(np.argsort([out[0], *out[2:], out[1]]))


def _max_pool(image: Array, window_dimensions: Any, window_strides: Any, padding: Any) -> Array:
    """Compares shifted slices, from the last axis to the first, so that ties go as they do in XLA."""
    image = jnp.pad(image, padding, constant_values=-np.inf)
    for axis in reversed(range(image.ndim)):
        width, stride = window_dimensions[axis], window_strides[axis]
        span = image.shape[axis] - width + 1
        slices = [jax.lax.slice_in_dim(image, i, i + span, stride, axis) for i in range(width)]
        image = functools.reduce(lambda best, other: jnp.where(best >= other, best, other), slices)
    return image


def _max_pool_gradient(cotangent: Array, image: Array, *, select_prim: Any, **window: Any) -> Array:
    return jax.vjp(functools.partial(_max_pool, **window), image)[1](cotangent)[0]


def _replacement(equation: Any) -> Callable[..., Array] | None:
    if equation.primitive is core.primitives.conv_general_dilated_p:
        return _channels_last
    if equation.primitive is core.primitives.select_and_scatter_add_p:
        is_max = equation.params["select_prim"] is core.primitives.ge_p
        is_empty = 0 in equation.invars[0].aval.shape
        if is_max and not is_empty and max(equation.params["window_dimensions"]) <= _SMALL_WINDOW:
            return _max_pool_gradient
    return None


def _equation(old: Any) -> Any:
    """Replaces one jaxpr equation, or else rewrites any jaxprs nested in its parameters."""
    if not (replacement := _replacement(old)):
        return old.replace(params={name: _rewritten(value) for name, value in old.params.items()})
    shapes = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in old.invars]
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(replacement, **old.params)))(*shapes).eqns
    return call.replace(invars=old.invars, outvars=old.outvars)


def _rewritten(value: Any) -> Any:
    """Rewrites a jaxpr or a tuple of them, such as a loop's body or a cond's branches.

    Any other parameter of an equation is returned unchanged.
    """
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_equation(each) for each in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    return tuple(map(_rewritten, value)) if type(value) is tuple else value


def with_fast_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the rewritten equivalent of `function`.

    The function is traced, so its arguments must be trees of arrays.
    """

    def rewriting(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewriting
