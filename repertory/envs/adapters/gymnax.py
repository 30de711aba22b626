"""A gymnax environment as a JaxEnv. It calls `step_env`, because `step` loses the last observation."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.envs import masks
from repertory.envs.adapters import Adapter, Library
from repertory.envs.episodes import is_number

# What environments call their time limit.
_TIME_LIMIT_NAMES = (
    *("max_steps_in_episode", "max_timesteps", "max_time_steps", "max_episode_steps", "max_steps"),
    *("episode_length", "max_episode_length", "time_limit"),
)
_PROBED_COPIES = 16
_CRAFTAX_IDS = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]


def _make(env_id: str, /, **kwargs: Any) -> tuple[Any, Any]:
    """Arguments that name a field of the environment's params go there, and the others to its constructor."""
    import gymnax

    names = {field.name for field in dataclasses.fields(gymnax.make(env_id)[1])}
    env, params = gymnax.make(env_id, **{name: kwargs[name] for name in kwargs.keys() - names})
    return env, params.replace(**{name: kwargs[name] for name in kwargs.keys() & names})


def _make_craftax(env_id: str, /, **kwargs: Any) -> tuple[Any, Any]:
    """Craftax has gymnax's interface. The arguments are fields of its params."""
    from craftax.craftax_env import make_craftax_env_from_name

    with contextlib.redirect_stdout(sys.stderr):  # It reports on its textures.
        env = make_craftax_env_from_name(env_id, auto_reset=False)
    return env, env.default_params.replace(**kwargs)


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


def _wrapped_by(env: Any) -> dict[str, Any]:
    """The environment that a wrapper holds, by the name of its attribute. It is empty for a bare one."""
    held = {name: each for name, each in vars(env).items() if hasattr(each, "step_env")}
    return {name: held[name] for name in held.keys() & {"_env", "env"}}


def _check_wrappers(env: Any) -> None:
    """A wrapper that changes `step` or `reset` alone would be silently passed over, at any depth."""
    for name in ("step", "reset"):
        owner = next((kind for kind in type(env).__mro__ if {name, f"{name}_env"} & vars(kind).keys()), None)
        if owner and f"{name}_env" not in vars(owner):
            raise UsageError(
                f"{owner.__name__} changes gymnax's `{name}`, and Repertory calls `{name}_env`, to keep "
                f"each episode's last observation. Have it change `{name}_env`, or leave it out: Repertory "
                "logs episodes and flattens observations itself."
            )
    for inner in _wrapped_by(env).values():
        _check_wrappers(inner)


def _limits_among(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are named as time limits. A limit of 1 is the unused default of gymnax's base class."""
    named = {name: values[name] for name in _TIME_LIMIT_NAMES if is_number(values.get(name))}
    return {name: value for name, value in named.items() if value > 1}


def _attribute_limits(env: Any) -> dict[str, Any]:
    """The time limits that an environment, or one inside it, keeps as attributes and not in its params."""
    owners = *reversed(type(env).__mro__), env
    found = _limits_among({name: value for owner in owners for name, value in vars(owner).items()})
    for inner in _wrapped_by(env).values():
        found |= _attribute_limits(inner)
    return found


def _with_later_limits(env: Any) -> Any:
    """A copy of the environment and of its wrappers, in which those attributes are one higher."""
    later = object.__new__(type(env))  # `copy.copy` would recurse in a wrapper's `__getattr__`.
    vars(later).update(vars(env))
    vars(later).update({name: limit + 1 for name, limit in _attribute_limits(env).items()})
    vars(later).update({name: _with_later_limits(inner) for name, inner in _wrapped_by(env).items()})
    return later


def _refuse_an_unnamed_limit(env: Any) -> None:
    """Refuses a param that alone sets each episode's length. It may or may not be a time limit."""
    from repertory.envs.jax_batch import JaxBatch

    batch, counts = JaxBatch(env, _PROBED_COPIES, seed=0), {}
    batch.action_space.seed(0)
    for name, value in env.params.items():
        with contextlib.suppress(UsageError):  # A param that sets a shape cannot change.
            if isinstance(value, int) and value > 1:
                batch.set_param(name, value)
                counts[name] = value

    def length_with(name: str, value: int) -> int | None:
        """The length that every copy's first episode has, under random actions."""
        batch.set_param(name, value)
        batch.reset(seed=0)
        ends = [batch.step(batch.action_space.sample())[2] for _ in range(value + 1)]
        batch.set_param(name, counts[name])
        return next((step if each.all() else None for step, each in enumerate(ends, 1) if each.any()), None)

    for name, value in counts.items():
        if (length := length_with(name, 2)) and length_with(name, 5) == length + 3:
            raise UsageError(
                f"Every episode ends after params.{name} steps, and gymnax's `done` does not say whether "
                "that is a time limit, after which values bootstrap. If so, name it max_steps_in_episode. "
                f"If it is the task's own end, add a param max_steps_in_episode of {value + 1} or more."
            )


def _with_params(made: Any) -> tuple[Any, Any]:
    """A factory may return the environment alone, or with its params as `gymnax.make` does."""
    return made if isinstance(made, tuple) and len(made) == 2 else (made, None)


def _adapt(made: Any) -> Any:
    import jax.numpy as jnp

    from repertory.envs.jax_env import JaxEnv, Outcome, fields_of, numbers_in, replaced

    env, params = _with_params(made)
    _check_wrappers(env)
    params = env.default_params if params is None else params
    param_limits, attribute_limits = _limits_among(fields_of(params)), _attribute_limits(env)
    if hasattr(env, "is_truncated") and getattr(params, "max_steps_in_episode", None) == 1:
        param_limits["max_steps_in_episode"] = 1  # From version 1.0 on, the base class's limit has effect.
    limits = {**attribute_limits, **param_limits}
    later_env = _with_later_limits(env) if attribute_limits else env

    def reset(key: Array, params: Any) -> Outcome:
        observation, state = env.reset_env(key, params)
        return Outcome(state, observation)

    def step(before: Tree, action: Tree, key: Array, params: Any) -> Outcome:
        observation, state, reward, done, info = env.step_env(key, before, action, params)
        terminated = done
        if limits:
            # `done` includes the time limit. An episode that would have ended under a later limit too has
            # terminated. XLA computes what the two calls share only once.
            later = replaced(params, {name: limit + 1 for name, limit in param_limits.items()})
            terminated = later_env.step_env(key, before, action, later)[3]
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
    # A limit under another name may be in seconds. `done` still reports it.
    time_limit = min((int(limit) for name, limit in limits.items() if "steps" in name), default=None)
    check = (lambda env: None) if limits else _refuse_an_unnamed_limit
    return JaxEnv(reset, step, observation_space, action_space, time_limit, params, list(limits), check)


ADAPTER = Adapter(
    recognises=lambda made: all(hasattr(_with_params(made)[0], name) for name in ("step_env", "reset_env")),
    adapt=_adapt,
    libraries={
        "gymnax": Library("gymnax", "jax-envs", lambda module: module.registered_envs, _make),
        "craftax": Library(
            "craftax", "craftax", lambda module: _CRAFTAX_IDS, _make_craftax, "Python 3.11 or later"
        ),
    },
)
