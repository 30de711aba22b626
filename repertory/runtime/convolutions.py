"""Rewrites convolutions into channels-last layout, the only one for which XLA has a fast CPU kernel.

XLA transposes other layouts itself, but not inside a loop. A convolution's gradient always has another
layout, so inside a loop it would take ten times as long. See "Speed tricks" in docs/benchmarks.md.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from repertory.core.chunk import Array


def _channels_last(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    (batch, channel, *lhs_space), (outputs, inputs, *rhs_space), out = dimension_numbers
    last = lhs.ndim - 1
    image = 0, last, *range(1, last)
    result = core.primitives.conv_general_dilated_p.bind(
        lhs.transpose(batch, *lhs_space, channel),
        rhs.transpose(*rhs_space, inputs, outputs),
        dimension_numbers=jax.lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image),
        **params,
    )
    return result.transpose(np.argsort([out[0], *out[2:], out[1]]))


def _equation(old: Any) -> Any:
    """Rewrites one jaxpr equation: a convolution itself, or else any jaxprs nested in its parameters."""
    if old.primitive is not core.primitives.conv_general_dilated_p:
        return old.replace(params={name: _rewritten(value) for name, value in old.params.items()})
    shapes = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in old.invars]
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_channels_last, **old.params)))(*shapes).eqns
    return call.replace(invars=old.invars, outvars=old.outvars)


def _rewritten(value: Any) -> Any:
    """Rewrites the convolutions in a jaxpr or a tuple of them, such as a loop's body or a cond's branches.

    Any other parameter of an equation is returned unchanged.
    """
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_equation(each) for each in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    return tuple(map(_rewritten, value)) if type(value) is tuple else value


def channels_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns an equivalent of `function` whose convolutions are all channels-last.

    The function is traced, so its arguments must be trees of arrays.
    """

    def transposing(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return transposing
