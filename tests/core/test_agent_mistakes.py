"""Things that an agent's author may do without thinking, none of which may mislead or break a run."""

import dataclasses

import agents
import envs
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pin
import pytest

import repertory
from repertory import cli
from repertory.agents import dqn, sac
from repertory.core import Policy, Report
from repertory.job import agent_lookup
from repertory.workflows import preflight


def test_an_agents_metric_never_replaces_one_of_the_runs_own(tmp_path):
    def agent(task):
        ticker = agents.ticker(task)
        names = ["updates", "env_steps", "seconds", "episode_return", "eval_return", "time/update"]
        report = Report(dict.fromkeys(names, -7.0), error=jnp.ones(4))
        return dataclasses.replace(ticker, update=lambda *given: (ticker.update(*given)[0], report))

    result = repertory.train(agent, envs.Constant, steps=600, launcher="inline", out=tmp_path)
    assert result.updates == harness.final_state(tmp_path)["['count']"]
    assert set(harness.series(tmp_path, "episode_return")) == {1}
    assert harness.last(tmp_path, "agent/updates") == harness.last(tmp_path, "agent/eval_return") == -7
    harness.assert_never_backwards(tmp_path)


def test_rank_has_one_value_for_each_env_wherever_a_policy_acts(tmp_path):
    def agent(task):
        def act(params, carry, obs, context, key):
            assert context.rank.shape == (len(obs),)
            return jnp.zeros(len(obs), int), carry, jnp.full(len(obs), params)

        return dataclasses.replace(agents.ticker(task), policy=Policy(act))

    assert repertory.train(agent, envs.Constant, steps=300, launcher="inline", out=tmp_path).eval_return == 1


def test_a_network_called_by_a_wrong_name_is_refused_before_the_launch():
    def loss(config, net, target, batch, key):
        assert not hasattr(net, "critic")
        return net.qq(batch.obs), Report()

    with pytest.raises(ValueError, match=r"no network 'qq' here\. Did you mean 'q'"):
        harness.prepare(lambda task: dqn.make_agent(task, loss=loss), envs.Constant)


def test_what_a_factory_draws_from_the_global_generator_is_the_same_in_every_node():
    drawn = []
    job = harness.prepare(
        lambda task: drawn.append(np.random.rand()) or agents.ticker(task), envs.Constant
    ).job
    job.agent()
    assert len(drawn) == 2 and len(set(drawn)) == 1


@pytest.mark.slow
def test_sacs_alpha_can_have_an_optimiser_of_its_own(tmp_path):
    def agent(task):
        config = sac.Config(hidden=(4,), warmup=20, batch=4)
        return sac.make_agent(task, config, optimiser=optax.adam(0.01), alpha_optimiser=optax.sgd(0.0))

    repertory.train(agent, envs.Aim, steps=300, launcher="inline", eval_episodes=0, out=tmp_path)
    assert set(harness.series(tmp_path, "alpha/value")) == {1}
    assert len(set(harness.series(tmp_path, "actor/weight_norm"))) > 1


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.slow
@pytest.mark.parametrize("name", pin.RUNS)
def test_every_agents_policy_and_update_can_be_traced_with_64_bit_jax(name, x64, tmp_path):
    """Given a factory and not a name, the checks before a run trace both."""
    agent, env, config = pin.RUNS[name]
    agent = agent_lookup.find_agent(agent)
    layers = [({"launcher": "inline", **{f"agent.{key}": config[key] for key in config}}, "")]
    built = preflight.prepare(
        agent, env, tmp_path, layers, print, pin.options(name).get("dataset")
    ).experiment
    assert built.task.observation.dtype == np.float32, "what the actors store stays narrow"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "launcher"), [("gail", "inline"), ("ppo", "processes")])
def test_a_script_that_turns_on_64_bits_trains_and_its_policy_acts_without_them(
    name, launcher, x64, tmp_path
):
    options = {**pin.options(name), "launcher": launcher, "actors": 1, "eval_episodes": 1}
    assert repertory.train(**options, out=tmp_path).updates > 0
    for enabled in (True, False):
        jax.config.update("jax_enable_x64", enabled)
        policy = repertory.load_policy(tmp_path)
        assert policy(policy.observation_space.sample()) in policy.action_space
    assert cli.main(["eval", str(tmp_path), "--episodes", "1"]) == 0
