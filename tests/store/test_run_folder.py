"""When a new run may take a folder that another has used."""

import functools
import shutil

import agents
import envs
import harness
import pytest

import repertory
from repertory.runtime import file_io

QUICK = {"steps": 400, "launcher": "inline", "eval_episodes": 0, "max_restarts": 0}


class Broken(envs.Constant):
    def step(self, action):
        raise KeyError("the simulator broke")


def test_a_run_that_failed_before_its_first_step_leaves_its_folder_to_the_next(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(repertory.RunFailed, match="the simulator broke"):
        repertory.train(agents.ticker, Broken, out=tmp_path, **QUICK)
    assert harness.result(tmp_path)["status"] == "failed"
    result = repertory.train(agents.ticker, envs.Constant, out=tmp_path, seed=1, **QUICK)
    assert result.status == "finished" and (tmp_path / "notes.txt").read_text() == "mine"
    assert [each.name for each in harness.checkpoints(tmp_path)] == ["000001"]
    harness.assert_never_backwards(tmp_path)


@pytest.mark.parametrize(
    "deleted", [(), ("metrics.jsonl", "result.json"), ("metrics.jsonl", "result.json", "checkpoints")]
)
def test_a_run_that_has_anything_to_lose_keeps_its_folder(deleted, tmp_path):
    with pytest.raises(repertory.RunFailed):  # It fails in its warm-up, with steps saved and no update made.
        repertory.train(
            agents.ticker, functools.partial(envs.Faulty), out=tmp_path, envs_per_actor=2, **QUICK
        )
    assert harness.manifest(tmp_path)["env_steps"] > 0 == harness.manifest(tmp_path)["updates"]
    for name in deleted:
        (shutil.rmtree if name == "checkpoints" else type(tmp_path).unlink)(tmp_path / name)
    with pytest.raises(ValueError, match="already holds a run"):
        repertory.train(agents.ticker, envs.Constant, out=tmp_path, **QUICK)


def test_no_file_is_written_through_a_link_that_someone_left_in_a_folder(tmp_path):
    (tmp_path / "script").write_text("mine")
    (tmp_path / ".report.html.partial").symlink_to(tmp_path / "script")
    file_io.write(tmp_path / "report.html", b"theirs")
    assert [(tmp_path / name).read_text() for name in ("script", "report.html")] == ["mine", "theirs"]
