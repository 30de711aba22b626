"""Copies of a JAX environment as a Gymnasium vector environment, for actors on the host."""

import functools
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repertory.core.chunk import Array, Tree
from repertory.core.spaces import MASK_KEY
from repertory.envs.episodes import TOTALS_KEY
from repertory.envs.jax_copies import reset_copies, step_or_reset
from repertory.envs.jax_env import Copies, JaxEnv


# The environment is a static argument, so that all batches of one size share a compilation.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _reset(env: JaxEnv, count: int, params: Tree, key: Array) -> tuple[Copies, Array]:
    key, reset_key = jax.random.split(key)
    return reset_copies(env.with_params(params), count, reset_key), key


@functools.partial(jax.jit, static_argnums=0)
def _step(env: JaxEnv, params: Tree, before: Copies, actions: Tree, key: Array) -> tuple[Copies, Array]:
    keys = jax.random.split(key, 3)
    return step_or_reset(env.with_params(params), before, actions, keys[1:]), keys[0]


class JaxBatch(VectorEnv):
    """Makes one jitted call for each step of the whole batch. Its autoreset mode is NEXT_STEP."""

    def __init__(self, env: JaxEnv, num_envs: int, seed: int) -> None:
        self.jax_env, self.num_envs, self.max_episode_steps = env, num_envs, env.time_limit
        self._env = env.keeping(env.summed)  # Wrappers expect each step's own values.
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_fps": env.steps_per_second}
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
        self._copies, self._key = _reset(self._env, self.num_envs, self._changed, key)
        observations, *_, info = self._results()
        return observations, info

    def step(self, actions: Any) -> Any:
        inputs = self._changed, self._copies, actions, self._key
        self._copies, self._key = _step(self._env, *inputs)
        results = self._results()
        if jax.config.jax_disable_jit and not _is_sound(*results[:4]):  # type: ignore[attr-defined]
            with jax.debug_nans(True), jax.debug_infs(True):  # Under --debug, this raises at the line.
                _step(self._env, *inputs)
        return results

    def render(self) -> Any:
        """The first copy's frame alone, if the environment can draw one."""
        return self._env.render and [self._env.render(self._copies.latest.state)]

    def _results(self) -> tuple[Any, ...]:
        """Copies, since wrappers write to them."""
        *results, mask, info, kept = jax.tree.map(np.array, self._copies.latest[1:])
        totals = {TOTALS_KEY: {name: info[name] for name in self._env.summed}} if self._env.summed else {}
        return *results, {**info, **kept, **totals, **({} if mask is None else {MASK_KEY: mask})}


def _is_sound(observations: Tree, rewards: Array, terminated: Array, truncated: Array) -> bool:
    """Whether every copy that goes on has given finite numbers."""
    goes_on = ~(terminated | truncated)
    return all(np.isfinite(each[goes_on]).all() for each in jax.tree.leaves((observations, rewards)))
