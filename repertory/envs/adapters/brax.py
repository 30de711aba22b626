"""A Brax or MuJoCo Playground environment as a JaxEnv. The two libraries have the same interface."""

import contextlib
import functools
import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.envs.adapters import Adapter, Library
from repertory.envs.episodes import SUCCESS_KEYS

_BRAX_EPISODE_LENGTH = 1000
# The wrappers that Brax's own training loops need. Their auto-reset loses an episode's last observation, and
# starts every episode from the same state.
_FOR_TRAINING: tuple[str, ...] = (
    "AutoResetWrapper",
    "BraxAutoResetWrapper",
    "EpisodeWrapper",
    "EvalWrapper",
    "VmapWrapper",
)
# Those that randomise, each with the attribute that holds its models.
_RANDOMISING = {
    "DomainRandomizationVmapWrapper": "_sys_v",
    "BraxDomainRandomizationVmapWrapper": "_mjx_model_v",
}
_FOR_TRAINING += tuple(_RANDOMISING)
ONLY_THESE_RANDOMISE = "--randomise is for Brax's and Playground's environments, and this one is neither."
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


def _playgrounds_randomiser(env_id: str) -> Any:
    from mujoco_playground import registry

    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line if there is none.
        return registry.get_domain_randomizer(env_id)


def _without_training_wrappers(env: Any) -> tuple[Any, int | None, int, Any]:
    """The environment inside them, its episode length in its own steps, its action repeat and any models.

    A bare environment gets Brax's default length. Training wrappers with no EpisodeWrapper set no limit.
    """
    config, is_bare = getattr(env, "_config", {}), type(env).__name__ not in _FOR_TRAINING
    length = config.get("episode_length", _BRAX_EPISODE_LENGTH if is_bare else None)
    repeat, randomised = config.get("action_repeat", 1), None
    while type(env).__name__ in _FOR_TRAINING:
        if type(env).__name__ == "EpisodeWrapper":
            length, repeat = env.episode_length, env.action_repeat
        elif type(env).__name__ in _RANDOMISING:
            randomised = getattr(env, _RANDOMISING[type(env).__name__]), env._in_axes
        env = env.env
    inner = env
    while inner := vars(inner).get("env"):
        if type(inner).__name__ in _FOR_TRAINING:
            raise UsageError(
                f"{type(env).__name__} has Brax's {type(inner).__name__} inside it. Wrap the bare "
                "environment: Repertory batches it, limits its episodes and resets it."
            )
    return env, length, repeat, randomised


def _is_warps(part: Any) -> bool:
    return getattr(getattr(part, "impl", None), "name", None) == "WARP"


def _choose(flag: Array, if_true: Any, if_false: Any) -> Any:
    """One copy's state. MuJoCo Warp keeps all copies' contacts in one list, which each step refills."""
    import jax

    def one(yes: Any, no: Any) -> Any:
        return no.where(flag, yes) if _is_warps(no) else jax.numpy.where(flag, yes, no)

    return jax.tree.map(one, if_true, if_false, is_leaf=_is_warps)


def _observation(state: Any) -> Tree:
    return dict(state.obs) if isinstance(state.obs, Mapping) else state.obs


def _render(env: Any, states: Any) -> np.ndarray:
    """The first copy, from the model's first camera. That usually follows the robot."""
    import jax

    state = jax.tree.map(lambda leaf: np.asarray(leaf[0] if leaf.ndim and len(leaf) else leaf), states)
    is_brax = hasattr(state, "pipeline_state")
    model = env.sys.mj_model if is_brax else env.mj_model
    camera = model.camera(0).name if model.ncam else None
    return env.render([state.pipeline_state if is_brax else state], camera=camera or None)[0]


class _Physics:
    """One copy's functions. Under domain randomisation, its state is the library's and a model's index."""

    def __init__(self, env: Any, repeat: int, models: Any) -> None:
        import jax

        from repertory.envs.adapters import brax_physics

        self._env, self._repeat, self._models = env, repeat, models
        self.params = brax_physics.params_of(env)
        model = models.model if models else brax_physics.model_of(env)

        def changed_env(changed: Mapping[str, Array]) -> Any:
            return brax_physics.with_params(env, changed, model) if changed else env

        self._reset = jax.jit(lambda key, changed: changed_env(changed).reset(key))
        # A step may write to the state's dicts.
        self._step = lambda state, action, changed: changed_env(changed).step(
            jax.tree.map(jax.numpy.asarray, state), action
        )
        self._step_again = jax.jit(self._step)

    def reset(self, key: Array, params: Mapping[str, Any], variant: Array = 0) -> Any:
        from repertory.envs.jax_env import Outcome

        state = self._reset(key, self._changes(params, variant))
        return Outcome((state, variant) if self._models else state, _observation(state))

    def step(self, state: Any, action: Array, key: Array, params: Mapping[str, Any]) -> Any:
        import jax.numpy as jnp

        from repertory.envs.jax_env import Outcome, numbers_in

        state, variant = state if self._models else (state, 0)
        state = self._step(state, action, changed := self._changes(params, variant))
        time_outs = self._time_out_keys(state)
        terms, reward = numbers_in(state.metrics), state.reward
        for _ in range(self._repeat - 1):
            ended, following = state.done != 0, self._step_again(state, action, changed)
            reward += jnp.where(ended, 0, following.reward)
            terms = {name: terms[name] + jnp.where(ended, 0, 1.0 * following.metrics[name]) for name in terms}
            state = _choose(ended, state, following)
        terminated, truncated = state.done, jnp.bool_(False)
        if time_outs:
            truncated = jnp.logical_and(state.done, sum(state.info[name] for name in time_outs))
            terminated = jnp.logical_and(state.done, ~truncated)
        whole, info = (state, variant) if self._models else state, {**numbers_in(state.info), **terms}
        return Outcome(whole, _observation(state), reward, terminated, truncated, info=info)

    def render(self, states: Any) -> np.ndarray:
        return _render(self._env, states[0] if self._models else states)

    def _changes(self, params: Mapping[str, Any], variant: Array) -> dict[str, Array]:
        changed = {name: value for name, value in params.items() if value is not self.params[name]}
        return changed | (self._models.fields(variant) if self._models else {})

    def _time_out_keys(self, state: Any) -> list[str]:
        """Brax's own inverted_pendulum copies `done` to `time_out`, though it ends only by falling."""
        given = (name for name in _TIME_OUT_KEYS if name in state.info)
        return [name for name in given if not (state.info[name] is state.done and self._actions_decide_done)]

    @functools.cached_property
    def _actions_decide_done(self) -> bool:
        import jax

        def done(action: Array, key: Array) -> Array:
            return self._step_again(self._step_again(self._reset(key, {}), action, {}), action, {}).done

        actions = jax.ShapeDtypeStruct((2, self._env.action_size), np.float32)
        try:  # `vmap` refuses to leave out the axis of an output that depends on the mapped input.
            jax.eval_shape(jax.vmap(done, (0, None), out_axes=None), actions, np.zeros(2, np.uint32))
        except ValueError:
            return True
        return False


def adapt(wrapped: Any, randomiser: Callable[..., Any] | None = None) -> Any:
    """`randomiser` has Brax's contract: `(model, a key for each copy) -> (batched model, in_axes)`."""
    import jax

    from repertory.envs.adapters.brax_physics import Models, model_of
    from repertory.envs.jax_env import JaxEnv

    if not ADAPTER.recognises(wrapped):
        raise UsageError(ONLY_THESE_RANDOMISE)
    env, length, repeat, randomised = _without_training_wrappers(wrapped)
    if randomiser and randomised:
        raise UsageError("The environment has a wrapper that randomises it already. Leave out --randomise.")
    models = Models.drawn(randomiser, model_of(env)) if randomiser else randomised and Models.of(*randomised)
    physics = _Physics(env, repeat, models)
    first = jax.eval_shape(lambda key: physics.reset(key, {}, np.int32(0)), np.zeros(2, np.uint32))
    observation_space = nested.as_space(
        jax.tree.map(lambda leaf: spaces.Box(-np.inf, np.inf, leaf.shape), first.observation)
    )
    state = first.state[0] if models else first.state
    return JaxEnv(
        physics.reset,
        physics.step,
        observation_space,
        spaces.Box(-1, 1, (env.action_size,)),
        length and math.ceil(length / repeat),
        physics.params,
        fixed=("episode_length", "action_repeat"),
        summed=(*state.metrics, *SUCCESS_KEYS),
        variants=models.size if models else 0,
        choose=_choose if _is_warps(model_of(env)) else None,
        render=physics.render,
        steps_per_second=1 / (repeat * float(env.dt)) if "dt" in dir(env) else None,
    )


_PYTHON = "Python 3.11 or later"
ADAPTER = Adapter(
    # Brax computes `observation_size` by running a reset, so attributes are only looked up.
    recognises=lambda made: {"action_size", "reset", "step"} <= set(dir(made)),
    adapt=adapt,
    libraries={
        "brax": Library("brax.envs", "jax-envs", lambda module: module._envs, _make_brax, _PYTHON),
        "playground": Library(
            "mujoco_playground",
            "jax-envs",
            lambda module: module.registry.ALL_ENVS,
            _make_playground,
            _PYTHON,
            _playgrounds_randomiser,
        ),
    },
)
