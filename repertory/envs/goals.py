"""Gymnasium-Robotics' contract for goals: three keys in the observation, and functions of two of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv

from repertory.core.errors import one_line
from repertory.envs import raw_rewards, wrappers
from repertory.envs.episodes import numbers_in, success_flag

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


def _around_compute_reward(env: Any) -> list[Any]:
    """The layers outside the one that has `compute_reward`, from the inside out."""
    return list(itertools.takewhile(lambda each: not hasattr(each, FUNCTIONS[0]), wrappers.layers(env)))[::-1]


def _reward_functions(env: Any) -> Iterator[Callable[[float], Any]]:
    """What Gymnasium's own reward wrappers do to each of `compute_reward`'s results, from the inside out."""
    from gymnasium.wrappers import vector

    for layer in _around_compute_reward(env):
        if raw_rewards.name_of(layer) == "NormalizeReward":
            raise ValueError(
                "NormalizeReward's scale changes with every step, so it cannot be applied to relabelled "
                "rewards. Leave that wrapper out."
            )
        if isinstance(layer, gymnasium.wrappers.TransformReward):
            yield layer.func
        elif isinstance(layer, vector.TransformReward | vector.VectorizeTransformReward):
            yield lambda reward, layer=layer: layer.rewards(np.full(layer.num_envs, reward))[0]  # type: ignore[misc]


@dataclasses.dataclass
class GoalEnds:
    """What real steps have shown of whether success ends an episode, where no `compute_terminated` says.

    A step's shortfall is how much more it would have been paid had its goal been what it achieved.

    Attributes:
        succeeded: the greatest shortfall of a step that terminated with success.
        went_on: the least shortfall of a step that did not terminate.
    """

    succeeded: float = -math.inf
    went_on: float = math.inf


def copy_of_info(info: Any) -> dict[str, Any]:
    """A step's `info` as it is now, since the environment may reuse the dict and its arrays."""
    return {key: each.copy() if isinstance(each, np.ndarray) else each for key, each in (info or {}).items()}


class GoalFunctions:
    """An environment's `compute_reward` and `compute_terminated`, for n steps at a time.

    Goals have the environment's own values and dtypes. The contract promises no batching, so each step is a
    call of its own. A function that takes only batches, as Stable-Baselines3 allows, gets batches of one.
    Copies of one environment can share their `ends`.
    """

    def __init__(self, env: Any, ends: GoalEnds | None = None) -> None:
        self._functions, self._takes_only_batches = find_functions(env), set[str]()
        self._then = list(_reward_functions(env)) if FUNCTIONS[0] in self._functions else []
        self._ends = ends or GoalEnds()

    def reward(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
        """The [n] rewards of steps that ended at `achieved`, had the goals been `desired`."""
        call = functools.partial(self._call, "compute_reward")
        computed: Any = map(call, achieved, desired, infos)
        for function in self._then:
            computed = map(function, computed)
        rewards = np.array(list(computed), float)
        if not np.isfinite(rewards).all():
            raise FloatingPointError("NaN or infinity from the environment's compute_reward.")
        return rewards

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
        """Whether each such step terminates.

        With no `compute_terminated`, a step does if it comes as near its goal as real steps that terminated
        with success, and nearer than any that went on.
        """
        if "compute_terminated" in self._functions:
            call = functools.partial(self._call, "compute_terminated")
            try:
                return np.array(list(map(call, achieved, desired, infos)), bool)
            except NotImplementedError:  # Gymnasium-Robotics' base class has such a placeholder.
                del self._functions["compute_terminated"]
        if self._ends.succeeded < 0 or self._ends.went_on == 0:
            return np.zeros(len(achieved), bool)
        shortfalls = self._shortfalls(achieved, desired, infos)
        return (shortfalls <= self._ends.succeeded) & (shortfalls < self._ends.went_on)

    def learn_from(self, achieved: np.ndarray, desired: np.ndarray, terminal: np.ndarray, infos: Any) -> None:
        """Takes a real episode, to learn whether success terminates."""
        ends = self._ends
        if "compute_terminated" in self._functions or ends.went_on == 0:
            return
        shortfalls = self._shortfalls(achieved, desired, infos)
        ends.went_on = shortfalls[~terminal].min(initial=ends.went_on)
        if terminal[-1]:
            flag = success_flag(numbers_in(infos[-1]))
            if shortfalls[-1] == 0 if flag is None else flag:
                ends.succeeded = max(ends.succeeded, shortfalls[-1])

    def _shortfalls(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
        """They are rounded, since an action's cost in both rewards does not cancel exactly."""
        at_goal = self.reward(achieved, achieved.astype(desired.dtype), infos)
        return np.abs(at_goal - self.reward(achieved, desired, infos)).round(5)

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
