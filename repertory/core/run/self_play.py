"""Self-play: an Agent that also keeps a pool of its earlier policies, and acts as one of them on request.

The pool is part of the learner's state, so checkpoints keep it, and it is published with the policy.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from repertory.core.agent import Agent, Context, Policy
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.selection import where_rows
from repertory.envs.roster import OPPONENT_KEY, PLAYER_KEY


class Pool(NamedTuple):
    """Earlier policies, with a leading dimension of the pool's size.

    Attributes:
        steps: the Context's steps when each was kept, so that it explores as it did then.
        progress: likewise.
        filled: how many places have had a version put into them.
        latest: the place that was written last.
    """

    params: Tree
    steps: Array
    progress: Array
    filled: Array
    latest: Array


class WithPool(NamedTuple):
    """The wrapped agent's state or parameters (`inner`), together with the pool."""

    inner: Tree
    pool: Pool


def with_pool(agent: Agent, size: int) -> Agent:
    """Place k of the pool gets the policy as it is when k / size of the run has passed.

    The versions are spread over the whole run, from the untrained one on. A policy that met only its recent
    selves would forget how to beat weaker play.
    """

    def init(key: Array) -> WithPool:
        inner = agent.init(key)
        params = jax.tree.map(lambda leaf: jnp.repeat(jnp.asarray(leaf)[None], size, 0), agent.publish(inner))
        zeros = jnp.zeros(size, jnp.float32)
        return WithPool(inner, Pool(params, zeros, zeros, jnp.int32(1), jnp.int32(0)))

    def act(params: WithPool, carry: Tree, obs: Tree, context: Context, key: Array) -> Any:
        """All opponents in one call are the same version. Until the pool is full, versions wrap around."""
        (own_key, other_key), pool = jax.random.split(key), params.pool
        action, own_carry, extras = agent.policy.act(params.inner, carry, obs[PLAYER_KEY], context, own_key)
        place = jnp.maximum(jnp.max(obs[OPPONENT_KEY]) - 1, 0) % pool.filled
        earlier, steps, progress = jax.tree.map(lambda leaf: jnp.asarray(leaf)[place], pool[:3])
        then = dataclasses.replace(context, steps=steps, progress=progress, greedy=False)
        other = agent.policy.act(earlier, carry, obs[PLAYER_KEY], then, other_key)[:2]
        return *where_rows(obs[OPPONENT_KEY] > 0, other, (action, own_carry)), extras

    def update(state: WithPool, batches: Mapping[str, Chunk], context: Context, key: Array) -> Any:
        pool = state.pool
        # A pool has no gaps, even if one update spans several places. A resume with more steps lowers the
        # progress, and so writes places again, but never that of the untrained version.
        place = jnp.minimum(jnp.int32(context.progress * size), jnp.minimum(pool.filled, size - 1))

        def keep(pool: Pool) -> Pool:
            now = agent.publish(state.inner), context.steps, context.progress
            kept = jax.tree.map(lambda stack, leaf: stack.at[place].set(leaf), pool[:3], now)
            return Pool._make([*kept, jnp.maximum(pool.filled, place + 1), place])

        own = {name: chunk._replace(obs=chunk.obs[PLAYER_KEY]) for name, chunk in batches.items()}
        inner, report = agent.update(state.inner, own, context, key)
        is_due = (place != pool.latest) & (place > 0)
        return WithPool(inner, jax.lax.cond(is_due, keep, lambda pool: pool, pool)), report

    return Agent(
        sources=agent.sources,
        policy=Policy(act, agent.policy.reset, carry_is_noise=agent.policy.carry_is_noise),
        init=init,
        update=update,
        publish=lambda state: WithPool(agent.publish(state.inner), state.pool),
    )
