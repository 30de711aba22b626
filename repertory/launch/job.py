"""All that a node needs in order to build its part of a run."""

import dataclasses
from pathlib import Path
from typing import Any

from gymnasium import spaces

from repertory.core.agent import Agent, experience_source
from repertory.core.environments import EnvMaker
from repertory.core.errors import UsageError
from repertory.core.experiment import Experiment
from repertory.core.plan import Plan
from repertory.core.spaces import Actions, Observations
from repertory.core.task import Task
from repertory.launch.lookup import Factory, NoSettings
from repertory.launch.settings import RunSettings


def task_of(observation_space: spaces.Space, action_space: spaces.Space) -> Task:
    return Task(
        observation_space=Observations(observation_space).seen, action_space=Actions(action_space).seen
    )


def build_agent(factory: Factory, task: Task, config: Any) -> Agent:
    agent = factory(task) if isinstance(config, NoSettings) else factory(task, config=config)
    if not isinstance(agent, Agent):
        raise UsageError(f"The agent's factory returned {type(agent).__name__}, not an Agent.")
    return agent


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """A run with every setting resolved. The spaces are the environment's own."""

    agent_name: str | None
    env_name: str | None
    factory: Factory
    config: Any
    make_env: EnvMaker
    observation_space: spaces.Space
    action_space: spaces.Space
    run: RunSettings
    out: Path

    @property
    def title(self) -> str:
        """For people: "dqn on CartPole-v1"."""
        agent, env = (name.rpartition("/")[2] if name else None for name in (self.agent_name, self.env_name))
        return f"{agent or 'agent'} on {env or 'env'}"

    def experiment(self) -> Experiment:
        run, task = self.run, task_of(self.observation_space, self.action_space)
        assert run.actors is not None and run.envs_per_actor is not None
        agent = build_agent(self.factory, task, self.config)
        _, source = experience_source(agent)
        plan = Plan(source=source, steps=run.steps, actors=run.actors, envs_per_actor=run.envs_per_actor)
        return Experiment(agent, task, self.make_env, plan, run.seed)
