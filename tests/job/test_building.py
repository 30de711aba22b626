"""An agent's factory is called once, and says what it needs through its Task."""

import functools

import awkward_envs
import games
import harness
import pytest
from gymnasium import spaces

from repertory.agents import awr, dqn, gail, mappo, ppo
from repertory.core import networks
from repertory.job.agent_lookup import WithAddOn

HIDDEN = functools.partial(games.Hidden, True)


def counted(module, calls):
    def make_agent(task, config=module.Config()):  # noqa: B008
        calls.append(task)
        return module.make_agent(task, config)

    return make_agent


def test_asking_for_a_games_state_takes_one_call():
    job = harness.prepare(counted(mappo, calls := []), HIDDEN, groups="spaces").job
    assert len(calls) == len(job.env.roster.groups)
    assert all(
        "critic_only" in job.env.of_group(each).observation_space.spaces for each in job.env.roster.groups
    )


def test_asking_for_all_combinations_takes_one_call():
    env = functools.partial(awkward_envs.TwoChoices, "tuple")
    experiment = harness.experiment(counted(dqn, calls := []), env)
    assert len(calls) == 1 and experiment.task.action_space.n == 6


def test_an_add_on_that_takes_the_dataset_takes_one_call():
    factory = WithAddOn(counted(awr, calls := []), gail.add_on, "gail")
    experiment = harness.experiment(factory, "CartPole-v1", dataset=harness.FIXTURES / "dataset-1.npz")
    assert len(calls) == 1 and not experiment.plan.offline


def test_a_space_that_was_read_before_the_state_was_asked_for_is_refused():
    def reads_too_soon(task):
        space = task.observation_space
        task.require_state()

        def network(obs):
            own, _ = networks.split_state(space, obs)
            return networks.action_distribution(task.action_space, own), own[:, 0]

        return ppo.make_agent(task, network=network)

    with pytest.raises(ValueError, match=r"before you read task\.observation_space"):
        harness.prepare(reads_too_soon, HIDDEN)


def test_an_add_on_cannot_change_the_spaces_under_its_agent():
    def wants_discrete(agent, task):
        task.require_actions(spaces.Discrete)
        return agent

    with pytest.raises(ValueError, match="asks for other spaces"):
        harness.prepare(
            WithAddOn(ppo.make_agent, wants_discrete, "mine"),
            functools.partial(awkward_envs.TwoChoices, "tuple"),
        )
