"""One step of a policy, shared by actors, the evaluator and the exported policy."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from repertory.core.agent import Context, Policy
from repertory.core.chunk import Array, Tree


class Acted(NamedTuple):
    """`before` is the memory that the policy was given, and `carry` and `key` are for the next call."""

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

    def choose(fresh: Array, kept: Array) -> Array:
        return jnp.where(first.reshape(-1, *(1,) * (kept.ndim - 1)), fresh, kept)

    before = jax.tree.map(choose, policy.reset(len(first), reset_key), carry)
    action, carry, extras = policy.act(params, before, obs, context, act_key)
    return Acted(action, extras, before, carry, key)


def trained(greedy: bool) -> Context:
    """The context in which a finished policy acts: past every warm-up and schedule."""
    return Context(steps=1e18, progress=1.0, rank=1.0, greedy=greedy)


def jitted(policy: Policy) -> Any:
    """`step`, which gives a flat list of what to store, with the action first, then the carry and the key."""

    def act(*arguments: Tree) -> tuple[list[Array], Tree, Array]:
        acted = step(policy, *arguments)
        return jax.tree.leaves((acted.action, acted.extras, acted.before)), acted.carry, acted.key

    # jax 0.6's older CPU runtime starts a small call sooner. A choice in XLA_FLAGS wins.
    older = jax.__version_info__[:2] == (0, 6) and "thunk_runtime" not in os.environ.get("XLA_FLAGS", "")
    options = {"xla_cpu_use_thunk_runtime": False, "xla_backend_optimization_level": 1}
    return jax.jit(act, compiler_options=options if older else None)
