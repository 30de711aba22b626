"""Steps N copies of a JaxEnv as pure functions. The step after an episode's last one resets that copy.

So an episode's last observation is kept, and every episode starts from a new random state.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from repertory.core.chunk import Array, Tree
from repertory.core.selection import where_rows
from repertory.envs.jax_env import JaxEnv, Outcome


class Copies(NamedTuple):
    """The state of N copies of an environment. Every array has a leading dimension of N.

    Attributes:
        latest: the result of each copy's latest reset or step.
        length: the steps of its episode so far, and so zero at an episode's first observation.
        episode_return: the sum of those steps' rewards.
    """

    latest: Outcome
    length: Array
    episode_return: Array

    @property
    def ended(self) -> Array:
        return self.latest.terminated | self.latest.truncated


def reset(env: JaxEnv, count: int, key: Array) -> Copies:
    """Starts an episode in each of `count` copies."""
    latest = jax.vmap(env.reset)(jax.random.split(key, count))
    return Copies(latest, jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.float32))


def step(env: JaxEnv, copies: Copies, actions: Tree, key: Array, cap: int | None = None) -> Copies:
    """Steps every copy, whether or not it has ended. `cap` truncates episodes, as the time limit does."""
    keys, length = jax.random.split(key, len(copies.length)), copies.length + 1
    latest = jax.vmap(env.step)(copies.latest.state, actions, keys)
    if limit := min(filter(None, [env.time_limit, cap]), default=None):
        latest = latest._replace(truncated=latest.truncated | (length >= limit))
    return Copies(latest, length, copies.episode_return + latest.reward)


def step_or_reset(
    env: JaxEnv,
    copies: Copies,
    actions: Tree,
    keys: Array,
    cap: int | None = None,
    anywhere: Callable[[Array], Array] = jnp.any,
) -> Copies:
    """Resets the copies whose episodes have ended, and steps the others. It takes a pair of keys.

    A reset can cost as much as a step, so it is computed only if `anywhere(ended)` is true.
    """

    def with_resets(stepped: Copies) -> Copies:
        return where_rows(copies.ended, reset(env, len(copies.length), keys[1]), stepped)

    stepped = step(env, copies, actions, keys[0], cap)
    return jax.lax.cond(anywhere(copies.ended), with_resets, lambda stepped: stepped, stepped)
