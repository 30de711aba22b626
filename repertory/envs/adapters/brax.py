"""A Brax or MuJoCo Playground environment as a JaxEnv. The two libraries have the same interface."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.envs.adapters import Adapter, Library

_BRAX_EPISODE_LENGTH = 1000
# The wrappers that Brax's own training loops need. Their auto-reset loses an episode's last observation, and
# starts every episode from the same state.
_FOR_TRAINING = ("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "EvalWrapper", "VmapWrapper")
# Playground's robots have this key for their critics. A policy that read it could not run on the robot.
_PRIVILEGED = "privileged_state"
# The keys of `info` by which an environment says that its `done` is a time limit.
_TIME_OUT_KEYS = ("time_out", "truncation")


def _make_brax(env_id: str, /, **kwargs: Any) -> Any:
    from brax import envs

    # The wrapper is taken off again. It shows that an `episode_length` of None was meant.
    return envs.create(env_id, **{**kwargs, "auto_reset": True})


def _make_playground(env_id: str, /, **kwargs: Any) -> Any:
    from mujoco_playground import registry

    has_impl = "impl" in registry.get_default_config(env_id)
    return registry.load(env_id, config_overrides={**({"impl": "jax"} if has_impl else {}), **kwargs})


def _without_training_wrappers(env: Any) -> tuple[Any, int | None, int]:
    """The environment inside them, its episode length in its own steps, and how often an action repeats.

    A bare environment gets Brax's default length. Training wrappers with no EpisodeWrapper set no limit.
    """
    config, is_bare = getattr(env, "_config", {}), type(env).__name__ not in _FOR_TRAINING
    length = config.get("episode_length", _BRAX_EPISODE_LENGTH if is_bare else None)
    repeat = config.get("action_repeat", 1)
    while type(env).__name__ in _FOR_TRAINING:
        if type(env).__name__ == "EpisodeWrapper":
            length, repeat = env.episode_length, env.action_repeat
        env = env.env
    inner = env
    while inner := vars(inner).get("env"):
        if type(inner).__name__ in _FOR_TRAINING:
            raise UsageError(
                f"{type(env).__name__} has Brax's {type(inner).__name__} inside it. Wrap the bare "
                "environment: Repertory batches it, limits its episodes and resets it."
            )
    if config.get("impl", "jax") != "jax":
        raise UsageError(
            f"The environment uses MJX's {config['impl']} implementation, whose copies cannot be reset one "
            'by one. Load it with config_overrides={"impl": "jax"}.'
        )
    return env, length, repeat


def _observation(state: Any) -> Tree:
    if isinstance(state.obs, Mapping):
        return {key: value for key, value in state.obs.items() if key != _PRIVILEGED}
    return state.obs


def _adapt(wrapped: Any) -> Any:
    import jax
    import jax.numpy as jnp

    from repertory.envs.jax_env import JaxEnv, Outcome, numbers_in

    env, length, repeat = _without_training_wrappers(wrapped)

    @jax.jit
    def reset(key: Array, params: None = None) -> Outcome:
        state = env.reset(key)
        return Outcome(state, _observation(state))

    def step_once(state: Any, action: Array) -> Any:
        return env.step(jax.tree.map(jnp.asarray, state), action)  # A step may write to the state's dicts.

    step_again, any_key = jax.jit(step_once), jax.ShapeDtypeStruct((2,), np.uint32)

    @functools.cache
    def actions_decide_done() -> bool:
        def done(action: Array, key: Array) -> Array:
            return step_again(step_again(reset(key).state, action), action).done

        actions = jax.ShapeDtypeStruct((2, env.action_size), np.float32)
        try:  # `vmap` refuses to leave out the axis of an output that depends on the mapped input.
            jax.eval_shape(jax.vmap(done, (0, None), out_axes=None), actions, any_key)
        except ValueError:
            return True
        return False

    def time_out_keys(state: Any) -> list[str]:
        """Brax's own inverted_pendulum copies `done` to `time_out`, though it ends only by falling."""
        given = (name for name in _TIME_OUT_KEYS if name in state.info)
        return [name for name in given if not (state.info[name] is state.done and actions_decide_done())]

    def step(state: Any, action: Array, key: Array, params: None) -> Outcome:
        state = step_once(state, action)
        reward, time_outs = state.reward, time_out_keys(state)
        for _ in range(repeat - 1):
            ended, following = state.done != 0, step_again(state, action)
            reward += jnp.where(ended, 0, following.reward)
            state = jax.tree.map(lambda old, new, ended=ended: jnp.where(ended, old, new), state, following)
        terminated, truncated = state.done, jnp.bool_(False)
        if time_outs:
            truncated = jnp.logical_and(state.done, sum(state.info[name] for name in time_outs))
            terminated = jnp.logical_and(state.done, ~truncated)
        numbers = numbers_in({**state.info, **state.metrics})
        return Outcome(state, _observation(state), reward, terminated, truncated, info=numbers)

    shapes = jax.eval_shape(reset, any_key).observation
    observation_space = nested.as_space(
        jax.tree.map(lambda leaf: spaces.Box(-np.inf, np.inf, leaf.shape), shapes)
    )
    action_space = spaces.Box(-1, 1, (env.action_size,))
    return JaxEnv(reset, step, observation_space, action_space, length and math.ceil(length / repeat))


_PYTHON = "Python 3.11 or later"
ADAPTER = Adapter(
    # Brax computes `observation_size` by running a reset, so attributes are only looked up.
    recognises=lambda made: {"action_size", "reset", "step"} <= set(dir(made)),
    adapt=_adapt,
    libraries={
        "brax": Library("brax.envs", "jax-envs", lambda module: module._envs, _make_brax, _PYTHON),
        "playground": Library(
            "mujoco_playground",
            "jax-envs",
            lambda module: module.registry.ALL_ENVS,
            _make_playground,
            _PYTHON,
        ),
    },
)
