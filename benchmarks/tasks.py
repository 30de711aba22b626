"""Benchmark tasks that have no Gymnasium id of their own."""

import time
from typing import Any

import gymnasium
import numpy as np


def cartpole_without_velocities() -> gymnasium.Env:
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], space)


def deep_sea(seed: int, size: int = 14) -> Any:
    """Only going right every time pays, and each such step costs a little. All copies share one map."""
    from bsuite.environments.deep_sea import DeepSea

    return DeepSea(size=size, seed=seed, mapping_seed=42)


def minatar_breakout() -> gymnasium.Env:
    """With all six actions and sticky actions, as in the published scores."""
    from minatar.gym import BaseEnv

    return BaseEnv("breakout")


def pendulum_reversed() -> gymnasium.Env:
    """Pays for what Pendulum punishes, so that its expert is a deliberately bad teacher."""
    return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: -float(reward))


def paced_cartpole(seconds: float = 0.002) -> gymnasium.Env:
    """CartPole, with a sleep in every step."""
    return gymnasium.wrappers.TransformReward(
        gymnasium.make("CartPole-v1"), lambda r: time.sleep(seconds) or r
    )
