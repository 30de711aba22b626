"""Probes: tiny environments whose best action is known, for `repertory check`.

Each has `best`, which gives that action, and `examine`, which tests a trained policy for its abilities.
"""

import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

Policy = Any
ABILITIES = ("immediate reward", "credit over steps", "terminations", "time limits")
_CASES = 4  # Variants of each test, half with each right action, so that an agent seldom passes by luck.


def _choices(continuous: bool) -> spaces.Space:
    return spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)


def _is_right(action: Any, case: int) -> bool:
    return bool(np.ravel(action)[0] > 0) == bool(case % 2)


def _outcome(space: spaces.Space, action: Any, case: int) -> tuple[float, float]:
    """How right the choice was, from 0 to 1, and its cost.

    A Box action is a blend of the two choices. It has a quadratic cost, so that its value is smooth and has
    one maximum inside the bounds.
    """
    if isinstance(space, spaces.Box):
        return (1 + float(action[0]) * (2 * (case % 2) - 1)) / 2, float(action[0]) ** 2 / 2
    return float(_is_right(action, case)), 0.0


def _answer(space: spaces.Space, case: int) -> Any:
    return np.array([case % 2 - 0.5], np.float32) if isinstance(space, spaces.Box) else case % 2


class Choices(gymnasium.Env):
    """A small MDP with one start state for each ability, so that one run tests them all.

    The observation is one-hot over the states. With Box actions, it is a blend of them.
    """

    # For each state, the right and then the wrong action: the next state, the reward, and how the episode
    # ends. Episodes also start at `rich` and `poor`, so that the agent learns their values, 2 and 0.
    MOVES: ClassVar[dict[str, Any]] = {
        "immediate reward": [("poor", 1, "terminated"), ("poor", 0, "terminated")],
        "credit over steps": [("far", 0, None), ("lost", 0.25, None)],
        "terminations": [("poor", 1, "terminated"), ("rich", 0, "terminated")],
        "time limits": [("rich", 0, "truncated"), ("poor", 1, "truncated")],
        "far": [("near", 0, None)] * 2,
        "near": [("poor", 2, "terminated")] * 2,
        "lost": [("astray", 0, None)] * 2,
        "astray": [("poor", 0, "terminated")] * 2,
        "rich": [("poor", 2, "terminated")] * 2,
        "poor": [("poor", 0, "terminated")] * 2,
    }
    STATES: ClassVar[list[Any]] = [
        (name, n) for name in MOVES for n in range(_CASES if name in ABILITIES else 1)
    ]
    observation_space = spaces.Box(0, 1, (len(STATES),))

    def __init__(self, continuous: bool) -> None:
        self.action_space = _choices(continuous)
        self._starts = [state for state in self.STATES if state[0] in ABILITIES] + [
            ("rich", 0),
            ("poor", 0),
        ] * 2

    def show(self, state: tuple[str, int]) -> np.ndarray:
        return np.array([each == state for each in self.STATES], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        name, self._case = self._starts[self.np_random.integers(len(self._starts))]
        self._blend = self.show((name, self._case))
        if name == "rich" and isinstance(self.action_space, spaces.Box):
            self._blend += self.np_random.random() * (self.show(("poor", 0)) - self._blend)
        return self._blend, {}

    def step(self, action: Any) -> Any:
        right, cost = _outcome(self.action_space, action, self._case)
        before, self._blend, reward = self._blend, np.zeros_like(self._blend), -cost
        for index in np.flatnonzero(before):
            moves = self.MOVES[self.STATES[index][0]]
            for (name, pay, _), share in zip(moves, (right, 1 - right), strict=True):
                self._blend += before[index] * share * self.show((name, 0))
                reward += before[index] * share * pay
        return self._blend, reward, moves[0][2] == "terminated", moves[0][2] == "truncated", {}

    def best(self) -> Any:
        return _answer(self.action_space, self._case)

    def examine(self, policy: Policy) -> dict[str, bool]:
        def is_right(state: tuple[str, int]) -> bool:
            policy.reset()
            return _is_right(policy(self.show(state)), state[1])

        return {name: all(is_right((name, case)) for case in range(_CASES)) for name in ABILITIES}


class Aim(gymnasium.Env):
    """One step. The best action depends on the observation, and its bounds differ by dimension."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Box(np.array([0, -10, 1], np.float32), np.array([1, 10, 5], np.float32))
    _BEST, _RADIUS = np.array([[0.25, 5, 2], [0.75, -5, 4]]), np.array([0.5, 10, 2])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._case = int(self.np_random.integers(2))
        return np.eye(2, dtype=np.float32)[self._case], {}

    def step(self, action: Any) -> Any:
        miss = (action - self._BEST[self._case]) / self._RADIUS
        return np.zeros(2, np.float32), -float(np.sum(miss**2)), True, False, {}

    def best(self) -> Any:
        return self._BEST[self._case].astype(np.float32)

    def examine(self, policy: Policy) -> dict[str, bool]:
        miss = (policy(np.eye(2, dtype=np.float32)) - self._BEST) / self._RADIUS
        return {"several action dimensions": bool(np.abs(miss).max() < 0.3)}


class Recall(gymnasium.Env):
    """Shows a case on the first step alone, and pays for its answer on the third."""

    observation_space = spaces.Box(0, 1, (_CASES + 2,))

    def __init__(self, continuous: bool) -> None:
        self.action_space = _choices(continuous)

    def _show(self, case: int, step: int) -> np.ndarray:
        return np.eye(_CASES + 2, dtype=np.float32)[_CASES + min(step, 2) - 1 if step else case]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._case, self._step = int(self.np_random.integers(_CASES)), 0
        return self._show(self._case, 0), {}

    def step(self, action: Any) -> Any:
        self._step += 1
        ended, (right, cost) = self._step == 3, _outcome(self.action_space, action, self._case)
        return self._show(self._case, self._step), ended * right - cost, ended, False, {}

    def best(self) -> Any:
        return _answer(self.action_space, self._case)

    def examine(self, policy: Policy) -> dict[str, bool]:
        def is_right(case: int) -> bool:
            policy.reset()
            return _is_right([policy(self._show(case, step)) for step in range(3)][-1], case)

        return {"memory": all(map(is_right, range(_CASES)))}


class _Shown(gymnasium.ObservationWrapper):
    """A probe whose observations have another form."""

    def __init__(self, probe: Any, space: spaces.Space) -> None:
        super().__init__(probe)
        self.observation_space, self.best, self._probe = space, probe.best, probe

    def examine(self, policy: Policy) -> dict[str, bool]:
        def in_this_form(observation: Any) -> Any:
            return policy(self.observation(observation))

        in_this_form.reset = policy.reset  # type: ignore[attr-defined]
        return self._probe.examine(in_this_form)


class AsImages(_Shown):
    """A probe for an agent that needs images. Each is of one colour, so that a shift or a crop keeps it."""

    # A colour for each place of the observation, in which three of the channels are lit.
    _COLOURS = np.array([np.isin(range(7), lit) for lit in itertools.combinations(range(7), 3)])

    def __init__(self, probe: Any, side: int) -> None:
        super().__init__(probe, spaces.Box(0, 255, (side, side, 7), np.uint8))
        self._canvas = np.full((side, side, 1), 255)

    def observation(self, observation: Any) -> np.ndarray:
        colour = observation @ self._COLOURS[: observation.shape[-1]]
        return np.round(colour[..., None, None, :] * self._canvas).astype(np.uint8)


class WithGoals(_Shown):
    """A probe for an agent that needs goals. They are constant, so relabelled steps must teach the same."""

    def __init__(self, probe: Any) -> None:
        goal = spaces.Box(0, 1, (1,))
        parts = {"observation": probe.observation_space, "achieved_goal": goal, "desired_goal": goal}
        super().__init__(probe, spaces.Dict(parts))

    def observation(self, observation: Any) -> dict[str, Any]:
        batch = np.shape(observation)[: -len(self._probe.observation_space.shape)]
        goal = np.zeros((*batch, 1), np.float32)
        return {"observation": observation, "achieved_goal": goal, "desired_goal": goal}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> float:
        return float(info["reward"] - np.abs(achieved_goal - desired_goal).sum())

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"reward": reward}


def demonstrations(make_env: Callable[[], Any], at_random: bool, steps: int = 3000) -> dict[str, Any]:
    """A dataset of the best actions, or of random ones."""
    env, rows = make_env(), []
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        action = env.action_space.sample() if at_random else env.best()
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated, following))
        obs = env.reset()[0] if terminated or truncated else following
    names = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    return dict(zip(names, jax.tree.map(lambda *column: np.array(column), *rows), strict=True))
