"""A gymnax environment as a JaxEnv. It calls `step_env`, because `step` loses the last observation."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.envs import masks
from repertory.envs.adapters import Adapter, Library


def _make(env_id: str, /, **kwargs: Any) -> tuple[Any, Any]:
    """Arguments that name a field of the environment's params go there, and the others to its constructor."""
    import gymnax

    names = {field.name for field in dataclasses.fields(gymnax.make(env_id)[1])}
    env, params = gymnax.make(env_id, **{name: kwargs[name] for name in kwargs.keys() - names})
    return env, params.replace(**{name: kwargs[name] for name in kwargs.keys() & names})


def _bound(value: Any, space: Any) -> np.ndarray:
    """gymnax spells "no bound" as the largest float32, where Gymnasium has infinity."""
    bound = np.broadcast_to(np.asarray(value), space.shape)
    if np.dtype(space.dtype).kind != "f":
        return bound
    return np.where(np.abs(bound) >= np.finfo(np.float32).max, np.copysign(np.inf, bound), bound)


def _space(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _space(part) for key, part in parts.items()})
    if parts is not None:
        return spaces.Tuple([_space(part) for part in parts])
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    dtype: Any = np.dtype(space.dtype)
    low, high = (_bound(each, space).astype(dtype) for each in (space.low, space.high))
    return spaces.Box(low, high, dtype=dtype)


def _check_unwrapped(env: Any) -> None:
    """A wrapper that changes `step` or `reset` alone would be silently passed over."""
    for name in ("step", "reset"):
        owner = next((kind for kind in type(env).__mro__ if {name, f"{name}_env"} & vars(kind).keys()), None)
        if owner and f"{name}_env" not in vars(owner):
            raise UsageError(
                f"{owner.__name__} changes gymnax's `{name}`, and Repertory calls `{name}_env`, to keep "
                f"each episode's last observation. Have it change `{name}_env`, or leave it out: Repertory "
                "logs episodes and flattens observations itself."
            )


def _with_params(made: Any) -> tuple[Any, Any]:
    """A factory may return the environment alone, or with its params as `gymnax.make` does."""
    return made if isinstance(made, tuple) and len(made) == 2 else (made, None)


def _adapt(made: Any) -> Any:
    import jax.numpy as jnp

    from repertory.envs.jax_env import JaxEnv, Outcome, numbers_in

    env, params = _with_params(made)
    _check_unwrapped(env)
    params = env.default_params if params is None else params
    limit = getattr(params, "max_steps_in_episode", None)
    # Version 1.0 brought `is_truncated`. Before it, the base class's default limit of 1 had no effect.
    if limit is not None and limit == 1 and not hasattr(env, "is_truncated"):
        limit = None

    def reset(key: Array, params: Any) -> Outcome:
        observation, state = env.reset_env(key, params)
        return Outcome(state, observation)

    def step(before: Tree, action: Tree, key: Array, params: Any) -> Outcome:
        observation, state, reward, done, info = env.step_env(key, before, action, params)
        terminated = done
        if limit is not None:
            # `done` includes the time limit. An episode that would have ended under a later limit too has
            # terminated. XLA computes what the two calls share only once.
            terminated = env.step_env(key, before, action, params.replace(max_steps_in_episode=limit + 1))[3]
        truncated = jnp.logical_and(done, jnp.logical_not(terminated))
        if hasattr(env, "is_truncated"):
            truncated |= env.is_truncated(state, params)
        numbers = numbers_in(info)
        numbers.pop("discount", None)  # Every gymnax environment has it, and it only repeats `done`.
        return Outcome(
            state,
            observation,
            reward,
            jnp.logical_and(done, terminated),
            truncated,
            masks.in_info(info),
            numbers,
        )

    observation_space, action_space = _space(env.observation_space(params)), _space(env.action_space(params))
    return JaxEnv(reset, step, observation_space, action_space, None if limit is None else int(limit), params)


ADAPTER = Adapter(
    recognises=lambda made: all(hasattr(_with_params(made)[0], name) for name in ("step_env", "reset_env")),
    adapt=_adapt,
    libraries={"gymnax": Library("gymnax", "jax-envs", lambda module: module.registered_envs, _make)},
)
