"""Gymnasium-Robotics' contract for goals: three keys in the observation, and functions of two of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from repertory.core.errors import one_line
from repertory.envs import wrappers

FUNCTIONS = ("compute_reward", "compute_terminated")


class Goals(NamedTuple):
    """What the trial has found of an environment's goal functions. Only hindsight needs them to work.

    Attributes:
        functions: which of `FUNCTIONS` it has.
        fault: how they failed on one step, if they did.
        warning: how `compute_reward` disagreed with that step's reward, if it did.
    """

    functions: tuple[str, ...] = ()
    fault: str | None = None
    warning: str | None = None


def find_functions(env: Any) -> dict[str, Callable[..., Any]]:
    """Those of `FUNCTIONS` that an environment or a batch has, each from its outermost wrapper that does."""
    found = {name: _find(env, name) for name in FUNCTIONS}
    return {name: function for name, function in found.items() if callable(function)}


def _find(env: Any, name: str) -> Any:
    for layer in wrappers.layers(env):
        if hasattr(layer, name):
            return getattr(layer, name)
    if isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
        return lambda *arguments: layer.call(name, *arguments)[0]
    return None


def copy_of_info(info: Any) -> dict[str, Any]:
    """A step's `info` as it is now, since the environment may reuse the dict and its arrays."""
    return {key: each.copy() if isinstance(each, np.ndarray) else each for key, each in (info or {}).items()}


class GoalFunctions:
    """An environment's `compute_reward` and `compute_terminated`, for n steps at a time.

    Goals have the environment's own values and dtypes. The contract promises no batching, so each step is a
    call of its own. A function that takes only batches, as Stable-Baselines3 allows, gets batches of one.
    """

    def __init__(self, env: Any) -> None:
        self._functions, self._takes_only_batches = find_functions(env), set[str]()

    def reward(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
        """The [n] rewards of steps that ended at `achieved`, had the goals been `desired`."""
        call = functools.partial(self._call, "compute_reward")
        rewards = np.array(list(map(call, achieved, desired, infos)), float)
        if not np.isfinite(rewards).all():
            raise FloatingPointError("NaN or infinity from the environment's compute_reward.")
        return rewards

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
        """Whether each such step terminates. None does, if the environment has no `compute_terminated`."""
        if "compute_terminated" in self._functions:
            call = functools.partial(self._call, "compute_terminated")
            try:
                return np.array(list(map(call, achieved, desired, infos)), bool)
            except NotImplementedError:  # Gymnasium-Robotics' base class has such a placeholder.
                del self._functions["compute_terminated"]
        return np.zeros(len(achieved), bool)

    def _call(self, name: str, achieved: Any, desired: Any, info: Any) -> Any:
        function, first_error = self._functions[name], None
        # The function gets copies, in case it changes its arguments.
        if name not in self._takes_only_batches:
            try:
                return np.asarray(function(achieved.copy(), desired.copy(), info)).item()
            except NotImplementedError:
                raise
            except Exception as error:
                first_error = error
        try:
            result = np.asarray(function(np.array([achieved]), np.array([desired]), np.array([info]))).item()
        except Exception as error:
            raise ValueError(
                f"{name}(achieved_goal, desired_goal, info) must give one number for one step. "
                f"{one_line(first_error or error)}"
            ) from (first_error or error)
        self._takes_only_batches.add(name)
        return result
