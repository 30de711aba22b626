"""Gymnasium's `FuncEnv` as a JaxEnv."""

from typing import Any

import jax

from repertory.core.chunk import Array, Tree
from repertory.core.envs.jax_envs.jax_env import JaxEnv, Outcome, mask_in


def adapt(env: Any, time_limit: int | None = None) -> JaxEnv:
    """A FuncEnv has no time limit of its own, so one comes from the caller or from `max_episode_steps`."""
    params = getattr(env, "default_params", None)
    given = () if params is None else (params,)  # Its methods may have defaults of their own, or no params.

    def seen(state: Tree, key: Array) -> Outcome:
        mask = mask_in(env.state_info(state, *given))
        return Outcome(state, env.observation(state, key, *given), mask=mask)

    def reset(key: Array) -> Outcome:
        state_key, observation_key = jax.random.split(key)
        return seen(env.initial(state_key, *given), observation_key)

    def step(before: Tree, action: Tree, key: Array) -> Outcome:
        keys = jax.random.split(key, 4)
        state = env.transition(before, action, keys[0], *given)
        return seen(state, keys[1])._replace(
            reward=env.reward(before, action, state, keys[2], *given),
            terminated=env.terminal(state, keys[3], *given),
        )

    limit = time_limit or getattr(env, "max_episode_steps", None)
    return JaxEnv(reset, step, env.observation_space, env.action_space, limit)
