"""Environments with a level that a curriculum can change, a success flag, and wrappers with known effects."""

import dataclasses
import os

import gymnasium
import numpy as np
from gymnasium import spaces


class Levels(gymnasium.Env):
    """Episodes of two steps, whose return is the level at their start. Every fourth one succeeds.

    Its `info` has numbers and all sorts of other things. `early` is there only before the last step.
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, level=1.0, flag="is_success", only_on_success=False, size=1, junk=True):
        self.level, self.flag, self.only_on_success, self.junk = level, flag, only_on_success, junk
        self.observation_space, self.episodes, self.shape = spaces.Box(0, 1, (size,)), 0, (1, 2)

    def raise_level(self, by, times=1):
        self.level += by * times

    def reset(self, *, seed=None, options=None):
        self.t, self.level_at_start = 0, self.level
        return np.ones(self.observation_space.shape, np.float32), {"early": 1}

    def step(self, action):
        self.t += 1
        observation = np.ones(self.observation_space.shape, np.float32)
        if self.t == 1:
            return observation, 0.0, False, False, {"early": 1}
        self.episodes += 1
        succeeded = self.episodes % 4 == 0
        info = {"distance": np.float32(2.5), "pid": os.getpid(), "is_tuple": isinstance(self.shape, tuple)}
        if succeeded or not self.only_on_success:
            info[self.flag] = np.bool_(succeeded)
        if self.junk:
            info |= {"nan": np.nan, "text": "7", "array": np.ones(3), "none": None, "nested": {"a": 1}}
        return observation, self.level_at_start, True, False, info


def batch(num_envs, mode="NextStep", kind="sync", **kwargs):
    make = gymnasium.vector.SyncVectorEnv if kind == "sync" else gymnasium.vector.AsyncVectorEnv
    return make([lambda: Levels(**kwargs)] * num_envs, autoreset_mode=mode)


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor, offset=0.0):
        super().__init__(env)
        self.factor, self.offset = factor, offset

    def reward(self, reward):
        return self.factor * reward + self.offset


def doubled(env):
    return Scaled(env, 2)


def forgets_to_return(env):
    Scaled(env, 2)


@dataclasses.dataclass(frozen=True)
class Params:
    level: float = 1.0
    size: int = 1


def jax_levels(level=1.0):
    """One step that pays `params.level`. It succeeds if its random side is 1, as it then pays 0.5 more."""
    import jax.numpy as jnp
    import jax_envs

    class JaxLevels(jax_envs.Base):
        observation_space = spaces.Box(0, 1, (1,))

        def get_default_params(self):
            return Params(level)

        def observation(self, state, rng, params):
            return jnp.ones(params.size)

        def reward(self, state, action, next_state, rng, params):
            return params.level + 0.5 * state["side"]

        def transition_info(self, state, action, next_state, params):
            return {
                "success": state["side"] == 1,
                "level": params.level,
                "nan": jnp.nan,
                "array": jnp.ones(3),
            }

    return JaxLevels()
