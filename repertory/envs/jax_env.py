"""One interface for every JAX environment."""

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.core import network_checks
from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, one_line
from repertory.core.spaces import choice_sizes
from repertory.envs.actions import Actions
from repertory.envs.observations import BadObservation, Observations
from repertory.runtime import jaxprs
from repertory.runtime.trees import where_rows

_FIRST = np.int32(0)


class Outcome(NamedTuple):
    """What one copy gives for a reset or a step. `mask` is None unless it comes beside the observation.

    An adapter puts all of the step's numbers and arrays in `info`. A JaxEnv leaves its single numbers there,
    and puts those that it has been asked to keep in `kept`. Both are float32, and zeros after a reset.
    """

    state: Tree
    observation: Tree
    reward: Array = 0.0
    terminated: Array = False
    truncated: Array = False
    mask: Array | None = None
    info: Mapping[str, Array] | None = None
    kept: Mapping[str, Array] | None = None


class Copies(NamedTuple):
    """The state of N copies of an environment. Every array has a leading dimension of N.

    Attributes:
        latest: the result of each copy's latest reset or step. In its `info`, the environment's `summed` keys
            are sums over the episode so far.
        length: the steps of its episode so far, and so zero at an episode's first observation.
        episode_return: the sum of those steps' rewards.
    """

    latest: Outcome
    length: Array
    episode_return: Array

    @property
    def ended(self) -> Array:
        return self.latest.terminated | self.latest.truncated

    def with_latest(self, **fields: Any) -> "Copies":
        return self._replace(latest=self.latest._replace(**fields))


def numbers_in(info: Any) -> dict[str, Array]:
    """The entries of an `info` dict that are numbers, or arrays of them."""

    def is_numeric(value: Any) -> bool:
        return (
            isinstance(value, numbers.Real) or getattr(getattr(value, "dtype", None), "kind", "?") in "biuf"
        )

    return {str(key): value for key, value in (info or {}).items() if is_numeric(value)}


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _wide_enough(before: Any, after: Any) -> jax.ShapeDtypeStruct:
    """A reset often gives a plain 0 for what a step turns into a float, or into an array."""
    dtype = before.dtype if before.dtype == after.dtype else jnp.promote_types(before.dtype, after.dtype)
    return jax.ShapeDtypeStruct(np.broadcast_shapes(before.shape, after.shape), dtype)


def fields_of(params: Any) -> Mapping[str, Any]:
    """The fields of an environment's params, if those are a dataclass, a named tuple or a dict."""
    if isinstance(params, dict):
        return params
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return params._asdict() if hasattr(params, "_asdict") else {}


def replaced(params: Any, changed: Mapping[str, Array]) -> Any:
    """The params with other values for some of those fields."""
    if not changed:
        return params
    if isinstance(params, dict):
        return {**params, **changed}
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
        summed: the keys of `info` that are summed over the episode. A success flag counts on any step.
        variants: under domain randomisation, how many there are. `reset` then takes one's index as well.
        choose: for copies that share arrays, `(flag, if true, if false) -> state`, which leaves those alone.
        render: draws the first copy, from the state of all of them.
        steps_per_second: in the simulation's own time, for a video.

    Attributes:
        info_shapes: the shape of each number or array in a step's `info`, by its key.
        shares_state: whether it has a `choose`.
        time_limit: the most steps that an episode can have, if the environment says.
        has_mask: whether it gives an action mask beside its observation.
    """

    def __init__(
        self,
        reset: Callable[..., Outcome],
        step: Callable[[Tree, Tree, Array, Any], Outcome],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        time_limit: int | None,
        params: Any = None,
        fixed: Collection[str] = (),
        check: Callable[["JaxEnv"], None] = lambda env: None,
        *,
        summed: Collection[str] = (),
        variants: int = 0,
        choose: Callable[[Array, Tree, Tree], Tree] | None = None,
        render: Callable[[Tree], np.ndarray] | None = None,
        steps_per_second: float | None = None,
    ) -> None:
        self.steps_per_second = steps_per_second
        self.variants, self.render, self._choose, self.shares_state = variants, render, choose, bool(choose)
        self.observation_space, self.action_space = observation_space, action_space
        self.time_limit, self.check = time_limit, functools.partial(check, self)
        self._observations, self._options = Observations(observation_space), sum(choice_sizes(action_space))
        # A physics engine takes seconds to trace, and with jit that is done only once.
        self._reset = jax.jit(
            lambda key, changed, variant: reset(key, replaced(params, changed), *[variant] * bool(variants))
        )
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
        self._action, first = action, jax.eval_shape(self._reset, key, {}, _FIRST)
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
        self.info_shapes = {name: each.shape for name, each in (stepped.info or {}).items()}
        self._info_keys = [name for name, shape in self.info_shapes.items() if math.prod(shape) == 1]
        self.summed = tuple(name for name in self._info_keys if name in summed)
        self._kept: tuple[str, ...] = ()
        self._by_kept_keys: dict[tuple[str, ...], JaxEnv] = {}
        self._has_effect = functools.cache(self._reaches_results)
        for outcome in (first, stepped):
            self._check(outcome)
        # Fields are not narrowed to their space's dtype here, so that a value outside it can be noticed.
        self._dtypes = [
            jnp.result_type(seen.dtype, *(nested.pick(each.observation, path) for each in (first, stepped)))
            for path, seen in nested.leaves(self._observations.seen)
        ]

    def reset(self, key: Array, variant: Array = _FIRST) -> Outcome:
        return self._regular(self._reset(key, self._changed, variant))

    def step(self, state: Tree, action: Tree, key: Array) -> Outcome:
        return self._regular(self._step(state, action, key, self._changed))

    def keeping(self, keys: Iterable[str]) -> "JaxEnv":
        """The same environment, with those of these keys that its `info` has in each Outcome's `kept`."""
        if (kept := tuple(sorted(self.info_shapes.keys() & {*keys, *self._kept}))) == self._kept:
            return self
        if kept not in self._by_kept_keys:  # Batches share a compilation only if they share the object.
            other = self._by_kept_keys[kept] = copy.copy(self)
            other._kept = kept
        return self._by_kept_keys[kept]

    def where(self, flags: Array, chosen: Copies, other: Copies) -> Copies:
        """Takes the copies of `chosen` whose flag is set, and the rest from `other`."""
        if self._choose is None:
            return where_rows(flags, chosen, other)
        state = jax.vmap(self._choose)(flags, chosen.latest.state, other.latest.state)
        rest = where_rows(flags, *(each.with_latest(state=None) for each in (chosen, other)))
        return rest.with_latest(state=state)

    @functools.cached_property
    def operations(self) -> tuple[int, int]:
        """How many operations a reset takes, and a step."""
        key = jax.ShapeDtypeStruct((2,), np.uint32)
        traced = self._reset.trace(key, {}, _FIRST), self._step.trace(self._state, self._action, key, {})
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
        if not self._has_effect(name):
            raise UsageError(
                f"A change to the param {name!r} would have no effect: no reset or step reads it."
            )
        return array

    def _reaches_results(self, name: str) -> bool:
        def results(value: Array, key: Array, state: Tree, action: Tree) -> Any:
            return self._reset(key, {name: value}, _FIRST), self._step(state, action, key, {name: value})

        key, value = jax.ShapeDtypeStruct((2,), np.uint32), np.asarray(fields_of(self._params)[name])
        return network_checks.needed_inputs(results, value, key, self._state, self._action)[0]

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

        def from_info(key: str, shape: tuple[int, ...]) -> Array:
            return jnp.float32((outcome.info or {}).get(key, np.zeros(shape))).reshape(shape)

        outcome = jax.tree.map(jnp.asarray, outcome)  # With no jit, as under --debug, some are plain numbers.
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
            {key: from_info(key, ()) for key in self._info_keys},
            {key: from_info(key, self.info_shapes[key]) for key in self._kept},
        )
