"""Reads traced functions: what one costs, and which of its work could be done before its loop."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from repertory.core import accelerator
from repertory.core.chunk import Array, Tree

_TURNS_OF_A_WHILE_LOOP = 100
_MOST_OPERATIONS_IN_A_TURN, _MOST_UNROLLED = 4_000, 8
_MOST_ELEMENTS_AHEAD = 2**26


def operations(traced: Any) -> int:
    """How many operations a jaxpr runs one after another. Those of a loop count once for each turn."""
    if isinstance(traced, tuple):
        return sum(map(operations, traced))
    if not isinstance(traced, core.Jaxpr | core.ClosedJaxpr):
        return 0
    total = 0
    for each in traced.eqns:
        turns = _TURNS_OF_A_WHILE_LOOP if each.primitive.name == "while" else each.params.get("length", 1)
        total += turns * operations(tuple(each.params.values())) or 1
    return total


class _Needs(enum.IntEnum):
    """The latest of a turn's arguments on which a value depends."""

    NOTHING, INPUTS, CARRY = range(3)


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    needs: _Needs
    size: int = 0
    constant: Any = None


class _Operation(NamedTuple):
    equation: Any
    needs: _Needs
    inputs: list[_Value]
    outputs: list[_Value]


def _flatten(traced: Any, arguments: Sequence[_Value], found: list[_Operation]) -> list[_Value]:
    """Adds a jaxpr's operations to `found`, with those of the jitted functions in it. Returns its results."""
    values = dict(zip(traced.jaxpr.invars, arguments, strict=True))
    constants = (_Value(_Needs.NOTHING, constant=each) for each in traced.consts)
    values.update(zip(traced.jaxpr.constvars, constants, strict=True))

    def read(name: Any) -> _Value:
        return _Value(_Needs.NOTHING, constant=name.val) if isinstance(name, core.Literal) else values[name]

    for equation in traced.eqns:
        inputs = list(map(read, equation.invars))
        if equation.primitive.name in ("jit", "pjit"):
            outputs = _flatten(equation.params["jaxpr"], inputs, found)
        else:
            needs = max([_Needs.CARRY if equation.effects else _Needs.NOTHING, *(v.needs for v in inputs)])
            outputs = [_Value(needs, math.prod(getattr(each.aval, "shape", ()))) for each in equation.outvars]
            found.append(_Operation(equation, needs, inputs, outputs))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, traced.jaxpr.outvars))


def _compute(
    steps: Iterable[_Operation], known: dict[_Value, Array], wanted: Sequence[_Value]
) -> list[Array]:
    for equation, _, inputs, outputs in steps:
        params: Any = equation.primitive.get_bind_params(equation.params)
        functions, params = params if isinstance(params, tuple) else ((), params)  # An older JAX gives both.
        with equation.ctx.manager:
            results = equation.primitive.bind(
                *functions, *(known.get(v, v.constant) for v in inputs), **params
            )
        known.update(zip(outputs, results if equation.primitive.multiple_results else [results], strict=True))
    return [known.get(each, each.constant) for each in wanted]


def scan_drawing_first(body: Callable[..., Any], carry: Tree, keys: Array, copies: int) -> tuple[Any, Any]:
    """`lax.scan` over random keys, in as few kernels and turns as an accelerator should have.

    Whatever `body` computes from its key alone, such as noise and initial states, is computed for all turns
    at once, before the loop. The results are the same. A small body is also unrolled. `copies` is how many
    such loops run side by side, each of which needs memory for its draws.
    """
    traced, shapes = jax.make_jaxpr(body, return_shape=True)(carry, keys[0])
    if (cost := operations(traced)) > _MOST_OPERATIONS_IN_A_TURN * _MOST_UNROLLED:
        return accelerator.scan(body, carry, keys)
    carried, key = [_Value(_Needs.CARRY) for _ in jax.tree.leaves(carry)], _Value(_Needs.INPUTS)
    steps: list[_Operation] = []
    results = _flatten(traced, [*carried, key], steps)
    before = [each for each in steps if each.needs != _Needs.CARRY]
    inside = [each for each in steps if each.needs != _Needs.INPUTS]
    used = dict.fromkeys([key, *(value for each in inside for value in each.inputs), *results])
    drawn = [each for each in used if each.needs == _Needs.INPUTS]
    if sum(each.size for each in drawn) * len(keys) * copies > _MOST_ELEMENTS_AHEAD:
        before, inside, drawn = [], steps, [key]

    def turn(carry: Tree, draws: list[Array]) -> Any:
        known = dict(zip([*carried, *drawn], [*jax.tree.leaves(carry), *draws], strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), _compute(inside, known, results))

    draws = jax.vmap(lambda own: _compute(before, {key: own}, drawn))(keys)
    most = min(_MOST_UNROLLED, _MOST_OPERATIONS_IN_A_TURN // cost)
    unroll = max((each for each in range(1, most + 1) if len(keys) % each == 0), default=1)
    return accelerator.scan(turn, carry, draws, unroll)
