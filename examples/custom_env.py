"""An environment of your own: steer a point to a goal.

repertory train ppo examples/custom_env.py:Reach --env-kwargs '{"speed": 0.3}' --steps 20000
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import repertory


class Reach(gymnasium.Env):
    observation_space = Dict(position=Box(-1, 1, (2,)), goal=Box(-1, 1, (2,)))
    action_space = Box(-1, 1, (2,))

    def __init__(self, speed=0.2):
        self.speed = speed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.position, self.goal), self.steps = self.np_random.uniform(-1, 1, (2, 2)), 0
        return {"position": self.position, "goal": self.goal}, {}

    def step(self, action):
        self.position, self.steps = np.clip(self.position + self.speed * action, -1, 1), self.steps + 1
        distance = np.linalg.norm(self.goal - self.position)
        terminated, truncated = distance < 0.1, self.steps == 30
        return {"position": self.position, "goal": self.goal}, -distance, terminated, truncated, {}


if __name__ == "__main__":
    repertory.train("ppo", Reach, steps=20_000)
