"""Builds a run's whole Agent from a factory: one for each group of a game's agents, and what joins them."""

from typing import Any, NamedTuple

from repertory.core import normalise
from repertory.core.agent import Agent, datasets
from repertory.core.errors import SpaceError, UsageError
from repertory.core.task import NoGoals
from repertory.envs.spec import EnvSpec
from repertory.job import multi_agent
from repertory.job.agent_lookup import build_agent
from repertory.runtime.user_code import Factory


class Built(NamedTuple):
    """`groups` has the Agent that the factory made for each group. It is empty if there is only one agent."""

    whole: Agent
    groups: dict[str, Agent]


def _one(factory: Factory, config: Any, env: EnvSpec, has_dataset: bool, add_normaliser: bool) -> Agent:
    task = env.task(has_dataset)
    agent = build_agent(factory, task, config=config)
    needs_one = add_normaliser and not normalise.has_observation_statistics(agent)
    return normalise.normalise_observations(agent, task) if needs_one else agent


def build(factory: Factory, config: Any, env: EnvSpec, has_dataset: bool, add_normaliser: bool) -> Built:
    if env.roster is None:
        return Built(_one(factory, config, env, has_dataset, add_normaliser), {})
    groups = {}
    for group in env.roster.groups:
        try:
            groups[group] = _one(factory, config, env.of_group(group), has_dataset, add_normaliser)
        except NoGoals as error:
            raise UsageError("Hindsight, as in +her, cannot serve a game of several agents.") from error
        except SpaceError as error:
            raise SpaceError(f"for the group {group!r}, {error}") from error
        if has_dataset or datasets(groups[group]):
            raise UsageError(
                "An agent that learns from a dataset cannot serve a game of several agents, since a dataset "
                "does not say whose its steps are."
            )
    whole = multi_agent.combine(groups, env.roster) if len(groups) > 1 else next(iter(groups.values()))
    return Built(multi_agent.with_pool(whole, env.roster.pool) if env.roster.pool else whole, groups)
