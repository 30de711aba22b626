"""One step of a policy, shared by actors, the evaluator and the exported policy."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from repertory.core.agent import Context, Policy
from repertory.core.chunk import Array, Tree
from repertory.core.selection import where_rows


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
