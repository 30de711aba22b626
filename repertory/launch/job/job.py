"""All that a node needs in order to build its part of a run."""

import dataclasses
from pathlib import Path
from typing import Any

import cloudpickle

from repertory.core.agent import Agent, datasets, main_source
from repertory.core.errors import UsageError, one_line
from repertory.core.run.dataset_sampler import Windows
from repertory.core.run.experiment import Experiment
from repertory.core.run.plan import Plan
from repertory.core.task import Task
from repertory.launch.datasets import dataset_files
from repertory.launch.datasets.convert import to_chunk
from repertory.launch.lookup.agent_names import Factory, NoSettings, label
from repertory.launch.lookup.inspect_env import Survey
from repertory.launch.settings.overrides import RunSettings


def build_agent(factory: Factory, task: Task, config: Any) -> Agent:
    agent = factory(task) if isinstance(config, NoSettings) else factory(task, config=config)
    if not isinstance(agent, Agent):
        raise UsageError(f"The agent's factory returned {type(agent).__name__}, not an Agent.")
    return agent


def load_windows(agent: Agent, survey: Survey, run: RunSettings, dataset: Any) -> Windows:
    """Only an offline agent holds any of the data out."""
    sources = datasets(agent)
    needs = {name for name in ("rewards", "terminals") for each in sources.values() if getattr(each, name)}
    with dataset_files.opened(dataset) as columns:
        data = to_chunk(columns, survey, needs)
    return Windows(data, sources, run.seed, run.validation if sources == agent.sources else 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """A run with every setting resolved."""

    agent_name: str | None
    env_name: str | None
    factory: Factory
    config: Any
    env: Survey
    run: RunSettings
    out: Path

    def serialise(self) -> bytes:
        """How a node gets its code, from its own launcher. None of it crosses Reverb or is kept."""
        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            raise UsageError(
                f"The agent or the environment cannot be sent to other processes. {one_line(error)}. "
                "Create such objects inside the factory, or use the inline launcher."
            ) from error

    @property
    def title(self) -> str:
        """For people: "dqn on CartPole-v1"."""
        agent = self.agent_name.rpartition("/")[2] if self.agent_name else label(self.factory)
        if self.env.make_env is None:
            return f"{agent} on a dataset"
        env = self.env_name.rpartition("/")[2] if self.env_name else label(self.env.make_env.source)
        return f"{agent} on {env}"

    def experiment(self) -> Experiment:
        run, task = self.run, self.env.task(has_dataset=self.run.dataset is not None)
        assert run.steps is not None and run.actors is not None and run.envs_per_actor is not None
        agent = build_agent(self.factory, task, self.config)
        _, source = main_source(agent)
        plan = Plan(source=source, steps=run.steps, actors=run.actors, envs_per_actor=run.envs_per_actor)
        return Experiment(
            agent, task, self.env.make_env, plan, run.seed, self.env.stacked, run.devices, run.precision
        )
