"""Copies of a JaxEnv as a Gymnasium vector environment, for actors, the evaluator, `eval` and `record`."""

import functools
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repertory.core.chunk import Array, Tree
from repertory.envs import jax_batch, masks
from repertory.envs.jax_batch import Copies
from repertory.envs.jax_env import JaxEnv


# The environment is a static argument, so that all batches of one size share a compilation.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _reset(env: JaxEnv, count: int, params: Tree, key: Array) -> tuple[Copies, Array]:
    key, reset_key = jax.random.split(key)
    return jax_batch.reset(env.with_params(params), count, reset_key), key


@functools.partial(jax.jit, static_argnums=0)
def _step(env: JaxEnv, params: Tree, before: Copies, actions: Tree, key: Array) -> tuple[Copies, Array]:
    keys = jax.random.split(key, 3)
    return jax_batch.step_or_reset(env.with_params(params), before, actions, keys[1:]), keys[0]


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
        return *results, info if mask is None else {**info, masks.KEY: mask}
