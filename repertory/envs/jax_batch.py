"""Steps N copies of a JaxEnv: as pure functions, and as a Gymnasium vector environment on the host.

Resets happen here and not in the library, so that an episode's last observation is kept, and every episode
starts from a new random state.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repertory.core import spaces
from repertory.core.chunk import Array, Tree
from repertory.envs.jax_env import JaxEnv, Outcome
from repertory.runtime.trees import where_rows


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


# The environment is a static argument, so that all batches of one size share a compilation.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _reset(env: JaxEnv, count: int, params: Tree, key: Array) -> tuple[Copies, Array]:
    key, reset_key = jax.random.split(key)
    return reset(env.with_params(params), count, reset_key), key


@functools.partial(jax.jit, static_argnums=0)
def _step(env: JaxEnv, params: Tree, before: Copies, actions: Tree, key: Array) -> tuple[Copies, Array]:
    keys = jax.random.split(key, 3)
    return step_or_reset(env.with_params(params), before, actions, keys[1:]), keys[0]


class JaxBatch(VectorEnv):
    """Makes one jitted call for each step of the whole batch. Its autoreset mode is NEXT_STEP."""

    def __init__(self, env: JaxEnv, num_envs: int, seed: int) -> None:
        self.jax_env, self.num_envs, self.max_episode_steps = env, num_envs, env.time_limit
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        self._key: Array = np.array([0, seed], np.uint32)
        self._changed: dict[str, np.ndarray] = {}

    @property
    def params_now(self) -> dict[str, Array]:
        return self.jax_env.with_params(self._changed).params

    def set_param(self, name: str, value: Any) -> None:
        self._changed[name] = self.jax_env.as_param(name, value)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        key = self._key if seed is None else np.array([0, seed], np.uint32)
        self._copies, self._key = _reset(self.jax_env, self.num_envs, self._changed, key)
        observations, *_, info = self._results()
        return observations, info

    def step(self, actions: Any) -> Any:
        self._copies, self._key = _step(self.jax_env, self._changed, self._copies, actions, self._key)
        return self._results()

    def render(self) -> None:
        """A JAX environment gives no frames."""

    def _results(self) -> tuple[Any, ...]:
        *results, mask, info = jax.tree.map(np.array, self._copies.latest[1:])  # Wrappers write to them.
        return *results, info if mask is None else {**info, spaces.MASK_KEY: mask}
