"""One step of a policy, as actors take it, with its networks' estimates, and as a `jax.export` program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from repertory.acting import exported_program
from repertory.core.agent import Context, Estimates, Inspect, Policy
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.runtime.trees import where_rows


class Acted(NamedTuple):
    """The result of `step`. `before` is the carry that the policy got. `carry` and `key` are the new ones."""

    action: Array
    extras: Tree
    before: Tree
    carry: Tree
    key: Array


def step(
    policy: Policy, params: Tree, carry: Tree, obs: Tree, first: Array, context: Context, key: Array
) -> Acted:
    """Resets the memory of those environments that start an episode, then acts."""
    key, reset_key, act_key = jax.random.split(key, 3)
    before = where_rows(first, policy.reset(len(first), reset_key), carry)
    context = dataclasses.replace(context, rank=jnp.broadcast_to(context.rank, first.shape))
    action, carry, extras = policy.act(params, before, obs, context, act_key)
    return Acted(action, extras, before, carry, key)


def trained_context(greedy: bool) -> Context:
    """Returns the context in which a trained policy acts: past every warm-up and schedule."""
    return Context(steps=1e18, progress=1.0, rank=1.0, greedy=greedy)


def blank_carry(shapes: Tree, count: int) -> Tree:
    """Zeros in the place of `count` episodes' memory, from the shapes of one episode's."""
    return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape[1:]), leaf.dtype), shapes)


def trained_step(
    policy: Policy, params: Tree, carry: Tree, obs: Tree, first: Array, key: Array, greedy: bool
) -> Acted:
    """A trained policy's `step`. The carry keeps its dtypes, as a loop needs it to."""
    acted = step(policy, params, carry, obs, first, trained_context(greedy), key)
    return acted._replace(carry=jax.tree.map(lambda new, old: new.astype(old.dtype), acted.carry, carry))


HOW_TO_DECLARE = (
    "An agent declares its Q-values, distribution, values or critic in its Policy, as in "
    "Policy(act, inspect=trainer.declare(q_values=lambda net, obs, carry: net.q(obs)))"
)


def estimates(
    policy: Policy, params: Tree, carry: Tree, obs: Tree, state: Tree, action: Array
) -> Estimates | None:
    """Calls the policy's `inspect`, or returns None if it has none. `carry` is a step's `before`."""
    found: list[Estimates] = []

    def inspector(inspect: Inspect, *inputs: Tree) -> None:
        if not found:  # An add-on's own declaration comes before that of the agent inside it.
            found.append(_checked(inspect(*inputs, state, action), len(action)))  # type: ignore[call-arg]

    context = dataclasses.replace(trained_context(True), rank=jnp.ones(len(action)), inspector=inspector)
    policy.act(params, carry, obs, context, jnp.zeros(2, jnp.uint32))
    return found[0] if found else None


def _checked(found: Estimates, count: int) -> Estimates:
    if not isinstance(found, Estimates):
        raise UsageError(f"The policy's `inspect` returned {type(found).__name__}, not Estimates.")
    for name, axes in (("q_values", ["N", "actions"]), ("values", ["N"]), ("critic", ["N"])):
        if (each := getattr(found, name)) is not None and (each.ndim != len(axes) or len(each) != count):
            raise UsageError(
                f"The policy declares `{name}` of shape {each.shape} for {count} observations. "
                f"It should be [{', '.join(axes)}]."
            )
    return found


def acting_function(
    policy: Policy, params: Tree, carry: Tree, obs: Tree, greedy: bool, vectorised: bool
) -> Callable[..., Any]:
    """The function `(params, carry, obs, first, key) -> (action, carry)`, for any batch size.

    The tree arguments only give shapes, for a batch of one. The function takes and returns each tree as a
    flat list of arrays. Unless it is `vectorised`, it takes the rows in turn, which any policy allows.
    """
    structure = jax.tree.structure((params, carry, obs))

    def one(params: Any, carry: Any, obs: Any, first: Array, key: Array) -> Any:
        # The policy's own code only ever sees a batch of one, so it need not cope with a symbolic size.
        trees = jax.tree.unflatten(structure, [*params, *(leaf[None] for leaf in (*carry, *obs))])
        acted = trained_step(policy, trees[0], trees[1], trees[2], first[None], key, greedy)
        return acted.action[0], [leaf[0] for leaf in jax.tree.leaves(acted.carry)]

    def many(params: Any, carry: Any, obs: Any, first: Array, key: Array) -> Any:
        keys = jax.random.split(key, first.shape[0])
        return jax.vmap(one, in_axes=(None, 0, 0, 0, 0))(params, carry, obs, first, keys)

    def in_turn(params: Any, carry: Any, obs: Any, first: Array, key: Array) -> Any:
        keys = jax.random.split(key, first.shape[0])
        return jax.lax.map(lambda row: one(params, *row), (carry, obs, first, keys))

    return many if vectorised else in_turn


def export_policy(policy: Policy, params: Tree, carry: Tree, obs: Tree, greedy: bool) -> Any:
    """Exports `acting_function`, whose docstring gives the arguments."""
    function = functools.partial(acting_function, policy, params, carry, obs, greedy)
    (size,) = export.symbolic_shape("n")

    def batched(tree: Tree) -> list[Any]:
        return [jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype) for leaf in jax.tree.leaves(tree)]

    first, key = jax.ShapeDtypeStruct((size,), bool), jax.ShapeDtypeStruct((2,), np.uint32)
    shapes = jax.tree.leaves(params), batched(carry), batched(obs), first, key
    try:
        return exported_program.make(function(vectorised=True), *shapes)
    except NotImplementedError:
        # A row may choose its own filters, as an opponent in self-play does. XLA batches such a convolution
        # only if it knows the number of rows.
        return exported_program.make(function(vectorised=False), *shapes)
