"""Environments as users really write them. Each is a quiz of four questions, and a right answer pays 1."""

import random
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

LENGTH = 4


class Quiz(gymnasium.Env):
    """Shows one of three questions. The right answer has the question's number."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def draw(self):
        return int(self.np_random.integers(3))

    def observe(self):
        return self.question

    def reward(self, action):
        return float(action == self.question)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked, self.question = 0, self.draw()
        return self.observe(), self.info()

    def step(self, action):
        reward, self.asked, self.question = self.reward(action), self.asked + 1, self.draw()
        return self.observe(), reward, self.asked == LENGTH, False, self.info()


def quiz(**members):
    """A Quiz class with some of its members replaced."""
    return type("Changed", (Quiz,), members)


class FloatImage(Quiz):
    def __init__(self, dtype="float32", divisor=1, high=255):
        self.observation_space, self.divisor = spaces.Box(0, high, (9, 9, 1), np.dtype(dtype).type), divisor

    def observe(self):
        image = np.full((9, 9, 1), 180)
        image[3 * self.question : 3 * self.question + 3] = 255
        return (image / self.divisor).astype(self.observation_space.dtype)


class WideBounds(Quiz):
    """The best action is -`best`, 0 or `best`, and the reward is minus the miss in those units."""

    def __init__(self, bound=100.0, best=0.5):
        self.action_space, self.best = spaces.Box(-bound, bound, (1,)), best

    def reward(self, action):
        return -abs(float(action[0]) / self.best - (self.question - 1))


class PrivilegedState(Quiz):
    observation_space = spaces.Dict(state=spaces.Discrete(3), privileged_state=spaces.Box(0, LENGTH, (1,)))

    def observe(self):
        return {"state": self.question, "privileged_state": np.float32([self.asked])}


class MaskMethod(Quiz):
    """The answer after the right one is forbidden. It pays 5 if the environment is not `strict`."""

    def __init__(self, strict=True):
        self.strict = strict

    def action_masks(self):
        assert self.asked < LENGTH, "the quiz is over"
        return [answer != (self.question + 1) % 3 for answer in range(3)]

    def reward(self, action):
        is_allowed = self.action_masks()[action]
        assert is_allowed or not self.strict, "a forbidden action"
        return super().reward(action) if is_allowed else 5.0


class TwoChoices(Quiz):
    """The second choice must be odd in odd rounds. `form` says how the actions and their mask are given."""

    def __init__(self, form="flat"):
        self.form, parts = form, [spaces.Discrete(3), spaces.Discrete(2, start=4)]
        self.action_space = {
            "tuple": spaces.Tuple(parts),
            "dict": spaces.Dict([("second", parts[1]), ("first", parts[0])]),
            "mixed": spaces.Tuple([parts[0], parts[1], spaces.Box(0, 2, ())]),
            "binary": spaces.MultiBinary(3),
        }.get(form, spaces.MultiDiscrete([3, 2], start=[0, 4]))
        if form == "observation":
            self.observation_space = spaces.Dict(shown=spaces.Discrete(3), action_mask=spaces.MultiBinary(5))

    def parity_mask(self):
        return np.int8([1 - self.asked % 2, self.asked % 2])

    def observe(self):
        if self.form != "observation":
            return self.question
        return {"shown": self.question, "action_mask": np.int8([1, 1, 1, *self.parity_mask()])}

    def info(self):
        masks = {
            "flat": np.int8([1, 1, 1, *self.parity_mask()]),
            "dict": {"second": self.parity_mask()},
            "mixed": (None, self.parity_mask(), None),
            "binary": np.int8([[1, 1], [1, 1], self.parity_mask()]),
            "observation": None,
        }
        mask = masks.get(self.form, (np.ones(3, np.int8), self.parity_mask()))
        return {} if mask is None else {"action_mask": mask}

    def reward(self, action):
        assert self.action_space.contains(action), action
        if self.form == "binary":
            action = action[0] + action[1], action[2]
        first, second, *amount = (action["first"], action["second"]) if self.form == "dict" else action
        assert second % 2 == self.asked % 2, "a forbidden action"
        return super().reward(first) - sum(abs(float(each) - 1.5) for each in amount)


class TwoDials(Quiz):
    action_space = spaces.Dict(left=spaces.Box(0, 2, (1,)), right=spaces.Box(-20, 0, (1, 1)))

    def reward(self, action):
        assert self.action_space.contains(action), action
        return 1 - abs(action["left"][0] - 0.5 - self.question / 2) - abs(action["right"][0, 0] + 5) / 10


_SHARED = Quiz()


def same_object():
    return _SHARED


class OnlyOne(Quiz):
    """Like a simulator that keeps its state in globals. With `ever`, closing it does not free it."""

    exists = False

    def __init__(self, ever=False):
        if OnlyOne.exists:
            raise RuntimeError("the simulator is already running")
        OnlyOne.exists, self.ever = True, ever

    def close(self):
        OnlyOne.exists = self.ever


class GlobalRandom(Quiz):
    """Draws from both global generators, after fixing their seeds, and lists its draws in a folder."""

    def __init__(self, diary):
        np.random.seed(7)
        random.seed(7)
        self.diary, self.draws = diary, []

    def draw(self):
        self.draws.append((np.random.randint(1000), random.randrange(1000)))
        return sum(self.draws[-1]) % 3

    def close(self):
        if len(self.draws) > 10:
            Path(self.diary, f"{self.np_random_seed}.txt").write_text(str(self.draws[:10]))


class SlowToBuild(Quiz):
    def __init__(self, seconds):
        time.sleep(seconds)


class Chatty(Quiz):
    def observe(self):
        print("the question is", self.question, "." * 200)
        return self.question


class LeavesAProcess(Quiz):
    """Starts a helper, writes down its id, and forgets to end it."""

    def __init__(self, pids):
        with open(pids, "a") as file:
            print(subprocess.Popen(["sleep", "300"], stderr=subprocess.DEVNULL).pid, file=file)
