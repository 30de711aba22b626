"""Gymnasium's `NormalizeReward` and `ClipReward`, which aid training and are no part of the task.

An agent learns from the rewards that they give. Every return that is reported is the one from before them.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from repertory.core.errors import UsageError
from repertory.envs import wrappers

NAMES = ("NormalizeReward", "ClipReward")


def name_of(layer: Any) -> str | None:
    """Which of the two a layer is, in its single or its vector form, or None."""
    own = (kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("gymnasium.wrappers"))
    return next((name for name in own if name in NAMES), None)


def among_layers(env: Any) -> list[Any]:
    """Those of an environment's wrappers that are of those two kinds, from the outside in."""
    return list(filter(name_of, wrappers.layers(env)))


def refuse_if_out_of_reach(env: Any) -> None:
    """The members of an AsyncVectorEnv are in other processes, where no meter can be put."""
    *_, innermost = wrappers.layers(env)
    if isinstance(innermost, AsyncVectorEnv):
        described = " ".join(innermost.call("__str__"))
        if name := next((name for name in NAMES if f"<{name}<" in described), None):
            raise UsageError(
                f"The members of the AsyncVectorEnv have {name}, which hides the task's own returns. "
                f"Wrap the whole batch in gymnasium.wrappers.vector.{name} instead."
            )


def _if_finite(reward: Any, has_ended: Any) -> np.ndarray:
    """The step in which a simulation diverges and ends is no part of the return."""
    return np.where(has_ended & ~np.isfinite(reward), 0, reward) if np.any(has_ended) else np.asarray(reward)


class _Meter(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, totals: np.ndarray) -> None:
        super().__init__(env)
        self._totals = totals

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._totals[0] += _if_finite(result[1], result[2] or result[3]).item()
        return result


class _BatchMeter(VectorWrapper):
    def __init__(self, env: VectorEnv, totals: np.ndarray) -> None:
        super().__init__(env)
        self._totals = totals

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self._totals += _if_finite(np.ravel(result[1]), np.ravel(np.logical_or(*result[2:4])))
        return result


def meter(env: Any, totals: np.ndarray) -> bool:
    """Has each copy add to its place in `totals` the rewards that enter its innermost such wrapper.

    Returns False, and changes nothing, if the environment or the batch has none.
    """
    batch = next((each for each in wrappers.layers(env) if isinstance(each, SyncVectorEnv)), None)
    if batch is not None and any(map(among_layers, batch.envs)):
        for i, member in enumerate(batch.envs):
            if not meter(member, totals[i : i + 1]):
                batch.envs[i] = _Meter(member, totals[i : i + 1])
        return True
    if aids := among_layers(env):
        inner = aids[-1].env
        aids[-1].env = _BatchMeter(inner, totals) if isinstance(inner, VectorEnv) else _Meter(inner, totals)
    return bool(aids)
