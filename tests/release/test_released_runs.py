"""A tiny run of every agent and add-on, as a release stored it. Its arrays are keyed by names in the code."""

import functools
import json
import shutil

import harness
import numpy as np
import pin
import pytest

import repertory
from repertory.agents import ppo
from repertory.job import resolve
from repertory.store.run_description import RunDescription
from repertory.workflows import resuming

RELEASE = harness.FIXTURES / "release-0.1.0"


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", pin.RUNS)
def test_a_stored_run_goes_on_from_its_own_state_and_replay(name, tmp_path, capsys):
    out = shutil.copytree(RELEASE / "runs" / name, tmp_path / "run")
    before, stored = harness.result(out), harness.final_state(out)
    result = repertory.resume(out, steps=400)
    said = capsys.readouterr().err
    assert "Going on from checkpoint 000001" in said and "refilled" not in said
    assert result.status == "finished" and result.updates > before["updates"] > 0
    resumed = harness.final_state(out)
    assert resumed.keys() == stored.keys()
    counts = [key for key in stored if key.endswith(".count") and ".optimisers" not in key]
    gained = result.updates / before["updates"]
    assert counts and all(resumed[key] == pytest.approx(gained * stored[key]) for key in counts)


@pytest.mark.slow
def test_a_run_keeps_a_default_that_has_changed_since(tmp_path):
    out = shutil.copytree(RELEASE / "runs/ppo", tmp_path / "run")
    text = (out / "config.toml").read_text()
    assert "learning_rate = 0.001\n" in text and ppo.Config().learning_rate != 0.001
    (out / "config.toml").write_text(
        text.replace("learning_rate = 0.001\n", "")
    )  # The checkpoint has it too.
    repertory.resume(out, steps=400)
    assert "learning_rate = 0.001\n" in (out / "config.toml").read_text()


@pytest.mark.parametrize(("has_config", "notices"), [(False, 1), (True, 0)])
def test_a_factory_that_stored_no_settings_is_told_of_ppos_new_defaults(has_config, notices, capsys):
    agent = functools.partial(ppo.make_agent) if has_config else lambda task: ppo.make_agent(task)
    job = resolve.resolve(agent, "CartPole-v1", RELEASE, [])
    for version in (1, 2):
        description = RunDescription.from_json({"format": version, "agent": None, "env": None}, "run.json")
        resuming._mention_changed_defaults(job, description)
    assert capsys.readouterr().err.count("PPO's defaults have changed") == notices


@pytest.mark.parametrize("name", pin.RUNS)
def test_a_stored_policy_takes_the_actions_that_it_took(name):
    stored = json.loads((RELEASE / "actions.json").read_text())[name]
    policy = repertory.load_policy(RELEASE / "runs" / name)
    np.testing.assert_allclose(
        [policy(each) for each in stored["observations"]], stored["actions"], atol=1e-4
    )
