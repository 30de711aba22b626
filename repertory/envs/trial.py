"""Resets and steps one copy of an environment before a run starts, and checks what comes back."""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.errors import UsageError, one_line
from repertory.core.spaces import MASK_KEY, is_masked
from repertory.envs import masks
from repertory.envs.actions import Actions
from repertory.envs.batch import as_reward
from repertory.envs.maker import OLD_GYM_CURE
from repertory.envs.observations import BadObservation, Observations

# What a call raises, in Gymnasium's wrappers too, when the environment inside has Gym's old signatures.
_OLD_SIGNATURE = re.compile(
    r"reset\(\) got an unexpected keyword argument '(seed|options)'|expected 5, got 4"
)


def _has_old_api(what: str) -> UsageError:
    return UsageError(f"The environment seems to have Gym's old API: {what}. {OLD_GYM_CURE}")


def _count(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple | list) else f"one {type(result).__name__}"


class Trial:
    """One reset and one step. What it has found so far stays valid if it is interrupted.

    Attributes:
        observations: for the reset and the step, each field of the observation as the environment gave it.
        has_mask: whether the environment gave an action mask beside an observation.
        failure: why the trial is incomplete, or None once it is complete.
    """

    def __init__(self, env: gymnasium.Env, checks_masks: bool) -> None:
        self._env, self._checks_masks = env, checks_masks
        self._space, self._actions = Observations(env.observation_space), Actions(env.action_space)
        self._has_own_mask = is_masked(env.observation_space, self._actions.choices)
        self.observations: list[dict[nested.Path, np.ndarray]] = []
        self.has_mask = False
        self.failure: str | None = "it did not answer in time"

    def run(self, seed: int) -> None:
        """Raises UsageError if the environment breaks Gymnasium's contract.

        An exception of its own is only noted. It may be a rare one, or the simulator may be on another host.
        """
        try:
            self._step(self._reset(seed))
            self.failure = None
        except UsageError:
            raise
        except BadObservation as error:
            raise UsageError(f"The environment's {error} Correct the observation or the space.") from error
        except masks.BadMask as error:
            raise UsageError(f"{error} To train with no mask, add --action-masks false.") from error
        except Exception as error:
            if _OLD_SIGNATURE.search(str(error)):
                raise _has_old_api(str(error)) from error
            self.failure = one_line(error).rstrip(".")

    def _reset(self, seed: int) -> np.ndarray | None:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise _has_old_api(f"`reset` returned {_count(result)}")
        try:
            return self._look(*result)
        except BadObservation:
            if isinstance(result[1], Mapping | None):
                raise
            raise _has_old_api("`reset` returned no dict as its second value") from None

    def _step(self, mask: np.ndarray | None) -> None:
        result = self._env.step(self._actions.neutral(mask))
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise _has_old_api(f"`step` returned {_count(result)}")
        observation, reward, terminated, truncated, info = result
        try:
            as_reward(reward)
        except ValueError as error:
            raise UsageError(f"{error} Combine several with gymnasium.wrappers.TransformReward.") from error
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if isinstance(flag, Mapping) or np.size(flag) != 1:
                raise UsageError(f"The environment's `{name}` is {flag!r}, where one bool is needed.")
        if not terminated:
            self._look(observation, info)

    def _look(self, observation: Any, info: Any) -> np.ndarray | None:
        """Checks an observation and its mask, and returns the mask if there is one."""
        self._space.convert(observation)
        fields = {
            path: np.array(nested.pick(observation, path), float)
            for path, _ in nested.leaves(self._space.own)
        }
        self.observations.append(fields)
        self._check_whole_numbers(fields)
        if not self._actions.choices:
            return None
        mask = observation[MASK_KEY] if self._has_own_mask else masks.find(self._env, info)
        if mask is None:
            return None
        self.has_mask = not self._has_own_mask
        try:
            return masks.flatten(self._actions.own, mask)
        except masks.BadMask:
            if self._checks_masks:
                raise
            return None

    def _check_whole_numbers(self, fields: Mapping[nested.Path, np.ndarray]) -> None:
        """Refuses fractions that an integer Box would cut to zero, as of an image that is already scaled."""
        for (path, seen), values in zip(nested.leaves(self._space.seen), fields.values(), strict=True):
            holds_integers = isinstance(seen, spaces.Box) and seen.low.dtype.kind != "f"
            if holds_integers and np.any(values % 1) and np.abs(values).max() <= 1:
                raise BadObservation(
                    f"{nested.field_name(path)} holds fractions, which would become zeros in a Box of "
                    f"{seen.dtype}."
                )
