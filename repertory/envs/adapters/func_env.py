"""Gymnasium's `FuncEnv` as a JaxEnv."""

from typing import Any

import gymnasium

from repertory.core.chunk import Array, Tree
from repertory.envs import masks
from repertory.envs.adapters import Adapter, is_a

# These wrappers change nothing that a compiled run would miss. The time limit is read from its wrapper.
_HARMLESS = (
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
)


def adapt(env: Any, time_limit: int | None = None) -> Any:
    """A FuncEnv has no time limit of its own, so one comes from the caller or from `max_episode_steps`.

    As in Gymnasium, all methods of one step get the same key, so a reward can redraw a transition's noise.
    """
    from repertory.envs.jax_env import JaxEnv, Outcome, numbers_in

    def call(name: str, params: Any, *arguments: Any) -> Any:
        """Its methods may have default params of their own, or take none."""
        return getattr(env, name)(*arguments, *([] if params is None else [params]))

    def seen(state: Tree, key: Array, params: Any) -> Outcome:
        info = call("state_info", params, state)
        observation = call("observation", params, state, key)
        return Outcome(state, observation, mask=masks.in_info(info), info=numbers_in(info))

    def reset(key: Array, params: Any) -> Outcome:
        return seen(call("initial", params, key), key, params)

    def step(before: Tree, action: Tree, key: Array, params: Any) -> Outcome:
        state = call("transition", params, before, action, key)
        after = seen(state, key, params)
        return after._replace(
            reward=call("reward", params, before, action, state, key),
            terminated=call("terminal", params, state, key),
            info={**(after.info or {}), **numbers_in(call("transition_info", params, before, action, state))},
        )

    limit = time_limit or getattr(env, "max_episode_steps", None)
    params = getattr(env, "default_params", None)
    return JaxEnv(reset, step, env.observation_space, env.action_space, limit, params)


def inside(env: gymnasium.Env) -> Any:
    """The FuncEnv in Gymnasium's own wrapper for one, as behind `phys2d/` ids, unless others wrap that."""
    while type(env) in _HARMLESS:
        env = env.env  # type: ignore[attr-defined]
    if not is_a(env, "FunctionalJaxEnv"):
        return None
    own = {getattr(type(env), name).__qualname__.partition(".")[0] for name in ("reset", "step")}
    return env.func_env if own == {"FunctionalJaxEnv"} else None  # type: ignore[attr-defined]


ADAPTER = Adapter(recognises=lambda made: is_a(made, "FuncEnv"), adapt=adapt)
