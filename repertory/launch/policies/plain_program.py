"""Reduces a function to a flat list of JAX's primitive operations, which a converter is likeliest to know.

A greedy policy splits random keys that it never uses, and its memory is a loop of one step. ONNX has poor
forms of both. So nested calls and short loops are unrolled, constants are computed, and what no output needs
is dropped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

# The parameter that holds the body of each kind of nested call.
_BODIES = {"jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_BODIES |= {"custom_vjp_call": "call_jaxpr"}


def _scan_of_one_step(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """An argument or a result that the loop stacks has one more dimension outside it than inside."""
    body = equation.params["jaxpr"]
    rows = [
        each[0] if jnp.ndim(each) > aval.ndim else each
        for each, aval in zip(inputs, body.in_avals, strict=True)
    ]
    results = zip(_run(body.jaxpr, body.consts, rows), equation.outvars, strict=True)
    return [
        jax.lax.expand_dims(each, [0]) if jnp.ndim(each) < var.aval.ndim else each for each, var in results
    ]


def _max_pool(x: Any, params: Any, shape: Sequence[int]) -> Any:
    """Pools one axis at a time, picking entries by products with one-hot matrices.

    jax2onnx's pooling has more dimensions than ONNX Runtime takes, and its slices need a fixed batch size.
    Repeating the edge in the place of padding leaves each maximum as it is.
    """
    windows = zip(
        shape, params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    for axis, (count, size, stride, (before, _)) in enumerate(windows):
        if size > 1 or stride > 1:
            places = np.arange(size)[:, None] + stride * np.arange(count) - before
            picks = np.eye(x.shape[axis], dtype=x.dtype)[np.clip(places, 0, x.shape[axis] - 1)]
            picked = (jnp.tensordot(x, each, (axis, 1)) for each in picks)
            x = jnp.moveaxis(functools.reduce(jax.lax.max, picked), -1, axis)
    return x


def _apply(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _BODIES:
        body = params[_BODIES[primitive.name]]
        return _run(body.jaxpr, body.consts, inputs)
    if primitive.name == "scan" and params["length"] == 1:
        return _scan_of_one_step(equation, inputs)
    if primitive.name == "cummax" and inputs[0].shape[params["axis"]] == 1:
        return inputs
    if primitive.name == "reduce_window_max" and {*params["base_dilation"], *params["window_dilation"]} == {
        1
    }:
        return [_max_pool(inputs[0], params, equation.outvars[0].aval.shape)]
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _run(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, core.Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def simplified(function: Callable[..., list[Any]], *shapes: Any) -> Callable[..., list[Any]]:
    """The same function from arrays of these shapes to a list of arrays."""
    nested = jax.make_jaxpr(function)(*shapes)
    with jax.ensure_compile_time_eval():
        flat = jax.make_jaxpr(lambda *arguments: _run(nested.jaxpr, nested.consts, arguments))(*shapes)
    needed, _ = partial_eval.dce_jaxpr(flat.jaxpr, [True] * len(flat.out_avals), instantiate=True)
    return lambda *arguments: _run(needed, flat.consts, arguments)
