"""`repertory check`: trains an agent on the probes, and says which abilities it shows."""

import contextlib
import functools
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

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
from repertory.workflows.probes import Aim, AsImages, Choices, Recall, WithGoals, demonstrations

_UPDATES, _MOST_STEPS = 2_000, 40_000
_IMAGE_SIDES = (8, 36, 84)  # The smallest that the agent takes is the quickest.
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
        self._needs_goals, self._image_side = False, 0

    def choose_observations(self) -> None:
        """The probes show vectors, unless the agent fails on those and not on images."""
        errors = []
        for self._image_side in (0, *_IMAGE_SIDES):
            try:
                if built := self.build(Choices(False)) or self.build(Choices(True)):
                    with as_usage_error("Cannot build the agent"):
                        jax.eval_shape(built[0].init, seeds.random_key(0))
                return
            except UsageError as error:
                errors.append(error)
        raise errors[0]

    def _as_needed(self, probe: Any) -> Any:
        probe = AsImages(probe, self._image_side) if self._image_side else probe
        return WithGoals(probe) if self._needs_goals else probe

    def build(self, probe: gymnasium.Env) -> tuple[Agent, Task] | None:
        """The agent for a probe, with its Task, or None if the agent cannot serve the probe's actions."""
        env = self._as_needed(probe)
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
        built = self.build(make_probe())
        assert built is not None

        def make_env() -> Any:
            return self._as_needed(make_probe())

        options: dict[str, Any] = {"steps": _budget(built[0]), "launcher": "inline", **self._flags}
        if self._image_side:  # No preset for images is to change the settings under test.
            options |= {f"agent.{name}": value for name, value in vars(self._config).items()}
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
    tested.choose_observations()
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
