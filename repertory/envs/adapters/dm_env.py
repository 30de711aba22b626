"""A dm_env environment behind Gymnasium's interface."""

from collections.abc import Mapping
from typing import Any

import dm_env
import numpy as np
from dm_env import specs
from gymnasium import spaces

from repertory.core.errors import UsageError
from repertory.envs.adapters import AdaptedEnv, Adapter


def _space(spec: Any) -> spaces.Space:
    if isinstance(spec, Mapping):
        return spaces.Dict({key: _space(part) for key, part in spec.items()})
    if isinstance(spec, list | tuple):
        return spaces.Tuple([_space(part) for part in spec])
    dtype = np.dtype(spec.dtype)
    if dtype.kind not in "biuf":
        raise UsageError(f"A dm_env spec of dtype {dtype} is not supported: only numbers and booleans are.")
    low: Any
    high: Any
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values, dtype=dtype.type)
    if isinstance(spec, specs.BoundedArray):
        low, high = spec.minimum, spec.maximum
    elif dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(
        np.full(spec.shape, low, dtype), np.full(spec.shape, high, dtype), spec.shape, dtype.type
    )


class FromDmEnv(AdaptedEnv):
    """Wraps a dm_env. A last step with discount zero is a termination, and any other is a truncation."""

    def __init__(self, env: dm_env.Environment) -> None:
        self.adapted = env
        self.observation_space = _space(env.observation_spec())
        action: Any = _space(env.action_spec())
        if isinstance(action, spaces.Box) and action.shape == () and action.low.dtype.kind in "iu":
            choices = int(action.high) - int(action.low) + 1
            action = spaces.Discrete(choices, start=int(action.low), dtype=action.low.dtype.type)
        self.action_space = action

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.adapted.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.adapted.step(action)
        terminated = bool(step.last() and step.discount == 0)
        return step.observation, step.reward, terminated, step.last() and not terminated, {}

    def close(self) -> None:
        self.adapted.close()


ADAPTER = Adapter(
    recognises=lambda made: isinstance(made, dm_env.Environment) or hasattr(made, "observation_spec"),
    adapt=FromDmEnv,
    seeded_when_made=("dm_env environment", "the run may not be reproducible"),
)
