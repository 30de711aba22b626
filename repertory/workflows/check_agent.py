"""`repertory check`: trains an agent on probes, which are tiny environments whose best action is known.

Each has `best`, which gives that action, and `examine`, which tests a trained policy for its abilities.
"""

import contextlib
import functools
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from repertory.acting import policy_step
from repertory.core.agent import Agent, datasets, main_source
from repertory.core.errors import SpaceError, UsageError
from repertory.core.sources import Dataset, Replay
from repertory.core.task import NoGoals, Task
from repertory.envs import goals
from repertory.envs.goals import Goals
from repertory.envs.spec import EnvSpec
from repertory.job import agent_lookup
from repertory.runtime import seeds
from repertory.runtime.user_code import as_usage_error
from repertory.settings import settings_file
from repertory.settings.run_settings import RunSettings
from repertory.store.callback import Caller
from repertory.store.saved_policy import LoadedPolicy
from repertory.workflows import training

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


class WithGoals(gymnasium.ObservationWrapper):
    """A probe for an agent that needs goals. They are constant, so relabelled steps must teach the same."""

    def __init__(self, probe: Any) -> None:
        super().__init__(probe)
        goal = spaces.Box(0, 1, (1,))
        parts = {"observation": probe.observation_space, "achieved_goal": goal, "desired_goal": goal}
        self.observation_space, self._probe = spaces.Dict(parts), probe
        self.best = probe.best

    def observation(self, observation: Any) -> dict[str, Any]:
        goal = np.zeros((*np.shape(observation)[:-1], 1), np.float32)
        return {"observation": observation, "achieved_goal": goal, "desired_goal": goal}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> float:
        return float(info["reward"] - np.abs(achieved_goal - desired_goal).sum())

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"reward": reward}

    def examine(self, policy: Policy) -> dict[str, bool]:
        def with_goals(observation: Any) -> Any:
            return policy(self.observation(observation))

        with_goals.reset = policy.reset  # type: ignore[attr-defined]
        return self._probe.examine(with_goals)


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


_UPDATES, _MOST_STEPS = 2_000, 40_000
_HINTS = {
    "immediate reward": "It does not take the action that pays more. Is a sign flipped?",
    "credit over steps": "It takes a small reward now over a large one two steps later. Does it bootstrap?",
    "terminations": "It values what follows a termination. Is the terminal mask missing?",
    "time limits": "It does not value what follows a time limit. Is a truncation treated as terminal?",
    "several action dimensions": "It misses the best action. Are the dimensions summed and sampled apart?",
    "memory": "It forgets what it saw two steps before. Does the loss unroll the memory as acting does?",
}


def _has_memory(agent: Agent, task: Task) -> bool:
    """Whether observations change the policy's carry. Correlated noise, say, is a carry but not a memory."""

    @jax.jit
    def carry_after(obs: Any, key: Any) -> Any:
        params, carry = agent.publish(agent.init(key)), agent.policy.reset(1, key)
        return policy_step.step(
            agent.policy, params, carry, obs, np.ones(1, bool), policy_step.trained_context(True), key
        ).carry

    key = seeds.random_key(0)
    if not jax.tree.leaves(jax.eval_shape(carry_after, task.observation, key)):
        return False
    shifted = jax.tree.map(lambda leaf: leaf + 1, task.observation)
    one, other = (jax.tree.leaves(carry_after(obs, key)) for obs in (task.observation, shifted))
    return not all(map(np.array_equal, one, other))


def _budget(agent: Agent) -> int:
    """The steps to train for, which give an agent about 2,000 updates."""
    source = main_source(agent)[1]
    if isinstance(source, Replay):
        return source.warmup + min(_MOST_STEPS, round(_UPDATES / (source.ratio or 0.125)))
    return _UPDATES if isinstance(source, Dataset) else _MOST_STEPS


class _AgentUnderTest:
    def __init__(self, agent: str, flags: Mapping[str, Any]) -> None:
        self._name, self._flags, self._factory = agent, flags, agent_lookup.find_agent(agent)
        _, self._config = settings_file.apply_layer(
            RunSettings(), agent_lookup.default_config(self._factory), flags
        )
        self._needs_goals = False

    def build(self, probe: gymnasium.Env) -> tuple[Agent, Task] | None:
        """The agent for a probe, with its Task, or None if the agent cannot serve the probe's actions."""
        env = WithGoals(probe) if self._needs_goals else probe
        functions = tuple(goals.find_functions(env))
        task = EnvSpec(None, env.observation_space, env.action_space, 3, goals=Goals(functions)).task()
        try:
            with as_usage_error("Cannot build the agent"):
                agent = agent_lookup.build_agent(self._factory, task, config=self._config)
        except SpaceError:
            return None
        except NoGoals:
            if self._needs_goals:
                raise
            self._needs_goals = True
            return self.build(probe)
        if task.info_keys:
            needs = ", ".join(f"batch.info[{key!r}]" for key in sorted(task.info_keys))
            raise UsageError(f"{self._name} learns from {needs}, which the probes do not give.")
        return agent, task

    def train_on(self, make_probe: Callable[[], Any]) -> dict[str, bool]:
        """Trains the agent on a probe, and says whether it has each ability that the probe tests."""
        built, needs_goals = self.build(make_probe()), self._needs_goals
        assert built is not None

        def make_env() -> Any:
            return WithGoals(make_probe()) if needs_goals else make_probe()

        options: dict[str, Any] = {"steps": _budget(built[0]), "launcher": "inline", **self._flags}
        self.steps, source = options["steps"], main_source(built[0])[1]
        if isinstance(source, Replay) and self.steps <= source.warmup:
            raise UsageError(f"--steps should be well above the agent's warm-up of {source.warmup:,}.")
        options["eval_episodes"] = 10 * (getattr(self._config, "schedule", None) == "plateau")
        if sources := datasets(built[0]).values():
            options["dataset"] = demonstrations(make_env, any(source.rewards for source in sources))

        def make_limited_env() -> gymnasium.Env:
            return gymnasium.wrappers.TimeLimit(make_env(), 3)

        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
            training.train(self._name, make_limited_env, out, None, options, Caller(time.monotonic(), None))
            return make_env().examine(LoadedPolicy(Path(out), sample=False, seed=0, agent=None))


def _verdicts(tested: _AgentUnderTest) -> Iterator[tuple[str, bool | str]]:
    """Each ability, with whether the agent has it, or with the reason that it is not tested."""
    continuous = tested.build(Choices(False)) is None
    if (built := tested.build(Choices(continuous))) is None:
        raise UsageError("The probes have Discrete or Box actions, and this agent serves neither.")
    yield from tested.train_on(functools.partial(Choices, continuous)).items()
    if tested.build(Aim()):
        yield from tested.train_on(Aim).items()
    else:
        yield "several action dimensions", "it takes no Box actions"
    if _has_memory(*built):
        yield from tested.train_on(functools.partial(Recall, continuous)).items()
    else:
        yield "memory", "its policy keeps none"


def check(agent: str, **flags: Any) -> list[str]:
    """Prints a line for each ability, and returns those that fail."""
    failed, tested = [], _AgentUnderTest(agent, flags)
    for ability, verdict in _verdicts(tested):
        if isinstance(verdict, str):
            print(f"skip  {ability}: {verdict}", flush=True)
        else:
            fault = f"FAIL  {ability}, after {tested.steps:,} steps. {_HINTS[ability]}"
            print(f"ok    {ability}" if verdict else fault, flush=True)
            failed += [] if verdict else [ability]
    return failed
