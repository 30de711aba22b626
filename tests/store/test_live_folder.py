"""A user renames or deletes a run's folder while the run is going."""

import shutil
import signal
import sys

import agents
import envs
import harness
import pytest

import repertory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can follow a folder")


def once_learning(action):
    done = []

    def callback(row):
        if row["updates"] and not done:
            done.append(action())

    return callback


@pytest.mark.parametrize("launcher", ["inline", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_renamed_run_stays_whole_and_leaves_its_old_name_alone(launcher, tmp_path):
    old, new = tmp_path / "runs/old", tmp_path / "new"

    def rename():
        old.rename(new)
        old.mkdir()  # As for the next run under that name.

    options = {"steps": 3000, "actors": 1, "checkpoint_every": 0.2, "launcher": launcher}
    result = repertory.train(agents.ticker, envs.Constant, callback=once_learning(rename), out=old, **options)
    assert (result.out, result.status) == (new, "finished") and not list(old.iterdir())
    assert harness.final_state(new)["['count']"] == harness.last(new, "updates") == result.updates
    assert (harness.checkpoints(new)[-1] / "replay").exists() and (new / "report.html").exists()
    assert repertory.load_policy(new)([1]) == 0


@pytest.mark.slow
def test_a_learner_that_restarts_after_a_rename_finds_its_checkpoint(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    words = ["train", harness.TICKER, f"{envs.__file__}:Paced", "--steps", "1e8", "--checkpoint-every", 0.5]
    with harness.background(*words, "--launcher", "processes", "--actors", 1, "--out", old) as run:
        harness.wait_until(lambda: harness.is_learning(old) and harness.checkpoints(old))
        old.rename(new)
        harness.signal_and_await_replacement(new, "learner", signal.SIGKILL)
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
        said = run.stderr.read()
    assert f"See {new}/logs/learner-0.log" in said and "Going on from checkpoint" in said
    assert harness.final_state(new)["['count']"] == harness.last(new, "updates") and not old.exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sweep", "tune"])
def test_a_renamed_sweep_or_study_goes_on_under_its_new_name(command, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    options = {
        "steps": 1000,
        "launcher": "inline",
        "out": old,
        "callback": once_learning(lambda: old.rename(new)),
    }
    if command == "sweep":
        results = repertory.sweep(harness.TICKER, "CartPole-v1", seeds=2, **options)
        assert [each.out for each in results] == [new / "seed=0", new / "seed=1"]
    else:
        best = repertory.tune(harness.TICKER, "CartPole-v1", trials=2, search="agent.gain=0:1", **options)
        assert best == new / "best.toml" and best.exists()
    statuses = [harness.result(each.parent)["status"] for each in new.glob("*/run.json")]
    assert statuses == ["finished"] * 2 and not old.exists()


def test_a_run_whose_folder_is_deleted_ends_at_once_and_says_so(tmp_path):
    out = tmp_path / "run"
    options = {"steps": 10**8, "launcher": "inline", "callback": once_learning(lambda: shutil.rmtree(out))}
    with pytest.raises(repertory.RunFailed, match=f"The run folder {out} has been deleted"):
        repertory.train(agents.ticker, envs.Constant, out=out, **options)
    assert not out.exists()
