"""`load_agent` on tasks whose values are known."""

import dataclasses
import json

import envs
import harness
import levels
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.agents import sac
from repertory.workflows import check_agent

DQN = harness.FIXTURES / "launchpad-dqn-1"
RELEASED = harness.FIXTURES / "release-0.1.0/runs"
OBSERVATIONS = np.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])


def trained(agent, env, out, **settings):
    return repertory.load_agent(
        repertory.train(agent, env, out=out, launcher="inline", eval_episodes=0, **settings).out
    )


def test_a_released_dqn_shows_the_values_that_it_acts_by(capsys):
    agent = repertory.load_agent(DQN)
    q = agent.q_values(OBSERVATIONS)
    assert q.argmax(1).tolist() == [1, 0] and (q > 1).all()
    np.testing.assert_allclose(agent.values(OBSERVATIONS), q.max(1))
    np.testing.assert_allclose(agent.q_values(OBSERVATIONS[0], 0), q[0, 0], rtol=1e-5)
    with pytest.raises(ValueError, match="acts by its Q-values"):
        agent.action_probabilities(OBSERVATIONS)
    with pytest.raises(ValueError, match="outside Discrete"):
        agent.q_values(OBSERVATIONS[0], 2)
    assert cli.main(["inspect", str(DQN), "--observation", json.dumps(OBSERVATIONS.tolist())]) == 0
    assert json.loads(capsys.readouterr().out) == {"q_values": q.tolist(), "values": q.max(1).tolist()}
    assert cli.main(["inspect", str(DQN), "--observation", "[1]"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bootstrapped-dqn", "rnd"])
def test_a_released_agents_best_q_value_is_that_of_its_action(name):
    observations = np.random.default_rng(0).normal(size=(100, 4))
    actions = repertory.load_policy(RELEASED / name)(observations)
    assert repertory.load_agent(RELEASED / name).q_values(observations).argmax(1).tolist() == actions.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddpg", "mpo", "sac"])
def test_a_released_critic_values_the_policys_action_unless_given_another(name):
    agent, observations = repertory.load_agent(RELEASED / name), np.random.default_rng(0).normal(size=(20, 3))
    actions = repertory.load_policy(RELEASED / name)(observations)
    np.testing.assert_allclose(agent.q_values(observations), agent.q_values(observations, actions), atol=1e-4)
    assert not np.allclose(agent.q_values(observations), agent.q_values(observations, -actions), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["r2d2", "pqn"])
def test_q_values_are_those_of_the_task_and_a_forbidden_action_has_none(name, tmp_path):
    """On the last step of Masked, action n pays n. These two agents learn values in other units."""
    own = {"pqn": {"steps": 40_000, "agent.reward_scale": 0.5}}
    agent = trained(name, envs.Masked, tmp_path, **{"steps": 8000, "agent.hidden": 32} | own.get(name, {}))
    q = agent.q_values([0, 1], mask=[[1, 0, 1]] * 2, episode=True)[1]
    assert q[1] == -np.inf and q[2] == pytest.approx(2, abs=0.25)


@pytest.mark.slow
def test_ppos_values_are_in_the_units_of_rewards_and_its_probabilities_are_its_policys(tmp_path):
    settings = {"agent.length": 32, "agent.learning_rate": 0.01, "agent.discount": 1, "steps": 4000}
    agent = trained("ppo", levels.Levels, tmp_path, env_kwargs={"level": 50}, **settings)
    assert agent.values([1.0]) == pytest.approx(50, rel=0.1)
    sampled = repertory.load_policy(tmp_path, sample=True)(np.ones((4000, 1)))
    assert agent.action_probabilities([1.0]) == pytest.approx([1 - sampled.mean(), sampled.mean()], abs=0.03)
    with pytest.raises(ValueError, match="has no Q-values"):
        agent.q_values([1.0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flash-sac", "iql", "td3"])
def test_a_critic_values_actions_in_the_environments_own_units(name, tmp_path):
    settings = {"agent.hidden": [64, 64], "agent.learning_rate": 3e-3, "agent.batch": 64}
    if name == "flash-sac":
        settings = {f"agent.{key}": value for key, value in harness.QUICK_FLASH_SAC.items()}
    if name in harness.OFFLINE:
        settings["dataset"] = check_agent.demonstrations(check_agent.Aim, at_random=True)
    agent = trained(name, check_agent.Aim, tmp_path, steps=3000, **settings)
    # The first action is the best, and the second misses it by half of the radius in two dimensions.
    q = agent.q_values(np.eye(2)[[0, 0]], [[0.25, 5, 2], [0.5, 0, 2]])
    assert q == pytest.approx([0, -0.5], abs=0.2)
    with pytest.raises(ValueError, match="no action probabilities"):
        agent.action_probabilities([1, 0])


@pytest.mark.slow
def test_an_episode_is_remembered(tmp_path):
    settings = {"agent.memory": "lstm", "agent.length": 32, "agent.learning_rate": 3e-3, "steps": 15_000}
    agent = trained("ppo", envs.Memory, tmp_path, **settings)
    remembered = [agent.action_probabilities([[sign], [0], [0]], episode=True)[2, 1] for sign in (-1, 1)]
    apart = [agent.action_probabilities([[sign], [0], [0]])[2, 1] for sign in (-1, 1)]
    assert remembered == pytest.approx([0, 1], abs=0.2) and apart[0] == apart[1]


@pytest.mark.slow
def test_a_custom_agent_needs_its_code_and_the_best_policy_has_no_critic(tmp_path):
    factory = f"{harness.SUPPORT / 'agents.py'}:renamed_sac"
    repertory.train(factory, envs.Aim, out=tmp_path, launcher="inline", steps=1, **harness.SMALL)
    with pytest.raises(ValueError, match="pass its agent"):
        repertory.load_agent(tmp_path)
    assert np.isfinite(repertory.load_agent(tmp_path, agent=factory).values([100.0]))
    with pytest.raises(ValueError, match="Only a run's last policy"):
        repertory.load_agent(tmp_path / "best", agent=factory).q_values([100.0])

    def edited(task, config=sac.Config()):  # noqa: B008
        return sac.make_agent(task, dataclasses.replace(config, activation="tanh"))

    with pytest.raises(ValueError, match="Has the agent's code changed"):
        repertory.load_agent(tmp_path, agent=edited)
