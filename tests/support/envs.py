"""Small environments whose every answer is known."""

import ctypes
import functools
import json
import os
import random
import subprocess
import time
import uuid
from pathlib import Path

import dm_env
import gymnasium
import numpy as np
from dm_env import specs
from gymnasium import spaces


class Counting(gymnasium.Env):
    """Shows its seed and its count of observations. Each step's reward is that count, so none is alike.

    Episodes take their lengths from `lengths` in turn, and end by termination and time limit in turn.
    A copy that `skips` episodes starts at the count that it would have reached after them.
    """

    observation_space = spaces.Box(0, 2**31 - 1, (2,), np.int32)
    action_space = spaces.Discrete(3)

    def __init__(self, lengths=(1, 2, 3, 4, 7), diary=None, skips=0):
        self.lengths, self.diary = lengths, diary
        self.seeds, self.episode, self.steps = [], skips - 1, 0
        self.row = sum(lengths[episode % len(lengths)] + 1 for episode in range(skips)) - 1

    def reset(self, *, seed=None, options=None):
        self.seeds += [] if seed is None else [seed]
        self.row, self.episode = self.row + 1, self.episode + 1
        self.left = self.lengths[self.episode % len(self.lengths)]
        return np.array([self.seeds[0], self.row]), {}

    def step(self, action):
        assert self.left > 0
        self.row, self.left, self.steps = self.row + 1, self.left - 1, self.steps + 1
        ended, odd = self.left == 0, self.episode % 2 == 1
        return np.array([self.seeds[0], self.row]), self.row, ended and not odd, ended and odd, {}

    def close(self):
        if self.diary and self.seeds:
            entry = {"seeds": self.seeds, "steps": self.steps, "pid": os.getpid()}
            (Path(self.diary) / f"{os.getpid()}-{uuid.uuid4()}.json").write_text(json.dumps(entry))


def batch_of(make_env, num_envs, mode="NextStep"):
    return gymnasium.vector.SyncVectorEnv([make_env] * num_envs, autoreset_mode=mode)


def counting_batch(num_envs, mode="NextStep", **kwargs):
    """Copies of Counting whose episodes end at different times."""
    copies = [functools.partial(Counting, skips=i, **kwargs) for i in range(num_envs)]
    return gymnasium.vector.SyncVectorEnv(copies, autoreset_mode=mode)


def native_cartpole(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs)


def counting_rows(lengths, count):
    """What Counting's rows must be, as (first, terminal, reward of the step out of that row)."""
    rows = []
    for episode in range(count):
        length = lengths[episode % len(lengths)]
        for t in range(length):
            rows.append((t == 0, t == length - 1 and episode % 2 == 0, len(rows) + 1))
        rows.append((False, False, 0))
    return rows[:count]


class Constant(gymnasium.Env):
    """One observation and a reward of 1, until the episode ends after `length` steps in the given way."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, length=1, terminated=True, truncated=False, continuous=False):
        self.length, self.flags = length, (terminated, truncated)
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), 1.0, *(flag and self.t == self.length for flag in self.flags), {}


class Delayed(gymnasium.Env):
    """Pays 1 on the third step if the first action matched the sign shown then. Discrete observations."""

    observation_space = spaces.Discrete(6, start=10)
    action_space = spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return 10 + self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.state >= 4:
            return 10 + self.state, float(self.state == 5), True, False, {}
        self.state = 2 + (action + 1 == self.state) if self.state < 2 else self.state + 2
        return 10 + int(self.state), 0.0, False, False, {}


class Looping(Delayed):
    """Delayed with no termination. After the reward it shows a new sign, and a time limit ends the episode.

    While the reward is on its way, a mask forbids one of the two actions.
    """

    def _info(self):
        self.mask = np.int8([1, 1]) if self.state < 2 else np.int8(self.np_random.permutation(2))
        return {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self._info()

    def step(self, action):
        assert self.mask[action + 1], "forbidden"
        observation, reward, ended, *_ = super().step(action)
        return super().reset()[0] if ended else observation, reward, False, ended, self._info()


class Aim(gymnasium.Env):
    """One step. The best action depends on the observation, and its bounds differ by dimension."""

    observation_space = spaces.Box(99, 101, (1,), np.float64)
    action_space = spaces.Box(np.float32([0, -10, 1]), np.float32([1, 10, 5]))
    best = np.array([[0.25, 5.0, 2.0], [0.75, -5.0, 3.0]])

    def __init__(self, offset=100.0):
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return np.array([self.offset + 2 * self.side - 1]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.array([self.offset]), -float(np.sum(self.miss(action, self.side) ** 2)), True, False, {}

    @classmethod
    def miss(cls, action, side):
        return 2 * (action - cls.best[side]) / (cls.action_space.high - cls.action_space.low)


class AimAgain(Aim):
    """Aim with no termination. It pays 2 more and shows a new side, and a time limit ends the episode."""

    def __init__(self):
        super().__init__(offset=0.0)

    def step(self, action):
        reward = 2 + super().step(action)[1]
        return self.reset()[0], reward, False, True, {}


class Random(gymnasium.Env):
    """Any spaces. It insists on actions of its own space and dtype, and shuffles a Dict's keys."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def _observe(self):
        value = self.observation_space.sample()
        return dict(reversed(value.items())) if isinstance(value, dict) else value

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert isinstance(action, tuple) or action.dtype == self.action_space.dtype
        self.t += 1
        return self._observe(), 1, self.t == 5, False, {}


class Cued(gymnasium.Env):
    """Step t shows one of two cues in field t of a nested observation, and leaves the other fields blank.

    It pays 1 if every dimension of the action is nearer to that cue's answer than to the other's.
    So the best return, 5, takes a policy that reads all five fields.
    """

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        number=spaces.Box(-1, 1, (), np.float64),
        parts=spaces.Tuple(
            [spaces.Discrete(3, start=1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]
        ),
    )

    def __init__(self, action_space, answers):
        self.action_space, self.answers = action_space, np.array(answers)

    @staticmethod
    def show(field, cue):
        def pick(index, *cues, blank):
            return cues[cue] if index == field else blank

        picture = np.zeros((4, 4, 3), np.uint8)
        picture[2 * cue : 2 * cue + 2] = pick(0, 255, 255, blank=0)
        parts = (
            pick(2, 1, 3, blank=2),
            np.int8(pick(3, [1, 0], [0, 1], blank=[0, 0])),
            np.array(pick(4, [0, 2], [1, 1], blank=[0, 0])),
        )
        return {"picture": picture, "parts": parts, "number": np.array(pick(1, -1.0, 1.0, blank=0.0))}

    def is_right(self, action, cue):
        return bool(np.all(np.abs(action - self.answers[cue]) < np.abs(action - self.answers[1 - cue])))

    def _observe(self):
        self.cue = int(self.np_random.integers(2))
        return self.show(self.t, self.cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert isinstance(action, tuple) or action.dtype == self.action_space.dtype
        self.t, reward = self.t + 1, float(self.is_right(action, self.cue))
        return self._observe(), reward, self.t == 5, False, {}


def deadlock(holds_gil=False):
    """Waits for ever in C, where no signal's handler runs."""
    lock = (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None).pthread_mutex_lock
    mutex = ctypes.create_string_buffer(64)
    lock(mutex), lock(mutex)


class Faulty(Constant):
    """Fails on its 30th step. Given a file name as `once`, only the first copy to get there does."""

    def __init__(self, fault="raise", once=None, **kwargs):
        super().__init__(length=5, **kwargs)
        self.fault, self.once, self.steps = fault, once, 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.steps == 30 and self.once:
            try:
                Path(self.once).touch(exist_ok=False)
            except FileExistsError:
                return observation, reward, *rest
        if self.steps == 30 and self.fault == "exit":
            os._exit(7)
        if self.steps == 30 and self.fault == "raise":
            raise KeyError("the simulator broke")
        if self.steps == 30 and self.fault == "hang":
            time.sleep(1000)  # The simulator hangs here.
        if self.steps == 30 and self.fault in ("native", "gil"):
            deadlock(holds_gil=self.fault == "gil")
        if self.steps == 30 and self.fault == "infinity":
            return observation * np.inf, reward, False, False, {}
        return (observation, np.nan, False, False, {}) if self.steps == 30 else (observation, reward, *rest)


class Memory(gymnasium.Env):
    """Shows a sign on the first step alone, and pays 1 for naming it on the third."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.side = 0, int(self.np_random.integers(2))
        return np.float32([2 * self.side - 1]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), float(self.t == 3 and action == self.side), self.t == 3, False, {}


class DmGuess(dm_env.Environment):
    """Pays 1 for repeating what it shows. Two steps, ended by termination and by time limit in turn."""

    def __init__(self, seed):
        self.random, self.episodes = np.random.default_rng(seed), 0

    def observation_spec(self):
        return {"shown": specs.DiscreteArray(2), "noise": specs.Array((2,), np.float64)}

    def action_spec(self):
        return specs.BoundedArray((), np.int32, 0, 1)

    def _observe(self):
        self.shown = int(self.random.integers(2))
        return {"shown": self.shown, "noise": self.random.normal(size=2) / 10}

    def reset(self):
        self.t, self.episodes = 0, self.episodes + 1
        return dm_env.restart(self._observe())

    def step(self, action):
        self.action_spec().validate(action)
        self.t += 1
        end = dm_env.termination if self.episodes % 2 else dm_env.truncation
        return (end if self.t == 2 else dm_env.transition)(float(action == self.shown), self._observe())


class Masked(gymnasium.Env):
    """Two steps, with a random mask on each. Action n pays n, and a forbidden one is an error."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(3)

    def _info(self):
        self.mask = np.int8([1, 1, 0] if self.np_random.random() < 0.5 else [1, 0, 1])
        return {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return 0, self._info()

    def step(self, action):
        assert self.mask[action], "forbidden"
        self.t += 1
        return self.t % 2, float(action), self.t == 2, False, self._info()


class Chain(gymnasium.Env):
    """Pays 1 only for ten right choices in a row, which differ by step. A wrong one ends the episode."""

    observation_space = spaces.Discrete(11)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        right = action == self.t * self.t % 3
        self.t += bool(right)
        return self.t, float(self.t == 10), self.t == 10 or not right, False, {}


class Paced(Constant):
    """Sleeps in every step, lists its seeds in a file, and may own a process, as a simulator may."""

    def __init__(self, seconds=0.001, seeds=None, helper=False):
        super().__init__(length=10)
        self.seconds, self.seeds = seconds, seeds
        self.helper = helper and subprocess.Popen(["sleep", "1000"])

    def reset(self, *, seed=None, options=None):
        if self.seeds and seed is not None:
            with open(self.seeds, "a") as file:
                print(seed, file=file)
        return super().reset()

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)

    def close(self):
        if self.helper:
            self.helper.kill()
            self.helper.wait()


class Jittery(gymnasium.Wrapper):
    """CartPole, with pauses that differ from run to run."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        if random.SystemRandom().random() < 0.005:
            time.sleep(0.05)
        return self.env.step(action)
