"""What earlier releases stored still opens. The fixtures are never made again: a new format adds its own."""

import json
import shutil

import harness
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.store import run_description

FIXTURES = harness.FIXTURES
DQN = FIXTURES / "launchpad-dqn-1"
OBSERVATIONS = np.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("launchpad-dqn-1", marks=pytest.mark.oldest),
        pytest.param("inline-sac-1", marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_with_its_replay_on_any_python(name, tmp_path, capsys):
    out = shutil.copytree(FIXTURES / name, tmp_path / "run")
    before = harness.result(out)
    result = repertory.resume(out, steps=before["env_steps"] + 100, launcher="inline", eval_episodes=0)
    assert "refilled" not in capsys.readouterr().err and result.updates > before["updates"]
    assert harness.final_state(out)[".count"] == result.updates
    harness.assert_never_backwards(out)


def assert_acts_as_it_did(folder, sample):
    policy = repertory.load_policy(folder, sample=sample)
    actions = policy(np.tile(OBSERVATIONS, (500, 1))).reshape(500, 2)
    others = np.mean(actions != [1, 0])
    # Sampling is epsilon-greedy, so one action in 40 is not the greedy one.
    assert 0.01 < others < 0.05 if sample else others == 0


@pytest.mark.oldest
@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("name", ["policy", "best"])
def test_a_policy_acts_as_it_did_from_its_stored_export_alone(name, sample, tmp_path):
    folder = shutil.copytree(DQN / name, tmp_path / name)
    description = json.loads((folder / "policy.json").read_text())
    # Loading rebuilds a built-in agent's policy if the export fails. With no agent named, it cannot.
    (folder / "policy.json").write_text(json.dumps({**description, "agent": None}))
    assert_acts_as_it_did(folder, sample)


@pytest.mark.parametrize(("name", "sample"), [("policy", True), ("best", False)])
def test_a_policy_acts_as_it_did_when_rebuilt_from_its_parameters(name, sample, tmp_path):
    folder = shutil.copytree(DQN / name, tmp_path / name)
    for mode in ("greedy", "sample"):
        (folder / f"{mode}.jaxexport").write_bytes(b"unreadable")
    assert_acts_as_it_did(folder, sample)


def test_a_stored_run_still_scores_well_above_chance(capsys):
    assert cli.main(["eval", str(DQN), "--episodes", "10", "--json"]) == 0
    # The run's own evaluation gave 88. Random actions earn 22, and a constant one 9.
    assert json.loads(capsys.readouterr().out)["mean_return"] > 60


def test_a_policy_with_no_export_acts_as_it_did_given_its_agent():
    policy = repertory.load_policy(FIXTURES / "unexported-policy-3", agent="calling_back:make_agent")
    assert policy(np.arange(16)).tolist() == [0, 1, 2, 2, 2, 1, 1, 1, 2, 1, 0, 2, 2, 3, 2, 0]


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_with_checksums_and_a_curriculum_in_its_checkpoint_goes_on(tmp_path, capsys):
    out = shutil.copytree(FIXTURES / "curriculum-4", tmp_path / "run")
    stored = run_description.read(out)
    assert stored.shortened == {"length": (16, 1)} and "levels.py" in stored.checksums
    # It was killed at level 10, after a checkpoint at level 3.
    assert repertory.resume(out, steps=320, trust=True).env_steps >= 320
    assert set(harness.series(out, "episode_return")) == {3}
    assert "agent.length from 1 to 16" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "value"), [("self_play_pool", 3), ("self_play", False)])
def test_a_games_setting_that_shapes_the_networks_is_refused_by_name(name, value, tmp_path):
    out = shutil.copytree(FIXTURES / "self-play-2", tmp_path / "run")
    with pytest.raises(ValueError, match=f"{name} cannot change on a resume"):
        repertory.resume(out, steps=10**4, trust=True, **{name: value})


def test_a_recording_loads_whole():
    _, experiment, sampler = harness.prepare("bc", None, dataset=FIXTURES / "dataset-1.npz", validation=0)
    assert sampler.updates_per_epoch("dataset") * 128 == 2 * 10
    assert experiment.task.action_space.n == 2


@pytest.mark.slow
@pytest.mark.ci
def test_a_compiled_run_resumes_with_its_environments_and_its_replay(tmp_path, capsys):
    out = shutil.copytree(FIXTURES / "compiled-dqn-2", tmp_path / "run")
    before, said = (
        harness.result(out),
        repertory.resume(out, steps=600, trust=True) and capsys.readouterr().err,
    )
    assert "refilled" not in said and "New episodes" not in said
    assert harness.final_state(out)[".count"] == harness.result(out)["updates"] > before["updates"] > 0


@pytest.mark.slow
@pytest.mark.ci
def test_a_fine_tuning_run_resumes_with_its_trust_region(tmp_path):
    out = shutil.copytree(FIXTURES / "fine-tuning-3", tmp_path / "run")
    before, stored = harness.result(out), harness.final_state(out)
    assert repertory.resume(out, steps=600).updates > before["updates"] > 0
    resumed = harness.final_state(out)
    assert resumed.keys() == stored.keys() and harness.manifest(out)["format"] == 3
    assert resumed[".trust_region.source_score"] == stored[".trust_region.source_score"] > 60
    assert repertory.load_agent(out).q_values(OBSERVATIONS).argmax(1).tolist() == [1, 0]
