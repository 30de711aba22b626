"""Environments that follow Gymnasium-Robotics' contract for goals. This file imports no JAX."""

import functools

import gymnasium
import numpy as np
from gymnasium import spaces

OWN_GOAL = -7


class Walk(gymnasium.Env):
    """Achieves a number that no other step does: 100,000 x its episode's random name, plus the time.

    It never reaches its own goal. A step pays 10 at the goal, plus a quarter of the time, which only its
    `info` tells. The third step pays 100 more than `compute_reward` says. It reuses its `info`.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, lengths=(1, 2, 5, 40), discrete=False):
        goal = spaces.Discrete(2**24, start=OWN_GOAL) if discrete else spaces.Box(-9, 2**24, (), np.float64)
        parts = {"observation": spaces.Box(0, 1e6, (1,)), "achieved_goal": goal, "desired_goal": goal}
        self.observation_space, self.lengths, self.info = spaces.Dict(parts), lengths, {"place": np.zeros(1)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert achieved_goal == info["place"][0] and np.shape(achieved_goal) == ()
        assert achieved_goal.dtype == desired_goal.dtype == self.observation_space["achieved_goal"].dtype
        return 10.0 * (achieved_goal == desired_goal) + info["place"][0] % 100_000 / 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.time = int(self.np_random.integers(1, 160)), 0
        self.length = self.lengths[self.name % len(self.lengths)]
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.info["place"][0], ended = 100_000 * self.name + self.time, self.time == self.length
        reward, crashes = self.time / 4 + 100 * (self.time == 3), self.length == 5
        return self.observe(), reward, ended and crashes, ended and not crashes, self.info

    def observe(self):
        place = 100_000 * self.name + self.time
        return {"observation": np.float32([self.time]), "achieved_goal": place, "desired_goal": OWN_GOAL}


class StopsNearGoal(Walk):
    """It terminates at the goal, and already two steps before."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return desired_goal - achieved_goal in (0, 2)


class MaskedWalk(Walk):
    def action_masks(self):
        return np.ones(3, bool)


class OnlyBatches(Walk):
    def compute_reward(self, achieved_goal, desired_goal, infos):
        return np.array(
            [
                Walk.compute_reward(self, *step)
                for step in zip(achieved_goal, desired_goal, infos, strict=True)
            ]
        )


def walks(num_envs, mode="NextStep", kind="Sync"):
    batch = getattr(gymnasium.vector, f"{kind}VectorEnv")
    return batch([Walk] * num_envs, autoreset_mode=mode)


class Line(gymnasium.Env):
    """Climbs a rung a step toward the fifth, and has no `compute_terminated`. If it `stops`, success ends it.

    Success is to be on the goal, which pays 1. If it is `dense`, a rung below will do, and nearer pays more.
    """

    rung = spaces.Box(0, 5, (1,))
    observation_space = spaces.Dict(observation=rung, achieved_goal=rung, desired_goal=rung)
    action_space = spaces.Discrete(3)

    def __init__(self, stops, dense):
        self.stops, self.dense = stops, dense

    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = abs(achieved_goal - desired_goal).item()
        return -distance if self.dense else float(distance == 0)

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(1, np.float32)
        return self.observe(), {}

    def step(self, action):
        self.place = self.place + 1
        is_there = 5 - self.place.item() <= self.dense
        info = {"is_success": is_there} if self.dense else {}
        reward = self.compute_reward(self.place, 5, info)
        return self.observe(), reward, self.stops and is_there, self.place.item() == 5, info

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": np.float32([5])}


class Grid(gymnasium.Env):
    """A point must come near a goal, among too many for chance to find. Only reaching it pays.

    A Discrete action flips one of the point's coordinates between -1 and 1. A Box action moves all of them.
    """

    def __init__(self, size=10, continuous=False):
        point = spaces.Box(-1, 1, (size,))
        self.observation_space = spaces.Dict(
            dict.fromkeys(["observation", "achieved_goal", "desired_goal"], point)
        )
        self.action_space = point if continuous else spaces.Discrete(size)
        self.size, self.continuous = size, continuous

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.abs(achieved_goal - desired_goal).max() < 0.2

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        points = self.np_random.uniform(-1, 1, (2, self.size)).astype(np.float32)
        (self.point, self.goal), self.time = points if self.continuous else np.sign(points), 0
        return self.observe(), {}

    def step(self, action):
        if self.continuous:
            self.point = np.clip(self.point + 0.4 * action, -1, 1)
        else:
            self.point = np.where(np.arange(self.size) == action, -self.point, self.point)
        self.time += 1
        is_there = bool(self.compute_terminated(self.point, self.goal, {}))
        return self.observe(), is_there - 1.0, is_there, self.time == 12, {}

    def observe(self):
        return {"observation": self.point, "achieved_goal": self.point, "desired_goal": self.goal}


reaching = functools.partial(Grid, size=4, continuous=True)
