"""A Jumanji environment as a JaxEnv. Several agents count as one, which is paid the sum of their rewards."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.core.spaces import MASK_KEY, choice_sizes
from repertory.envs.adapters import Adapter, Library, is_a


def _make(env_id: str, /, **kwargs: Any) -> Any:
    import jumanji

    return jumanji.make(env_id, **kwargs)


def _observation_space(spec: Any) -> spaces.Space:
    """Every part is taken as floats. Jumanji's discrete specs include counts of steps, which overrun them."""
    if is_a(spec, "Array"):
        return spaces.Box(-np.inf, np.inf, spec.shape)
    return spaces.Dict({name: _observation_space(part) for name, part in spec._specs.items()})


def _action_space(spec: Any) -> Any:
    if is_a(spec, "DiscreteArray"):
        return spaces.Discrete(int(spec.num_values))
    if is_a(spec, "MultiDiscreteArray"):
        return spaces.MultiDiscrete(np.asarray(spec.num_values))
    low, high = (
        np.broadcast_to(bound, spec.shape).astype(spec.dtype) for bound in (spec.minimum, spec.maximum)
    )
    return spaces.Box(low, high, dtype=spec.dtype)


def _with_later_limit(env: Any) -> Any:
    later = object.__new__(type(env))
    vars(later).update(vars(env))
    if "_env" in vars(env):
        later._env = _with_later_limit(env._env)
    else:
        later.time_limit = env.time_limit + 1
    return later


def _adapt(env: Any) -> Any:
    import jax.numpy as jnp

    from repertory.envs.jax_env import JaxEnv, Outcome, numbers_in

    layer = env
    while layer is not None:
        if "AutoReset" in type(layer).__name__ or "Vmap" in type(layer).__name__:
            raise UsageError(f"Leave out Jumanji's {type(layer).__name__}: Repertory batches and resets.")
        layer = vars(layer).get("_env")
    space: Any = _observation_space(env.observation_spec)
    own = actions = _action_space(env.action_spec)
    mask_shape = space[MASK_KEY].shape if MASK_KEY in getattr(space, "spaces", ()) else None
    # A mask over combinations of choices, as in Sudoku, is exact only for one choice among them all.
    is_joint = (
        isinstance(own, spaces.MultiDiscrete) and mask_shape == choice_sizes(own) and len(mask_shape) > 1
    )
    if is_joint:
        actions = spaces.Discrete(math.prod(choice_sizes(own)))
    if mask_shape and math.prod(mask_shape) == sum(choice_sizes(actions)):
        space[MASK_KEY] = spaces.MultiBinary(math.prod(mask_shape))
    limit = getattr(env, "time_limit", None)
    later = _with_later_limit(env) if limit else env

    def observed(timestep: Any) -> Tree:
        parts = (
            jnp.reshape(nested.pick(timestep.observation, path), leaf.shape).astype(leaf.dtype)
            for path, leaf in nested.leaves(space)
        )
        return nested.nest(space, parts)

    def reset(key: Array, params: None) -> Outcome:
        state, timestep = env.reset(key)
        return Outcome(state, observed(timestep))

    def step(before: Tree, action: Array, key: Array, params: None) -> Outcome:
        action = jnp.stack(jnp.unravel_index(action, choice_sizes(own))) if is_joint else action
        action = action.astype(env.action_spec.dtype)
        state, timestep = env.step(before, action)
        # Most tasks report their time limit as a termination. A real one would come under a later limit too.
        beyond = later.step(before, action)[1] if limit else timestep
        terminated = timestep.last() & beyond.last() & jnp.all(beyond.discount == 0)
        flags = terminated, timestep.last() & ~terminated
        return Outcome(
            state, observed(timestep), jnp.sum(timestep.reward), *flags, info=numbers_in(timestep.extras)
        )

    return JaxEnv(reset, step, space, actions, limit and int(limit))


ADAPTER = Adapter(
    recognises=lambda made: any(kind.__module__ == "jumanji.env" for kind in type(made).__mro__),
    adapt=_adapt,
    libraries={
        "jumanji": Library(
            "jumanji",
            "jumanji",
            lambda module: module.registered_environments(),
            _make,
            "Python 3.11 or later",
        )
    },
)
