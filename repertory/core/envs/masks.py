"""Action masks. A mask is part of the observation, so that acting, targets and evaluation all see it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

KEY = "action_mask"


def fold(observation: Any, mask: Any) -> dict[str, Any]:
    """Combines an observation and its mask into one Dict observation."""
    return {KEY: np.asarray(mask) != 0, "observation": observation}


def is_folded(space: spaces.Space) -> bool:
    """Whether a space has the form that `fold` gives.

    Such a mask only forbids actions, and is not an input to the network. So the network sees the same input
    from data that has no masks.
    """
    return isinstance(space, spaces.Dict) and set(space.keys()) == {KEY, "observation"}


def is_masked(observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    """Whether observations hold an action mask, either from `fold` or as the environment's own key."""
    if not (isinstance(observation_space, spaces.Dict) and isinstance(action_space, spaces.Discrete)):
        return False
    return KEY in observation_space.spaces and observation_space[KEY].shape == (action_space.n,)


class MaskInObservation(gymnasium.Wrapper):
    """Moves `info["action_mask"]` into the observation. A step without a mask allows every action."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        assert isinstance(env.action_space, spaces.Discrete)
        self._all = np.ones(env.action_space.n, bool)
        parts = {KEY: spaces.MultiBinary(len(self._all)), "observation": env.observation_space}
        self.observation_space = spaces.Dict(parts)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return fold(observation, info.get(KEY, self._all)), info

    def step(self, action: Any) -> Any:
        observation, *rest, info = self.env.step(action)
        return fold(observation, info.get(KEY, self._all)), *rest, info
