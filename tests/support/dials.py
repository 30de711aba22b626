"""Tasks whose return is known under any policy, and whose last `info` has the action taken on seeing LAST."""

import dataclasses

import games
import gymnasium
import numpy as np
from gymnasium import spaces

LAST = np.float32([0.5, -0.25])
SEEN, TURN = spaces.Box(-1, 1, (2,)), spaces.Box(-2, 4, (1,))


class Dial(gymnasium.Env):
    """Episodes of two steps, of which the second pays `level`."""

    observation_space, action_space = SEEN, TURN

    def __init__(self, level=1.0):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(self.np_random.uniform(-1, 1, 2).astype(np.float32)), {}

    def step(self, action):
        self.time += 1
        is_over = self.time == 2
        return self.observe(LAST), self.level * is_over, False, is_over, {"action": float(action[0])}

    def observe(self, seen):
        return seen


def mirrored(env):
    return gymnasium.wrappers.TransformObservation(env, np.negative, SEEN)


def mixed_levels(num_envs):
    """A batch whose members pay 1, 3, 5 and so on."""
    return gymnasium.vector.SyncVectorEnv([lambda n=n: Dial(1.0 + 2 * n) for n in range(num_envs)])


class GoalDial(Dial):
    """It achieves its time, and so never its goal of 0. Only a relabelled step gets the 10 for a goal."""

    goal = spaces.Box(0, 2, (1,))
    observation_space = spaces.Dict(observation=SEEN, achieved_goal=goal, desired_goal=goal)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 10.0 * np.all(achieved_goal == desired_goal)

    def observe(self, seen):
        return with_goals(seen, self.time)


def with_goals(seen, time):
    return {"observation": seen, "achieved_goal": np.float32([time]), "desired_goal": np.float32([0])}


class TwoDials(games.OneStep):
    """Pays `left` 1 and `right` 3."""

    actions = None

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return TURN

    def see(self, agent):
        return LAST

    def pay(self, actions):
        self.actions = actions
        return {"left": 1.0, "right": 3.0}

    def info(self, agent):
        return {"action": float(self.actions[agent][0])} if self.time else {}


def logs_rewards(agent, task):
    """An add-on that logs whether a batch has a reward for a goal."""

    def update(state, batches, context, key):
        state, report = agent.update(state, batches, context, key)
        metrics = {**report.metrics, "has_goal_reward": 1.0 * (batches["experience"].reward.max() >= 10)}
        return state, dataclasses.replace(report, metrics=metrics)

    return dataclasses.replace(agent, update=update)
