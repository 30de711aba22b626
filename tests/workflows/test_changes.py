"""A resume or a sweep after the code, the data or the task has changed, and what a run says of its scores."""

import dataclasses
import json
import shutil
import sys

import agents
import envs
import harness
import numpy as np
import pytest
import tomlkit

import repertory
from repertory.job import checksums, resolve
from repertory.runtime import file_io
from repertory.store import run_description, run_folder
from repertory.workflows import changes
from repertory.workflows.sweeps import batches

QUICK = {"agent.source": "rounds", "steps": 160, "eval_episodes": 1, "launcher": "inline"}
FILES = {
    "my_env.py": "import levels\ndef make(level=5, **files): return levels.Levels(level)\n",
    "my_agent.py": "from agents import ticker as make\ndef later():\n    from my_parts.losses import loss\n",
    "my_parts/losses.py": "from . import maths\nloss = None\n",
    "my_parts/maths.py": "",
    "unused.py": "",
    "robot.xml": "",
    "episodes.csv": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's files. Returns the names of the agent and the environment in them."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_parts").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    yield f"{tmp_path}/my_agent.py:make", f"{tmp_path}/my_env.py:make"
    for name in ("my_agent", "my_env"):
        sys.modules.pop(name, None)


def edit(file):
    file.write_bytes(file.read_bytes() + b"\n")


def last_resume(out):
    return list(file_io.read_json_lines(out / "history.jsonl"))[-1]


def best(out, name="best"):
    return json.loads((out / name / "score.json").read_text())["eval_return"]


def test_the_files_that_a_job_reads_are_found_through_imports_and_arguments(project, tmp_path):
    np.savez(tmp_path / "data.npz", observations=np.ones((2, 1)))
    kwargs = {"model": str(tmp_path / "robot.xml"), "log_file": str(tmp_path / "episodes.csv")}
    job = resolve.resolve(
        *project, tmp_path, [({"env_kwargs": kwargs, "dataset": tmp_path / "data.npz"}, "")]
    )
    found = run_description.checksums_of(job, None, has_arrays=False, is_resume=False)
    assert {each.file.name: each.affects_scores for each in found if tmp_path in each.file.parents} == {
        **dict.fromkeys(["my_env.py", "robot.xml"], True),
        **dict.fromkeys(["my_agent.py", "losses.py", "maths.py", "data.npz"], False),
    }
    assert all(each.file.parent == harness.SUPPORT for each in found if tmp_path not in each.file.parents)
    (tmp_path / "my_env.py").write_text(FILES["my_env.py"], newline="\r\n")
    (tmp_path / "robot.xml").touch()
    edit(tmp_path / "data.npz")
    assert [each.file.name for each in checksums.outdated(found)] == ["data.npz"]


def test_of_a_script_only_the_code_in_use_counts():
    def digests(reward=1, step="return reward()", seeds=2):
        script = {"__name__": "__main__"}
        code = f"def reward(): return {reward}\nclass Env:\n    def step(self): {step}\nseeds = {seeds}\n"
        exec(code + "make = lambda: Env()", script)
        return {each.name: each.sha256 for each in checksums.of_code([], [script["make"]])}

    assert digests() == digests(seeds=3) and digests().keys() == {"Env in the script", "reward in the script"}
    assert digests(reward=2) != digests() != digests(step="return -reward()")


def test_so_do_the_constants_that_it_reads_but_not_what_a_run_appends_to():
    def digests(size=5, goal=1, walls="[0]", seen="[]"):
        script = {"__name__": "__main__"}
        code = f"GOAL, seen = {goal}, {seen}\nclass Env:\n    WALLS = {walls}\n"
        exec(code + f"    def __init__(self, size={size}): seen.append(GOAL)", script)
        return [each.sha256 for each in checksums.of_code([], [script["Env"]])]

    assert digests() == digests(seen="[1]") not in [digests(size=9), digests(goal=2), digests(walls="[1]")]


def test_a_run_from_before_the_present_rules_is_not_mixed_with_what_they_give(tmp_path):
    def stored_without_the_rule(wrapper):
        out = tmp_path / wrapper
        job = harness.prepare(harness.TICKER, "CartPole-v1", wrapper=f"gymnasium.wrappers:{wrapper}").job
        shutil.copytree(harness.FIXTURES / "inline-sac-1", out)
        run_description.of_job(job := dataclasses.replace(job, out=out)).write(out)
        settings = run_folder.settings_to_store(job)
        del settings["raw_observations"]
        (out / "config.toml").write_text(tomlkit.dumps(settings))
        return job, settings

    assert changes.of_resume(*stored_without_the_rule("NormalizeReward")).is_new_task
    assert not changes.of_resume(*stored_without_the_rule("OrderEnforcing")).is_new_task
    with pytest.raises(ValueError, match="changes raw_observations from false to true"):
        batches.check_same_experiment(stored_without_the_rule("NormalizeObservation")[0], None)


@pytest.mark.slow
@pytest.mark.ci
def test_a_trust_region_stops_judging_by_its_scores_when_a_resume_changes_the_task(tmp_path):
    def is_scored():
        (flag,) = [each for name, each in harness.final_state(tmp_path / "b").items() if "is_scored" in name]
        return bool(flag)

    options = {"steps": 160, "eval_episodes": 1, "launcher": "inline", "agent.length": 8, **harness.SMALL}
    source = repertory.train("a2c", "levels:Levels", out=tmp_path / "a", **options)
    repertory.train("a2c", "levels:Levels", init_from=source, out=tmp_path / "b", **options)
    assert is_scored()
    repertory.resume(tmp_path / "b", steps=600, env_kwargs={"level": 0.5})
    assert not is_scored()


@pytest.mark.slow
@pytest.mark.ci
def test_after_an_edit_a_sweep_refuses_and_a_resume_goes_on_and_records_it(project, tmp_path, capsys):
    out, loss = tmp_path / "sweep/seed=0", tmp_path / "my_parts/losses.py"
    result = repertory.train(*project, out=out, **QUICK)
    assert repertory.sweep(*project, out=out.parent, **QUICK) == [result]
    edit(loss)
    for seed in (0, 1):
        with pytest.raises(ValueError, match=f"from before a change to {loss},"):
            repertory.sweep(*project, seed=seed, out=out.parent, **QUICK)

    # The environment has only moved, so its best score stands.
    moved = shutil.copy(tmp_path / "my_env.py", tmp_path / "moved_env.py")
    repertory.resume(out, harness.TICKER, f"{moved}:make", steps=240)
    changed = last_resume(out)["changed"]
    assert f"Changed {changed}." in capsys.readouterr().err and not (out / "best-1").exists()
    assert changed.startswith(f'agent from "{project[0]}" to "{harness.TICKER}", env from "{project[1]}" to')

    edit(moved)
    repertory.resume(out, steps=320)
    assert last_resume(out)["changed"].endswith(f"the contents of {moved}") and best(out, "best-1") == 5


def test_a_sweep_refuses_a_dataset_whose_contents_have_changed(tmp_path):
    def job(actions):
        np.savez(tmp_path / "data.npz", observations=np.ones((20, 1)), actions=actions)
        return harness.prepare("bc", None, dataset=tmp_path / "data.npz", **harness.SMALL).job

    out, actions = shutil.copytree(harness.FIXTURES / "inline-sac-1", tmp_path / "run"), np.arange(20) % 2
    run_description.of_job(first := job(actions)).write(out)
    batches.check_same_files(first, [out])
    with pytest.raises(ValueError, match=r"before a change to .*data\.npz"):
        batches.check_same_files(job(1 - actions), [out])


@pytest.mark.slow
def test_a_sweep_starts_no_more_runs_once_a_file_changes_under_it(project, tmp_path):
    with pytest.raises(
        repertory.RunFailed, match=r"No more runs were started after a change to .*my_env\.py"
    ):
        repertory.sweep(
            *project,
            seeds=2,
            out=tmp_path / "all",
            callback=lambda row: edit(tmp_path / "my_env.py"),
            **QUICK,
        )
    assert [harness.result(each)["status"] for each in tmp_path.glob("all/seed=*")] == ["finished"]


def test_best_starts_again_when_a_resume_changes_the_task_and_only_then(tmp_path):
    options = {"env_kwargs": {"level": 9}, "stop_at_return": 9, **QUICK, "steps": 320}
    assert repertory.train(harness.TICKER, "levels:Levels", out=tmp_path, **options).env_steps < 320
    assert repertory.resume(tmp_path, env_kwargs={"level": 2}).env_steps >= 320
    assert (best(tmp_path), best(tmp_path, "best-1")) == (2, 9)
    repertory.resume(tmp_path, steps=400, eval_episodes=2)
    score = json.loads((tmp_path / "best/score.json").read_text())
    assert score["env_steps"] >= 400, "the old task's scores no longer count"
    assert not last_resume(tmp_path)["new_task"] and not (tmp_path / "best-2").exists()


class Tiring(envs.Constant):
    """It never ends, and pays 1 a step in its first episode and 1/2 in its second."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        return np.ones(1, np.float32), 1 / self.episodes, False, False, {}


@pytest.mark.slow
@pytest.mark.ci
def test_the_closing_line_names_a_better_policy_and_a_return_that_was_cut_short(tmp_path, capsys):
    result = repertory.train(agents.ticker, Tiring, out=tmp_path, eval_every=80, **QUICK)
    cut = ", with 1 episode cut short at 10,000 steps (see --eval-max-steps)."
    assert best(tmp_path) > result.eval_return and capsys.readouterr().err.endswith(
        f"Evaluation return: {result.eval_return:.4g}{cut} "
        f"The policy in best/ scored {best(tmp_path):.4g}{cut} To use that one, add --best.\n"
    )
    assert "cut short" in (tmp_path / "report.html").read_text()
