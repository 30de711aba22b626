"""Each step's `info` in the loss. `test_conformance.py` has it under every launcher."""

import functools

import harness
import numpy as np
import pytest
import robots
from gymnasium.vector import AutoresetMode

from repertory import cli
from repertory.agents import bc, ppo
from repertory.core import Report, real_mean

ENV = f"{robots.__file__}:Costly"


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_batchs_info_stays_with_its_step_in_every_mode(mode, tmp_path):
    robots.train(robots.auditor, functools.partial(robots.costly_batch, mode=mode), tmp_path, steps=200)
    assert set(harness.series(tmp_path, "error")) == {0} and harness.last(tmp_path, "cost") > 0.2


@pytest.mark.parametrize(
    ("env", "key", "message"),
    [
        (ENV, "costs", "2,000 random steps.*Did you mean 'cost'"),
        (ENV, "word", r"no number or array as info\['word'\]"),
        (robots.JaxCostly, "costs", "The environment gives no number.*Did you mean 'cost'"),
    ],
)
def test_a_key_that_never_appears_is_refused(env, key, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare(harness.TICKER, env, keep_info=key)


def test_ppos_loss_gets_it_with_the_context(tmp_path):
    def loss(config, net, target, batch, key, context):
        error = real_mean(abs(batch.info["cost"] - batch.action), batch.weight)
        return ppo.clipped_loss(config, net, target, batch, key)[0], Report(
            {"e": error, "p": context.progress}
        )

    agent = functools.partial(ppo.make_agent, loss=loss)
    robots.train(agent, ENV, tmp_path, steps=640, keep_info="cost", **harness.SMALL, **{"agent.length": 16})
    assert set(harness.series(tmp_path, "actor_critic/e")) == {0}
    assert harness.last(tmp_path, "actor_critic/p") > 0.5


@pytest.mark.slow
def test_a_recording_keeps_it_for_an_offline_loss(tmp_path):
    def loss(config, net, target, batch, key):
        error = abs((batch.info["clock"][..., 0] - 1) % 2 - batch.action).mean()
        return bc.cloning_loss(config, net, target, batch, key)[0], Report({"e": error})

    run, data, offline = tmp_path / "run", tmp_path / "data.npz", tmp_path / "offline"
    robots.train(robots.auditor, ENV, run, steps=56)
    assert cli.main(["record", str(run), "--episodes", "8", "--out", str(data)]) == 0
    assert np.load(data)["infos/bonus"].tolist() == [0, 0, 0, 0, 7] * 8
    agent = functools.partial(bc.make_agent, loss=loss)
    robots.train(agent, None, offline, dataset=data, steps=32, keep_info="clock", **harness.SMALL)
    assert set(harness.series(offline, "actor/e")) == {0}
    with pytest.raises(ValueError, match="infos/clocks"):
        harness.prepare(agent, None, dataset=data, keep_info="clocks")


@pytest.mark.slow
def test_the_lagrangian_example_keeps_to_its_limit(tmp_path):
    """The reward is the cost, so plain PPO would take the cost to 1."""
    file = harness.ROOT / "examples/ppo_lagrangian.py"
    agent = {"cost_key": "cost", "cost_limit": 0.3, "multiplier_rate": 0.3, "length": 32, "hidden": [16]}
    robots.train(f"{file}:make_agent", ENV, tmp_path, steps=60_000, config={"agent": agent})
    assert np.mean(harness.series(tmp_path, "cost")[20:]) == pytest.approx(0.3, abs=0.1)
    assert len(file.read_text().splitlines()) < 40
