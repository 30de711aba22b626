"""A quiz whose observations are far from zero, inside Gymnasium's NormalizeObservation."""

import awkward_envs
import numpy as np
from gymnasium import spaces, wrappers

QUESTIONS = np.float64([[1000], [1001], [1002]])


class FarFromZero(awkward_envs.Quiz):
    observation_space = spaces.Box(1000, 1002, (1,), np.float64)

    def observe(self):
        return QUESTIONS[self.question].copy()


def normalised():
    return wrappers.NormalizeObservation(FarFromZero())


def as_in_cleanrl(clip=10):
    env = normalised()
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -clip, clip), env.observation_space)
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))
