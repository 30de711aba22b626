import dataclasses
import os
import signal

import agents
import envs
import harness
import hypothesis
import jax.numpy as jnp
import jax_envs
import numpy as np
import pytest
from hypothesis import strategies

import repertory
from repertory.cli import main
from repertory.store import run_folder
from repertory.store.result import read_result
from repertory.workflows.sweeps import batches

QUICK = {"steps": 400, "eval_episodes": 2, "launcher": "inline"}
TINY_DQN = {"agent.warmup": 100, "agent.capacity": 600, "agent.batch": 8, "agent.hidden": [8]}


def points(vary):
    return batches.points(vary, 1, (), lambda name, value: value)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("agent.learning-rate=1e-4,1e-3", ["1e-4", "1e-3"]),
        (" --agent.learning_rate = 1e-4, 1e-3, ", ["1e-4", "1e-3"]),
        ("agent.learning-rate=[64,64],[8]", ["[64,64]", "[8]"]),
        ('agent.learning-rate={"a": "],", "b": 1},{}', ['{"a": "],", "b": 1}', "{}"]),
    ],
)
def test_values_are_split_at_the_commas_between_them(text, values):
    assert [point.values for point in points([text])] == [{"agent.learning_rate": each} for each in values]


@hypothesis.given(strategies.lists(strategies.text(), min_size=1, max_size=6, unique=True))
def test_any_values_get_folders_of_their_own_directly_under_the_sweeps(values):
    names = [point.folder_name(0) for point in points({"dataset": values})]
    assert len({name.lower() for name in names}) == len(values)
    assert all(name.isascii() and not set(name) & set('/\\:*?"<>| \0') and len(name) < 100 for name in names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary", "agent.learning-rat=1,2"], "Did you mean 'agent.learning_rate'"),
        (["--vary", "learning-rate=1,2"], "Did you mean 'agent.learning_rate'"),
        (["--vary", "agent.learning-rate=1,-2"], "should be greater than 0, not '-2'"),
        (["--vary", "agent.learning-rate=1e-3,0.001"], "lists a value of agent.learning_rate twice"),
        (["--vary", "agent.hidden=64,64"], "goes in brackets"),
        (["--vary", "agent.hidden=[64,64"], "brackets that do not match"),
        (["--vary", "agent.hidden"], "should be KEY=A,B"),
        (["--vary", "agent.hidden="], "lists no values"),
        (["--vary", "seed=1,2"], "--seeds and --seed choose"),
        (["--vary", "steps=1,2", "--vary", "steps=3"], "listed twice"),
        (["--vary", "agent.batch=1,2", "--agent.batch", "3"], "both in --vary and given"),
        (["--vary", "steps=1,2", "--seeds", "6000"], "12,000 runs, and the limit is 10,000"),
        (["--seeds", "0"], "at least 1"),
        (["--launcher", "compiled"], "needs a JAX environment"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(flags, message, tmp_path, capsys):
    assert main(["sweep", "dqn", "CartPole-v1", "--out", str(tmp_path / "out"), *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_grid_leaves_ordinary_runs_and_one_report_and_goes_on_where_it_stopped(tmp_path, capsys):
    def sweep(**options):
        vary = {"agent.gain": [1, 2.5]}
        return repertory.sweep(
            harness.TICKER, envs.Constant, vary=vary, seed=5, out=tmp_path, **{**QUICK, **options}
        )

    def stop_one(row):
        return row["run"] == "agent.gain=2.5,seed=5"

    results = sweep(jobs=2, callback=stop_one)
    assert [(each.out.name, each.status) for each in results] == [
        ("agent.gain=1.0,seed=5", "finished"),
        ("agent.gain=2.5,seed=5", "stopped"),
    ]
    again = sweep(jobs=2)
    assert (
        again[0] == results[0]
        and again[1].status == "finished"
        and "2 runs, 1 finished" in capsys.readouterr().err
    )
    for each, gain in zip(again, (1, 2.5), strict=True):
        assert harness.final_state(each.out)["['hidden']"] == gain * each.updates > 0
        assert run_folder.settings(each.out)["seed"] == 5
    page = (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").unlink()
    assert "agent.gain = 2.5" in page and main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text() == page
    with pytest.raises(ValueError, match=r"other settings: this sweep changes agent.pack from 4 to 8"):
        sweep(**{"agent.pack": 8})
    with pytest.raises(ValueError, match="can only raise --steps"):
        sweep(steps=300)
    with pytest.raises(ValueError, match="another agent or environment"):
        repertory.sweep(harness.TICKER, envs.Delayed, vary=["agent.gain=1"], seed=5, out=tmp_path, **QUICK)


def fragile(task, config=agents.Ticker()):  # noqa: B008
    """With a `start` of 1 its factory raises, with 2 its process dies, and with 3 its update gives NaN."""
    if config.start == 1:
        raise KeyError("no such thing")
    agent = agents.ticker(task, config)

    def update(state, *rest):
        if config.start == 2 and str(os.getpid()) != os.environ["SWEEP_PARENT"]:
            os.kill(os.getpid(), signal.SIGKILL)
        state, report = agent.update(state, *rest)
        return state, dataclasses.replace(report, metrics={"loss": jnp.nan if config.start == 3 else 0.0})

    return dataclasses.replace(agent, update=update)


@pytest.mark.slow
@pytest.mark.ci
def test_runs_that_fail_in_any_way_leave_the_rest_to_finish(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SWEEP_PARENT", str(os.getpid()))
    words = [f"{__file__}:fragile", "CartPole-v1", "--vary", "agent.start=1,2,3,4", "--out", tmp_path]
    assert main(["sweep", *map(str, [*words, *harness.flags(QUICK), "--max-restarts", 1])]) == 1
    said = capsys.readouterr().err
    assert said.count("Restarting") == 1, "only the run whose process died"
    for expected in ("no such thing", "killed by SIGKILL", "NaN or infinity in loss", "3 of 4 runs failed"):
        assert expected in said
    assert harness.trained_digest(tmp_path / "agent.start=4.0,seed=0") and (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_compiled_seeds_share_one_program_and_each_is_the_run_that_train_gives(tmp_path):
    options = {"steps": 1000, "eval_every": 300, **TINY_DQN}
    results = repertory.sweep("dqn", jax_envs.Memory, seeds=3, out=tmp_path / "all", **options)
    assert len({harness.pid(each.out, "learner") for each in results}) == 1
    assert len({each.params_sha256 for each in results}) == 3
    alone = repertory.train("dqn", jax_envs.Memory, seed=2, out=tmp_path / "alone", **options)
    assert (alone.env_steps, alone.updates) == (results[2].env_steps, results[2].updates)
    for name in ("eval_env_steps", "eval_return"):
        assert harness.series(alone.out, name) == harness.series(results[2].out, name)
    for name, array in harness.final_state(alone.out).items():
        np.testing.assert_allclose(harness.final_state(results[2].out)[name], array, atol=1e-3, rtol=1e-3)


class _SometimesBroken(jax_envs.Counting):
    def reward(self, state, action, next_state, rng, params=None):
        return jnp.where(state["name"] % 150 == 0, jnp.nan, 1.0)


@pytest.mark.slow
def test_a_compiled_seed_that_meets_a_nan_fails_alone(tmp_path):
    with pytest.raises(
        repertory.RunFailed, match=r"(?s)of 6 runs failed.*NaN or infinity in reward"
    ) as raised:
        repertory.sweep(harness.TICKER, _SometimesBroken, seeds=6, steps=300, eval_episodes=0, out=tmp_path)
    assert {each.status for each in raised.value.results} == {"failed", "finished"}
    assert all(each.env_steps >= 300 for each in raised.value.results if each.status == "finished")


def _drawing(task, config=agents.Ticker()):  # noqa: B008
    return agents.ticker(task, dataclasses.replace(config, gain=np.random.random()))


@pytest.mark.slow
def test_seeds_whose_agents_differ_get_a_program_each(tmp_path, capsys):
    results = repertory.sweep(_drawing, lambda: jax_envs.Endless(), seeds=2, steps=400, out=tmp_path)
    assert "cannot share one compiled program" in capsys.readouterr().err
    assert len({float(harness.final_state(each.out)["['hidden']"]) / each.updates for each in results}) == 2
    assert repertory.sweep(_drawing, lambda: jax_envs.Endless(), seeds=2, steps=400, out=tmp_path) == results


@pytest.mark.slow
def test_a_compiled_sweep_that_is_killed_and_then_interrupted_ends_as_one_that_is_not(tmp_path, capsys):
    """A worker waits for the callback's answer to each row, so it cannot finish before a signal comes."""
    cut, workers = tmp_path / "cut", []

    def sweep(out, **more):
        options = {"seeds": 2, "steps": 4000, "checkpoint_every": 0.001, "eval_episodes": 1, **TINY_DQN}
        return repertory.sweep("dqn", jax_envs.Delayed, out=out, **options, **more)

    def disturb(row):
        worker = harness.pid(cut / "seed=0", "learner")
        if row["updates"] and harness.checkpoints(cut / "seed=1") and worker not in workers:
            os.kill(*((os.getpid(), signal.SIGINT) if workers else (worker, signal.SIGKILL)))
            workers.append(worker)

    with pytest.raises(KeyboardInterrupt):
        sweep(cut, callback=disturb)
    assert len(workers) == 2 and not any(map(harness.is_alive, workers))
    assert "Restarting" in capsys.readouterr().err and harness.last(cut / "seed=0", "env_steps") < 4000
    for resumed, whole in zip(sweep(cut), sweep(tmp_path / "whole"), strict=True):
        assert harness.trained_digest(resumed.out) == harness.trained_digest(whole.out)


@pytest.mark.slow
def test_it_sweeps_under_a_launcher_with_processes(tmp_path):
    options = {**QUICK, "launcher": "processes", "actors": 1, "out": tmp_path}
    (result,) = repertory.sweep(harness.TICKER, "CartPole-v1", **options)
    assert result.status == "finished" and len({node["pid"] for node in harness.nodes(result.out)}) > 1
    assert not harness.survivors(result.out)


@pytest.mark.slow
def test_it_sweeps_an_offline_agent_on_arrays(tmp_path):
    sides, options = np.arange(200) % 2, {"steps": 300, "launcher": "inline", "out": tmp_path}
    dataset = {"observations": sides[:, None] * 1.0, "actions": sides, "terminals": np.ones(200, bool)}
    (result,) = repertory.sweep("bc", dataset=dataset, **options)
    assert repertory.load_policy(result.out)([[0.0], [1.0]]).tolist() == [0, 1]
    assert repertory.sweep("bc", dataset=dataset, **options) == [result]
    with pytest.raises(ValueError, match="has a run on another dataset"):
        repertory.sweep("bc", dataset={**dataset, "actions": 1 - sides}, **options)


@pytest.mark.slow
def test_a_compiled_seed_that_has_ended_stays_finished_whatever_happens_to_the_rest(tmp_path):
    def stop_all_once_one_has_finished(row):
        if any(tmp_path.glob("*/result.json")):
            raise KeyError

    options = {"seeds": 4, "steps": 20_000, "eval_every": 256, "eval_episodes": 2, "stop_at_return": 1}
    # Nothing is learned, so a seed meets the goal at once, by luck, or never.
    options.update({"out": tmp_path, "agent.learning_rate": 1e-9, **harness.SMALL})
    with pytest.raises(KeyError):
        repertory.sweep("pqn", jax_envs.Delayed, callback=stop_all_once_one_has_finished, **options)
    before = [read_result(tmp_path / f"seed={seed}") for seed in range(4)]
    assert {each.status for each in before} == {"finished", "stopped"}
    assert all(each.eval_return == 1 for each in before if each.status == "finished")
    for old, new in zip(before, repertory.sweep("pqn", jax_envs.Delayed, **options), strict=True):
        assert new.status == "finished" and (new == old) == (old.status == "finished")
