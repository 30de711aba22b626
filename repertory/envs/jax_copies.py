"""Resets and steps N copies of a JAX environment, as pure functions.

Resets happen here and not in the library, so that an episode's last observation is kept, and every episode
starts from a new random state.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from repertory.core.chunk import Array, Tree
from repertory.envs.jax_env import Copies, JaxEnv
from repertory.runtime.trees import where_rows


def reset_copies(env: JaxEnv, count: int, key: Array) -> Copies:
    """Starts an episode in each of `count` copies. Under domain randomisation, each gets another variant."""
    keys = [jax.random.split(key, count)]
    if env.variants:
        offset = jax.random.randint(jax.random.fold_in(key, count), (), 0, env.variants, jnp.int32)
        keys.append((offset + jnp.arange(count, dtype=jnp.int32)) % env.variants)
    latest = jax.vmap(env.reset)(*keys)
    return Copies(latest, jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.float32))


def step_copies(env: JaxEnv, copies: Copies, actions: Tree, key: Array, cap: int | None = None) -> Copies:
    """Steps every copy, whether or not it has ended. `cap` truncates episodes, as the time limit does."""
    keys, length = jax.random.split(key, len(copies.length)), copies.length + 1
    latest = jax.vmap(env.step)(copies.latest.state, actions, keys)
    if limit := min(filter(None, [env.time_limit, cap]), default=None):
        latest = latest._replace(truncated=latest.truncated | (length >= limit))
    so_far, info = dict(copies.latest.info or {}), dict(latest.info or {})
    info |= {name: so_far[name] + info[name] for name in env.summed}
    return Copies(latest._replace(info=info), length, copies.episode_return + latest.reward)


def drop_diverged(before: Copies, after: Copies) -> tuple[Copies, Array]:
    """Zeroes each step that has ended its episode with NaN or infinity, and says which those were.

    It does for a compiled program what `Row.drop_if_diverged` does on the host.
    """
    latest = after.latest
    floats = [each for each in jax.tree.leaves(latest[1:3]) if jnp.issubdtype(each.dtype, jnp.floating)]
    is_finite = [jnp.isfinite(each).reshape(len(each), -1).all(1) for each in floats]
    diverged = after.ended & ~functools.reduce(jnp.logical_and, is_finite)
    given = {name: getattr(latest, name) for name in ("observation", "reward", "kept")}
    zeroed = where_rows(diverged, jax.tree.map(jnp.zeros_like, given), given)
    episode_return = jnp.where(diverged, before.episode_return, after.episode_return)
    return after._replace(episode_return=episode_return).with_latest(**zeroed), diverged


def step_or_reset(
    env: JaxEnv,
    copies: Copies,
    actions: Tree,
    keys: Array,
    cap: int | None = None,
    anywhere: Callable[[Array], Array] = jnp.any,
    fresh: Copies | None = None,
) -> Copies:
    """Resets the copies whose episodes have ended, and steps the others. It takes a pair of keys.

    A reset can cost as much as a step, so it is computed only if `anywhere(ended)` is true. With `fresh`
    episodes to start, none is computed and there is no branch.
    """

    def with_resets(stepped: Copies) -> Copies:
        return env.where(copies.ended, reset_copies(env, len(copies.length), keys[1]), stepped)

    stepped = step_copies(env, copies, actions, keys[0], cap)
    if fresh is not None:
        return env.where(copies.ended, fresh, stepped)
    return jax.lax.cond(anywhere(copies.ended), with_resets, lambda stepped: stepped, stepped)
