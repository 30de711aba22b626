"""A round that is larger than the budget shrinks, unless the user has given its size."""

import dataclasses

import agents
import envs
import harness
import jax_envs
import pytest

import repertory
from repertory.agents import flash_sac, ppo
from repertory.core import Queue
from repertory.envs.adapters import LibraryFactory
from repertory.job import resolve
from repertory.store import run_folder
from repertory.workflows.sweeps import batches


@dataclasses.dataclass(frozen=True)
class Sizes:
    unrelated: int = 50
    horizon: int = 50


def many_rollouts(task, config=ppo.Config(rollouts=2048, length=24, minibatch=4096)):
    return ppo.make_agent(task, config)


def own_names(task, config=Sizes()):
    sources = {"experience": Queue(length=config.horizon, batch=4)}
    return dataclasses.replace(agents.ticker(task), sources=sources)


@pytest.mark.parametrize(
    ("agent", "settings", "shortened"),
    [
        ("ppo", {"steps": 2048}, {}),
        ("ppo", {"envs_per_actor": 2048, "launcher": "compiled"}, {"length": (256, 4)}),
        ("ppo", {"envs_per_actor": 2048, "agent.memory": "lstm"}, {"length": (256, 16)}),
        ("ppo", {"steps": 5}, {"length": (256, 1), "rollouts": (8, 1)}),
        ("ppo", {"steps": 500, "agent.length": 256}, {"rollouts": (8, 1)}),
        ("impala", {"steps": 5000, "actors": 4, "envs_per_actor": 100}, {"length": (16, 1)}),
        ("reinforce", {"steps": 100}, {}),
        ("dqn", {"steps": 10_000, "envs_per_actor": 1000}, {"pack": (16, 1)}),
        (own_names, {"steps": 160}, {"horizon": (50, 4)}),
    ],
)
def test_a_default_size_shrinks_to_fit_and_the_run_says_so(agent, settings, shortened):
    said = []
    job, experiment, _ = harness.prepare(agent, jax_envs.Delayed, said.append, **settings)
    assert job.shortened == shortened and any("the budget is" in each for each in said) == bool(shortened)
    assert all(getattr(job.config, name) == value for name, (_, value) in shortened.items())
    if experiment.plan.synchronous and not experiment.plan.whole_episodes:
        assert experiment.plan.batch * experiment.plan.advance <= job.run.steps


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        ("ppo", {"envs_per_actor": 2048, "agent.length": 256}, "2,048 rollouts would take 524,288 steps"),
        ("ppo", {"envs_per_actor": 2048, "steps": 2000}, "2,048 steps, and the run's budget is 2,000"),
        ("ppo", {"agent.length": 100, "steps": 99}, "would take 100 steps"),
        ("dqn", {"envs_per_actor": 1000, "agent.pack": 16, "steps": 10_000}, "would take 16,000 steps"),
        (agents.ticker, {"agent.source": "rounds", "steps": 79}, "80 steps.*your agent's factory"),
    ],
)
def test_sizes_that_the_user_gave_and_that_cannot_fit_are_refused(agent, settings, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(agent, envs.Constant, **settings)


@pytest.mark.slow
@pytest.mark.ci
def test_a_length_that_shrank_grows_back_with_the_budget_in_a_resume_or_a_sweep(tmp_path):
    result = repertory.train(
        own_names, envs.Paced, steps=160, launcher="inline", eval_episodes=0, out=tmp_path
    )
    assert 160 <= result.env_steps < 176 and run_folder.settings(tmp_path)["agent"]["horizon"] == 4
    longer = harness.prepare(own_names, envs.Paced, steps=400, eval_episodes=0).job
    changes = batches.check_same_experiment(dataclasses.replace(longer, out=tmp_path), None)
    assert "agent.horizon from 4 to 50" in changes
    assert repertory.resume(result, steps=360).updates <= result.updates + 2
    assert run_folder.settings(tmp_path)["agent"]["horizon"] == 50


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"envs": 32}, (32, 256, 128)),
        ({"envs": 4096, "steps": 10**6}, (4096, 24, 1562)),
        ({"envs": 4096}, (4096, 32, 2048)),
        ({"envs": 4096, "agent.length": 64, "agent.minibatch": 512}, (4096, 64, 512)),
    ],
)
def test_more_environments_get_shorter_rollouts_and_larger_minibatches(settings, sizes):
    settings = {"steps": 10**7, "launcher": "compiled", **settings}
    config = harness.prepare("ppo", "gymnax/CartPole-v1", **settings).job.config
    assert (config.rollouts, config.length, config.minibatch) == sizes


@pytest.mark.parametrize(
    ("settings", "count"), [({}, 1024), ({"steps": 10_000}, 40), ({"actors": 3}, 1023), ({"envs": 5}, 5)]
)
def test_a_presets_environments_give_way_to_the_budget_and_the_actors(settings, count):
    source = LibraryFactory("brax/ant")
    assert resolve.apply_settings(flash_sac.make_agent, source, [(settings, "")])[0].envs == count


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"steps": 400_000}, (256, 512)),
        ({"steps": 10**8}, (2048, 4096)),
        ({"agent.rollouts": 2048}, (2048, 4096)),
    ],
)
def test_thousands_of_rollouts_give_way_to_a_small_budget(settings, sizes):
    config = harness.prepare(many_rollouts, jax_envs.Delayed, **settings).job.config
    assert (config.rollouts, config.minibatch) == sizes
