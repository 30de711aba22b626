"""Action masks. A mask is part of the observation, so that acting, targets and evaluation all see it.

There it is always flat: one flag for each option of each discrete choice, in the order of `choice_sizes`.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.spaces import MASK_KEY, choice_sizes

PLURAL = "action_masks"  # The name of sb3-contrib's method. Some environments use it in `info` too.


class BadMask(ValueError):
    """An action mask does not fit the action space."""


def fold(observation: Any, flat_mask: Any) -> dict[str, Any]:
    """Combines an observation and its mask into one Dict observation."""
    return {MASK_KEY: flat_mask, "observation": observation}


def folded_space(observation_space: spaces.Space, action_space: spaces.Space) -> spaces.Dict:
    """The space of the observations that `fold` gives."""
    return spaces.Dict(
        {MASK_KEY: spaces.MultiBinary(sum(choice_sizes(action_space))), "observation": observation_space}
    )


def in_info(info: Any) -> Any:
    """The mask that is in a step's `info`, or None."""
    return info.get(MASK_KEY, info.get(PLURAL)) if isinstance(info, Mapping) else None


def find(env: gymnasium.Env, info: Any) -> Any:
    """The mask that is in a step's `info`, or else that the env's `action_masks()` gives, or else None."""
    for key in (MASK_KEY, PLURAL) if isinstance(info, Mapping) else ():
        if key in info:
            return info[key]
    if not env.has_wrapper_attr(PLURAL):
        return None
    method = env.get_wrapper_attr(PLURAL)
    return method() if callable(method) else method


def refuse_late(space: spaces.Space, mask: Any) -> None:
    """For a run that began with no masks, and so could not honour this one."""
    if not flatten(space, mask).all():
        raise BadMask(
            "The environment gives an action mask, and gave none when it was checked, so this run would take "
            "forbidden actions. Start anew with --action-masks true, or else take the mask out of `info`."
        )


def check_flat_order(space: spaces.Space) -> None:
    """Refuses a flat mask if a Dict's keys are not sorted, since either order could then be meant."""
    if isinstance(space, spaces.Dict):
        keys = [key for key, part in space.items() if choice_sizes(part)]
        if keys != sorted(keys):
            raise BadMask(
                f"The action mask is flat, and the actions' keys {keys} are not in sorted order, so its "
                "order is ambiguous. Give a dict with a mask for each key, or sort the keys."
            )
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space.spaces:
            check_flat_order(part)


def flatten(space: spaces.Space, mask: Any) -> np.ndarray:
    """A flat mask for one step, from a flat one or from one that is nested as Gymnasium's `sample` takes it.

    None allows everything, also for one part of a Dict or a Tuple.
    """
    sizes = choice_sizes(space)
    if mask is None or not sizes:
        return np.ones(sum(sizes), bool)
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - space.keys():
            raise BadMask(f"The action mask has the key {unknown.pop()!r}, which the actions do not have.")
        return np.concatenate([flatten(space[key], mask.get(key)) for key in sorted(space.keys())])
    is_nested = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
    if isinstance(space, spaces.Tuple) and is_nested and len(mask) == len(space):
        return np.concatenate([flatten(*pair) for pair in zip(space.spaces, mask, strict=True)])
    flags = np.concatenate([np.ravel(each) for each in mask]) if is_nested else np.ravel(mask)
    if flags.dtype.kind not in "biuf" or len(flags) != sum(sizes):
        pairs = " Each MultiBinary action has two: may it be 0, and may it be 1." * (set(sizes) == {2})
        raise BadMask(
            f"The action mask has {len(flags)} values of dtype {flags.dtype}, and {nested.describe(space)} "
            f"needs {sum(sizes)} flags, one for each option.{pairs * (len(sizes) > 1)}"
        )
    if not flags.min() >= 0:
        raise BadMask(
            f"The action mask holds {flags.min()}. It needs 1 to allow an action, and 0 to forbid it."
        )
    check_flat_order(space)
    return flags != 0


class MaskInObservation(gymnasium.Wrapper):
    """Moves the environment's mask into the observation. A step without a mask allows every action."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = folded_space(env.observation_space, env.action_space)
        self._shape, self._has_checked = (sum(choice_sizes(env.action_space)),), False

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return fold(observation, self._flat(find(self.env, info))), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Nothing acts after a termination, and a game that is over may be unable to say what is allowed.
        mask = None if terminated and MASK_KEY not in (info or ()) else find(self.env, info)
        return fold(observation, self._flat(mask)), reward, terminated, truncated, info

    def _flat(self, mask: Any) -> np.ndarray:
        """The usual kind of mask takes a quicker way, once the first has been checked in full."""
        if (
            self._has_checked
            and type(mask) is np.ndarray
            and mask.shape == self._shape
            and mask.dtype.kind != "f"
        ):
            return mask != 0
        self._has_checked = type(mask) is np.ndarray
        return flatten(self.action_space, mask)
