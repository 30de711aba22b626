"""Atari games with the standard preprocessing: frame skip 4, 84x84 greyscale, 4 stacked frames, 30 minutes.

A single game comes from Gymnasium's wrappers. A batch is ale-py's vector environment, set to match them.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.vector import VectorEnv, VectorWrapper

_FRAME_SKIP, _STACK, _MOST_STEPS = 4, 4, 27_000
_ENTRY_POINT = "ale_py.env:AtariEnv"
# The settings that mean the same to the vector environment as to the single one.
_BATCH_SETTINGS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def is_preprocessed(source: Any, kwargs: Mapping[str, Any]) -> bool:
    return isinstance(source, Registration) and source.namespace == "ALE" and kwargs.get("obs_type") != "ram"


def single(spec: Registration, kwargs: Mapping[str, Any]) -> gymnasium.Env:
    env = gymnasium.make(spec, **{"disable_env_checker": True, **kwargs, "frameskip": 1})
    env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=kwargs.get("frameskip", _FRAME_SKIP))
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.TimeLimit(env, _MOST_STEPS), _STACK)


def _batch_settings(spec: Registration, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    registered = {name: value for name, value in spec.kwargs.items() if name not in ("obs_type", "frameskip")}
    return {"frameskip": _FRAME_SKIP, **registered, **kwargs}


def can_batch(spec: Registration, kwargs: Mapping[str, Any]) -> bool:
    """Whether the vector environment plays the same game. It has no `mode` or `difficulty`, for example."""
    settings = _batch_settings(spec, kwargs)
    is_standard = spec.entry_point == _ENTRY_POINT and not (
        spec.additional_wrappers or spec.max_episode_steps
    )
    return is_standard and settings.pop("frameskip") == _FRAME_SKIP and settings.keys() == _BATCH_SETTINGS


def batch(spec: Registration, kwargs: Mapping[str, Any], count: int) -> VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    settings = _batch_settings(spec, kwargs)
    settings["max_num_frames_per_episode"] = min(
        settings["max_num_frames_per_episode"] or _MOST_STEPS * _FRAME_SKIP, _MOST_STEPS * _FRAME_SKIP
    )
    frames = AtariVectorEnv(
        num_envs=count, stack_num=1, reward_clipping=False, use_fire_reset=False, **settings
    )
    return _StackFrames(frames)


class _StackFrames(VectorWrapper):
    """Pads an episode's first stacks with its first frame, as replay expects. ale-py would pad with zeros."""

    def __init__(self, frames: VectorEnv) -> None:
        super().__init__(frames)
        shape: Any = frames.single_observation_space.shape
        self.single_observation_space = gymnasium.spaces.Box(0, 255, (_STACK, *shape[1:]), np.uint8)
        self._stacks = np.zeros((frames.num_envs, _STACK, *shape[1:]), np.uint8)
        self._ended = np.zeros(frames.num_envs, bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        # ale-py counts up from the seed in 32 bits.
        self._stacks[...], info = self.env.reset(seed=None if seed is None else seed % 2**30)
        self._ended[:] = False
        return self._stacks, info

    def step(self, actions: Any) -> Any:
        frames, rewards, terminated, truncated, info = self.env.step(actions)
        self._stacks = np.concatenate([self._stacks[:, 1:], frames], axis=1)
        self._stacks[self._ended] = frames[self._ended]
        self._ended = terminated | truncated
        return self._stacks, rewards, terminated, truncated, info
