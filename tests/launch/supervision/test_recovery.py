"""Real nodes that fail, die, freeze or hang, and slow ones that must be left alone.

`test_supervisor.py` has the rules. Here real processes, and the inline launcher's watchdog, are held to them.
"""

import contextlib
import functools
import itertools
import json
import re
import signal

import agents
import envs
import harness
import jax.numpy as jnp
import launching
import numpy as np
import psutil
import pytest

import repertory
from repertory.agents import dqn

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
INLINE = {"launcher": "inline", "actors": 1, "eval_episodes": 0, "steps": 1000}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)actor 0 failed:\nTraceback.*envs.py.*the simulator broke.*2 times in a row"),
        slow("nan", r"(?s)actor 0 failed.*NaN or infinity in reward"),
        slow("infinity", r"(?s)actor 0 failed.*NaN or infinity in observation"),
        slow("hang", r"(?s)actor 0 was stuck for \d+ s.*envs.py\", line \d+, in step"),
    ],
)
def test_an_env_that_keeps_failing_ends_an_inline_run_by_name_and_the_learner_saves(fault, message, tmp_path):
    options = {"max_restarts": 1, "stall_timeout": 3 if fault == "hang" else 300, **INLINE}
    with pytest.raises(repertory.RunFailed, match=message):
        repertory.train(agents.ticker, functools.partial(envs.Faulty, fault), out=tmp_path, **options)
    assert (harness.result(tmp_path)["status"], harness.result(tmp_path)["restarts"]) == ("failed", 1)
    assert "envs.py" in (tmp_path / "logs/actor-0.log").read_text() or fault in ("nan", "infinity")
    launching.assert_saved(tmp_path)


def test_the_first_of_a_row_of_faults_is_the_one_reported(tmp_path):
    class Failing(envs.Constant):
        faults = itertools.count(0)  # The first goes to the launcher's trial, before the run.

        def step(self, action):
            raise KeyError(next(self.faults))

    with pytest.raises(repertory.RunFailed, match=r"KeyError: 1\nactor 0 failed 6 times"):
        repertory.train(agents.ticker, Failing, out=tmp_path, **INLINE)


@pytest.mark.parametrize("source", ["rounds", slow("replay"), slow("queue")])
def test_an_actor_that_fails_once_is_replaced_and_the_run_finishes(source, tmp_path, capsys):
    env = functools.partial(envs.Faulty, once=tmp_path / "once")
    result = repertory.train(agents.ticker, env, out=tmp_path / "run", **INLINE, **{"agent.source": source})
    assert (result.status, result.restarts) == ("finished", 1) and result.env_steps >= 1000
    assert re.search("actor 0 failed.*the simulator broke.*\nRestarting actor 0", capsys.readouterr().err)


@pytest.mark.slow
def test_a_loss_that_turns_nan_ends_the_run_by_name_and_the_last_good_checkpoint_stays(tmp_path):
    def loss(config, net, target, batch, key):
        losses, report = dqn.q_loss(config, net, target, batch, key)
        return losses * jnp.where(jnp.max(batch.reward) > 150, jnp.nan, 1), report

    options = {**INLINE, "agent.hidden": [8], "agent.warmup": 50, "checkpoint_every": 0.01, "steps": 3000}
    with pytest.raises(repertory.RunFailed, match=r"(?s)learner failed.*NaN or infinity in .*q/loss"):
        repertory.train(functools.partial(dqn.make_agent, loss=loss), envs.Counting, out=tmp_path, **options)
    assert harness.result(tmp_path)["restarts"] == 0
    assert all(np.isfinite(array).all() for array in harness.final_state(tmp_path).values())


def test_nan_that_no_loss_shows_never_reaches_a_checkpoint(tmp_path):
    with pytest.raises(repertory.RunFailed, match=r"NaN or infinity in the learner's state, at \['hidden'\]"):
        repertory.train(agents.ticker, envs.Constant, out=tmp_path, **INLINE, **{"agent.nan_at": 9})
    assert not harness.checkpoints(tmp_path)


@pytest.mark.slow
def test_an_actor_that_keeps_exiting_hard_ends_the_command_with_status_1(tmp_path):
    words = [f"{launching.ENVS}:Faulty", "--env-kwargs", '{"fault": "exit"}', *launching.ENDLESS]
    words += ["--launcher", "processes", "--max-restarts", 1, "--out", tmp_path]
    done = harness.python("-m", "repertory", "train", harness.TICKER, *words)
    assert done.returncode == 1 and "repertory: actor 0 exited with status 7" in done.stderr
    assert harness.result(tmp_path)["restarts"] == 1 and not harness.survivors(tmp_path)


@pytest.mark.slow
def test_killed_nodes_are_replaced_with_fresh_seeds_and_rounds_stay_on_policy(tmp_path):
    out, seeds, roles = tmp_path / "run", tmp_path / "seeds", ["actor", "evaluator", "learner"]
    words = ["--agent.source", "rounds", "--env-kwargs", json.dumps({"seeds": str(seeds)}), "--steps", "1e8"]
    words += ["--actors", 2, "--envs-per-actor", 2, "--eval-episodes", 1, "--checkpoint-every", 0.5]
    words += ["--launcher", "processes", "--out", out]
    with harness.background("train", harness.TICKER, launching.PACED, *words) as run:
        launching.await_checkpoint(out)
        survivor = harness.pid(out, "actor", 1)
        for role in roles:
            harness.signal_and_await_replacement(out, role, signal.SIGKILL)
        assert harness.pid(out, "actor", 1) == survivor
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
        said = run.stderr.read()
    assert said.count("was killed by SIGKILL") == harness.result(out)["restarts"] == len(roles)
    assert said.count("Going on from checkpoint") == 1
    harness.assert_never_backwards(out)
    launching.assert_saved(out)
    listed = seeds.read_text().split()
    assert len(listed) == len(set(listed)) >= 1 + 3 * 2
    # Every step came from the very parameters that then learned from it.
    assert {*harness.series(out, "most_lag"), *harness.series(out, "least_lag")} == {0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "frozen"),
    [
        pytest.param(["--inference", "learner"], "learner", id="processes"),
        pytest.param(["--replay-process"], "replay", id="replay-process", marks=pytest.mark.reverb),
    ],
)
def test_a_hung_actor_and_a_frozen_server_are_located_and_replaced_and_no_other_is_blamed(
    flags, frozen, tmp_path
):
    out = tmp_path / "run"
    words = [*launching.faulty_once("hang", tmp_path), *launching.ENDLESS, *flags, "--stall-timeout", 4]
    with harness.background("train", harness.TICKER, *words, "--checkpoint-every", 0.5, "--out", out) as run:
        harness.wait_until(lambda: launching.restarts(out))
        launching.await_updates(out)
        launching.await_checkpoint(out)
        harness.signal_and_await_replacement(out, frozen, signal.SIGSTOP)
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130 and "refilled" not in run.stderr.read()
    hung, stopped = launching.restarts(out)
    assert re.fullmatch(r"(?s)actor 0 was stuck for \d+ s.*envs.py\", line \d+ in step", hung)
    assert re.match(rf"(?s){frozen} was frozen for \d+ s.* File .* line \d+", stopped)


SLOW_UPDATES = {"agent.update_seconds": 0.1, "steps": 400, "envs_per_actor": 40}  # Actors wait for 4 s.
SLOW_ROUND = {"agent.source": "rounds", "steps": 80, "env_kwargs": {"seconds": 0.05}}  # It takes 4 s.


@pytest.mark.timing
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"launcher": "inline", **SLOW_ROUND}, id="inline"),
        pytest.param({"launcher": "processes", "agent.compile_seconds": 3, **SLOW_UPDATES}, id="processes"),
    ],
)
def test_compiling_waiting_and_slow_nodes_are_left_alone(settings, tmp_path):
    options = {**INLINE, "stall_timeout": 2, **settings}
    result = repertory.train(agents.ticker, envs.Paced, out=tmp_path, **options)
    assert result.updates > 0 and result.restarts == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "settings"),
    [
        ("inline", {"steps": 1}),
        ("processes", {"steps": 80, "agent.source": "rounds"}),
        pytest.param("launchpad", {"steps": 400, "agent.update_seconds": 0.02}, marks=pytest.mark.reverb),
    ],
)
def test_at_the_smallest_budget_or_with_blocked_actors_the_end_waits_for_no_timeout(
    launcher, settings, tmp_path
):
    options = {"actors": 2, "eval_episodes": 0, "launcher": launcher, **settings}
    result = repertory.train(agents.ticker, envs.Constant, out=tmp_path, **options)
    assert result.status == "finished" and result.seconds - harness.metrics(tmp_path)[0]["seconds"] < 18


@pytest.mark.slow
@pytest.mark.ci
def test_after_a_power_cut_a_run_resumes_from_its_checkpoint_and_learns_its_task(tmp_path):
    words = ["train", "dqn", f"{launching.ENVS}:Delayed", "--launcher", "processes", "--actors", 1]
    words += ["--steps", "1e8", "--checkpoint-every", 0.2, "--agent.hidden", 32, "--agent.warmup", 200]
    # The run that is killed cannot learn, so the return at the end is the resumed run's own work.
    words += ["--agent.learning-rate", 1e-12, "--agent.schedule", "constant", "--out", tmp_path]

    def saved_updates():
        with contextlib.suppress(IndexError, OSError):
            return harness.manifest(tmp_path)["updates"]
        return 0

    with harness.background(*words) as run:
        harness.wait_until(saved_updates)
        with pytest.raises(ValueError, match="in use by a run that is still going"):
            repertory.resume(tmp_path)
        family = launching.descendants(run)
        for pid in (run.pid, *(node["pid"] for node in harness.nodes(tmp_path))):
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        launching.await_gone(family)
    updates, steps = saved_updates(), harness.steps_done(tmp_path) + 3000
    assert not (tmp_path / "result.json").exists()
    changes = ["--steps", steps, "--agent.learning-rate", 1e-3]
    done = harness.python("-m", "repertory", "resume", tmp_path, *changes)
    assert done.returncode == 0, done.stderr
    assert f"and {updates:,} updates" in done.stderr and "refilled" not in done.stderr
    result = harness.result(tmp_path)
    assert result["eval_return"] == 1
    assert harness.final_state(tmp_path)[".count"] == result["updates"] > updates
    harness.assert_never_backwards(tmp_path)
