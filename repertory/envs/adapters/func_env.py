"""Gymnasium's `FuncEnv` as a JaxEnv."""

from typing import Any

import jax

from repertory.core.chunk import Array, Tree
from repertory.envs import masks
from repertory.envs.jax_env import JaxEnv, Outcome, numbers_in


def adapt(env: Any, time_limit: int | None = None) -> JaxEnv:
    """A FuncEnv has no time limit of its own, so one comes from the caller or from `max_episode_steps`."""

    def call(name: str, params: Any, *arguments: Any) -> Any:
        """Its methods may have default params of their own, or take none."""
        return getattr(env, name)(*arguments, *([] if params is None else [params]))

    def seen(state: Tree, key: Array, params: Any) -> Outcome:
        info = call("state_info", params, state)
        observation = call("observation", params, state, key)
        return Outcome(state, observation, mask=masks.in_info(info), info=numbers_in(info))

    def reset(key: Array, params: Any) -> Outcome:
        state_key, observation_key = jax.random.split(key)
        return seen(call("initial", params, state_key), observation_key, params)

    def step(before: Tree, action: Tree, key: Array, params: Any) -> Outcome:
        keys = jax.random.split(key, 4)
        state = call("transition", params, before, action, keys[0])
        after = seen(state, keys[1], params)
        return after._replace(
            reward=call("reward", params, before, action, state, keys[2]),
            terminated=call("terminal", params, state, keys[3]),
            info={**(after.info or {}), **numbers_in(call("transition_info", params, before, action, state))},
        )

    limit = time_limit or getattr(env, "max_episode_steps", None)
    params = getattr(env, "default_params", None)
    return JaxEnv(reset, step, env.observation_space, env.action_space, limit, params)
