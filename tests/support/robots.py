"""Small environments with what a robot's simulator has: privileged keys, costs in `info`, and divergence."""

import gymnasium
import jax
import jax.numpy as jnp
import jax_envs
import numpy as np
from gymnasium import spaces

import repertory
from repertory.core import Agent, Policy, Queue, Replay, Report, real_mean

_NUMBER = spaces.Box(-np.inf, np.inf, (1,))


class Privileged(gymnasium.Env):
    """One step pays 1 for naming a side. The second key shows it, and so does `state` if `tells`."""

    def __init__(self, continuous=False, tells=True, key="privileged_state", masked=False):
        self.observation_space = spaces.Dict({"state": _NUMBER, key: _NUMBER})
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self._tells, self._key, self._info = tells, key, {"action_mask": np.ones(2)} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._side = np.float32([2 * self.np_random.integers(2) - 1])
        return self._observe(), self._info

    def step(self, action):
        is_right = (np.ravel(action)[0] > 0) == (self._side[0] > 0)
        return self._observe(), float(is_right), True, False, self._info

    def _observe(self):
        return {"state": self._side * self._tells, self._key: self._side}


class Costly(gymnasium.Env):
    """Counts five steps. Each pays its action, and has that as its `cost`. Only the last has a `bonus`."""

    observation_space, action_space = _NUMBER, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.zeros(1), {}

    def step(self, action):
        self._time += 1
        info = {"cost": float(action), "clock": np.array([self._time, -self._time]), "word": "text"}
        info |= {"bonus": 7} if self._time == 5 else {}
        return np.array([self._time]), float(action), self._time == 5, False, info


class JaxCostly(jax_envs.Base):
    observation_space, length = _NUMBER, 5

    def observation(self, state, rng, params=None):
        return jnp.float32(state["time"])[None]

    def reward(self, state, action, next_state, rng, params=None):
        return action

    def transition_info(self, state, action, next_state, params=None):
        time = next_state["time"]
        return {"cost": action, "clock": jnp.stack([time, -time]), "bonus": 7 * (time == 5)}


def costly_batch(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([Costly] * num_envs, autoreset_mode=mode)


def auditor(task, source=Queue(length=7, batch=4)):  # noqa: B008
    """An agent that reports how far the `info` of Costly's steps is from what those steps were."""
    task.require_info("cost", "clock", "bonus")

    def act(params, carry, obs, context, key):
        return obs[:, 0].astype(int) % 2, carry, ()

    def update(state, batches, context, key):
        chunk = batches["experience"]
        time, info = chunk.obs[:, 1:, 0], chunk.info
        errors = info["cost"] - chunk.reward, info["bonus"] - 7 * (time == 5), info["clock"][..., 1] + time
        error = real_mean(sum(map(jnp.abs, errors)), chunk.weight)
        return state, Report({"error": error, "cost": real_mean(info["cost"], chunk.weight)})

    sources = {"experience": source}
    return Agent(
        sources=sources, policy=Policy(act), init=lambda key: 0.0, update=update, publish=lambda s: s
    )


def replay_auditor(task):
    return auditor(task, Replay(length=2, batch=16, warmup=50, ratio=0.25, pack=4, capacity=500))


class Diverging(gymnasium.Env):
    """Pays 1 a step for 4 steps. In every `every`-th episode, the last has NaN in one `part`."""

    observation_space, action_space = _NUMBER, spaces.Discrete(2)

    def __init__(self, part="observation", every=50, ends=True):
        self._part, self._every, self._ends, self._episode = part, every, ends, 0

    def reset(self, *, seed=None, options=None):
        self._time, self._episode = 0, self._episode + 1
        return np.ones(1), {}

    def step(self, action):
        self._time += 1
        diverges = self._time == 4 and self._episode % self._every == 0
        observation, reward = (np.nan if diverges and self._part == each else 1.0 for each in _PARTS)
        return np.array([observation]), reward, self._time == 4 and (self._ends or not diverges), False, {}


_PARTS = "observation", "reward"


class JaxDiverging(jax_envs.Base):
    """Likewise, in one episode of `every` on average."""

    observation_space, length, part, every = _NUMBER, 4, "observation", 50

    def initial(self, rng, params=None):
        return {"time": 0, "is_doomed": jax.random.randint(rng, (), 0, self.every) == 0}

    def observation(self, state, rng, params=None):
        return self._value("observation", state)[None]

    def reward(self, state, action, next_state, rng, params=None):
        return self._value("reward", next_state)

    def _value(self, part, state):
        return jnp.where(state["is_doomed"] & (state["time"] == 4) & (part == self.part), jnp.nan, 1.0)


def train(agent, env, out, **settings):
    return repertory.train(agent, env, out=out, **{"launcher": "inline", "eval_episodes": 0, **settings})
