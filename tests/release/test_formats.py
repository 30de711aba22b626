"""What earlier releases stored still opens. The fixtures are never made again: a new format adds its own."""

import shutil

import harness
import numpy as np
import pytest

import repertory
from repertory.launch import cli

FIXTURES = harness.FIXTURES
OBSERVATIONS = np.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])


@pytest.mark.parametrize("name", ["launchpad-dqn-1", pytest.param("inline-sac-1", marks=pytest.mark.slow)])
def test_a_run_resumes_with_its_replay_on_any_python(name, tmp_path, capsys):
    out = shutil.copytree(FIXTURES / name, tmp_path / "run")
    before = harness.result(out)
    result = repertory.resume(out, steps=before["env_steps"] + 100, launcher="inline", eval_episodes=0)
    assert "refilled" not in capsys.readouterr().err and result.updates > before["updates"]
    assert harness.final_state(out)[".count"] == result.updates
    harness.assert_never_backwards(out)


@pytest.mark.parametrize("folder", ["policy", "best"])
def test_a_policy_acts_as_it_did(folder):
    assert repertory.load_policy(FIXTURES / "launchpad-dqn-1" / folder)(OBSERVATIONS).tolist() == [1, 0]
    assert cli.main(["eval", str(FIXTURES / "launchpad-dqn-1"), "--episodes", "1"]) == 0


def test_a_recording_loads_whole():
    _, experiment, sampler = harness.prepare("bc", None, dataset=FIXTURES / "dataset-1.npz", validation=0)
    assert sampler.updates_per_epoch("dataset") * 128 == 2 * 10
    assert experiment.task.action_space.n == 2
