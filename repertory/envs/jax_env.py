"""One interface for every JAX environment, and N copies of one: as pure functions, and on the host.

Resets happen here and not in the library, so that an episode's last observation is kept, and every episode
starts from a new random state.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, one_line
from repertory.core.spaces import choice_sizes
from repertory.envs import episodes
from repertory.envs.actions import Actions
from repertory.envs.observations import BadObservation, Observations
from repertory.runtime import jaxprs
from repertory.runtime.trees import where_rows


class Outcome(NamedTuple):
    """What one copy gives for a reset or a step. `mask` is None unless it comes beside the observation.

    `info` has the step's numbers by name, which a JaxEnv gives as float32, and as zeros after a reset.
    """

    state: Tree
    observation: Tree
    reward: Array = 0.0
    terminated: Array = False
    truncated: Array = False
    mask: Array | None = None
    info: Mapping[str, Array] | None = None


def numbers_in(info: Any) -> dict[str, Array]:
    """The entries of an `info` dict that are single numbers."""
    return {str(key): value for key, value in (info or {}).items() if episodes.is_number(value)}


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _wide_enough(before: Any, after: Any) -> jax.ShapeDtypeStruct:
    """A reset often gives a plain 0 for what a step turns into a float, or into an array."""
    dtype = before.dtype if before.dtype == after.dtype else jnp.promote_types(before.dtype, after.dtype)
    return jax.ShapeDtypeStruct(np.broadcast_shapes(before.shape, after.shape), dtype)


def fields_of(params: Any) -> Mapping[str, Any]:
    """The fields of an environment's params, if those are a dataclass or a named tuple."""
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return params._asdict() if hasattr(params, "_asdict") else {}


def replaced(params: Any, changed: Mapping[str, Array]) -> Any:
    """The params with other values for some of those fields."""
    if not changed:
        return params
    return (
        params._replace(**changed) if hasattr(params, "_asdict") else dataclasses.replace(params, **changed)
    )


class JaxEnv:
    """An environment as two pure functions for one copy. It never resets by itself.

    The constructor traces both, and raises UsageError if their results do not fit the spaces. The methods
    `reset` and `step` give results of the same shapes and dtypes, as a loop needs them.

    Args:
        reset: `(key, params) -> Outcome`.
        step: `(state, action, key, params) -> Outcome`.
        params: the environment's params, if it has any. A curriculum can change their numeric fields.
        fixed: the params that it may not change, since they hold the time limit.
        check: raises UsageError for a fault that only stepping the environment shows. The trial calls it.

    Attributes:
        time_limit: the most steps that an episode can have, if the environment says.
        has_mask: whether it gives an action mask beside its observation.
    """

    def __init__(
        self,
        reset: Callable[[Array, Any], Outcome],
        step: Callable[[Tree, Tree, Array, Any], Outcome],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        time_limit: int | None,
        params: Any = None,
        fixed: Collection[str] = (),
        check: Callable[["JaxEnv"], None] = lambda env: None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.time_limit, self.check = time_limit, functools.partial(check, self)
        self._observations, self._options = Observations(observation_space), sum(choice_sizes(action_space))
        # A physics engine takes seconds to trace, and with jit that is done only once.
        self._reset = jax.jit(lambda key, changed: reset(key, replaced(params, changed)))
        self._step = jax.jit(
            lambda state, action, key, changed: step(state, action, key, replaced(params, changed))
        )
        self._params, self._fixed, self._changed = params, fixed, dict[str, Array]()
        key, actions = jax.ShapeDtypeStruct((2,), np.uint32), Actions(action_space)
        action = jax.eval_shape(
            lambda: jax.tree.map(
                lambda leaf: leaf[0], actions.decode(jnp.zeros((1, *actions.seen.shape), actions.seen.dtype))
            )
        )
        self._action, first = action, jax.eval_shape(self._reset, key, {})
        self._state = _shapes(first.state)
        while True:
            before, stepped = self._state, jax.eval_shape(self._step, self._state, action, key, {})
            fields: Any = jax.tree.structure(stepped.state), jax.tree.structure(before)
            if fields[0] != fields[1]:
                raise UsageError(
                    "The environment's state has other fields after a step than after a reset, so it "
                    f"cannot be compiled. They are {fields[0]} and {fields[1]}."
                )
            self._state = jax.tree.map(_wide_enough, before, stepped.state)
            if jax.tree.leaves(self._state) == jax.tree.leaves(before):  # Not by the state's own `__eq__`.
                break
        self.has_mask = bool(self._options) and any(each.mask is not None for each in (first, stepped))
        self._info_keys = list(stepped.info or ())
        for outcome in (first, stepped):
            self._check(outcome)
        # Fields are not narrowed to their space's dtype here, so that a value outside it can be noticed.
        self._dtypes = [
            jnp.result_type(seen.dtype, *(nested.pick(each.observation, path) for each in (first, stepped)))
            for path, seen in nested.leaves(self._observations.seen)
        ]

    def reset(self, key: Array) -> Outcome:
        return self._regular(self._reset(key, self._changed))

    def step(self, state: Tree, action: Tree, key: Array) -> Outcome:
        return self._regular(self._step(state, action, key, self._changed))

    @functools.cached_property
    def operations(self) -> tuple[int, int]:
        """How many operations a reset takes, and a step."""
        key = jax.ShapeDtypeStruct((2,), np.uint32)
        traced = self._reset.trace(key, {}), self._step.trace(self._state, self._action, key, {})
        return jaxprs.operations(traced[0].jaxpr), jaxprs.operations(traced[1].jaxpr)

    @property
    def params(self) -> dict[str, Array]:
        """The params that can change while the environment runs, with their present values."""
        numeric = {
            name: value
            for name, value in fields_of(self._params).items()
            if isinstance(value, int | float | np.ndarray | jax.Array) and name not in self._fixed
        }
        return {**numeric, **self._changed}

    def with_params(self, changed: Mapping[str, Array]) -> "JaxEnv":
        """The same environment with other values of these params, which may be traced."""
        other = copy.copy(self)
        other._changed = dict(changed)
        return other

    def as_param(self, name: str, value: Any) -> np.ndarray:
        """A new value for one of `params`, as an array. Raises UsageError if it cannot take that place."""
        old, new = np.asarray(self.params[name]), np.asarray(value)
        if new.dtype.kind not in "biuf" or new.shape != old.shape:
            raise UsageError(f"The param {name!r} needs numbers of shape {old.shape}, not {value!r}.")
        array = new.astype(jax.dtypes.canonicalize_dtype(np.result_type(old, new)))
        try:
            env, key = self.with_params({name: array}), jax.ShapeDtypeStruct((2,), np.uint32)
            jax.eval_shape(env.reset, key), jax.eval_shape(env.step, self._state, self._action, key)
        except Exception as error:
            raise UsageError(
                f"The param {name!r} cannot change during a run, since the environment needs its value in "
                f"order to compile. {one_line(error)}"
            ) from error
        return array

    def _check(self, outcome: Outcome) -> None:
        try:
            self._observations.check_shapes(outcome.observation)
        except BadObservation as error:
            raise UsageError(f"The environment's {error} Correct the observation or the space.") from error
        for name in ("reward", "terminated", "truncated"):
            if getattr(getattr(outcome, name), "size", None) != 1:
                raise UsageError(f"The environment's `{name}` is {getattr(outcome, name)}, not one number.")
        if self.has_mask and outcome.mask is not None and getattr(outcome.mask, "size", 0) != self._options:
            raise UsageError(
                f"The action mask is {outcome.mask}, and {nested.describe(self.action_space)} needs one "
                f"array of {self._options} flags, one for each option."
            )

    def _regular(self, outcome: Outcome) -> Outcome:
        def fitted(leaf: Array, like: Any) -> Array:
            is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
            return leaf if is_key else jnp.broadcast_to(leaf, like.shape).astype(like.dtype)

        leaves = zip(nested.leaves(self._observations.seen), self._dtypes, strict=True)
        fields = [
            nested.pick(outcome.observation, path).reshape(seen.shape).astype(dtype)
            for (path, seen), dtype in leaves
        ]
        mask = jnp.ones(self._options) if outcome.mask is None else outcome.mask
        return Outcome(
            jax.tree.map(fitted, outcome.state, self._state),
            self._observations.nest(fields),
            outcome.reward.reshape(()).astype(np.float32),
            outcome.terminated.reshape(()) != 0,
            outcome.truncated.reshape(()) != 0,
            mask.reshape(-1).astype(np.float32) if self.has_mask else None,
            {key: jnp.float32((outcome.info or {}).get(key, 0)).reshape(()) for key in self._info_keys},
        )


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


def reset_copies(env: JaxEnv, count: int, key: Array) -> Copies:
    """Starts an episode in each of `count` copies."""
    latest = jax.vmap(env.reset)(jax.random.split(key, count))
    return Copies(latest, jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.float32))


def step_copies(env: JaxEnv, copies: Copies, actions: Tree, key: Array, cap: int | None = None) -> Copies:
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
    fresh: Copies | None = None,
) -> Copies:
    """Resets the copies whose episodes have ended, and steps the others. It takes a pair of keys.

    A reset can cost as much as a step, so it is computed only if `anywhere(ended)` is true. With `fresh`
    episodes to start, none is computed and there is no branch.
    """

    def with_resets(stepped: Copies) -> Copies:
        return where_rows(copies.ended, reset_copies(env, len(copies.length), keys[1]), stepped)

    stepped = step_copies(env, copies, actions, keys[0], cap)
    if fresh is not None:
        return where_rows(copies.ended, fresh, stepped)
    return jax.lax.cond(anywhere(copies.ended), with_resets, lambda stepped: stepped, stepped)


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
        return *results, info if mask is None else {**info, nested.MASK_KEY: mask}
