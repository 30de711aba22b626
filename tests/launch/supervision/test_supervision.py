"""Nodes that fail, die, freeze or hang, and slow ones that must be left alone."""

import functools
import itertools
import json
import os
import re
import shutil
import signal
import time

import agents
import envs
import harness
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.agents import dqn
from repertory.launch.supervision import stalls
from repertory.loops.actor import Actor
from repertory.runtime.nodes import Activity

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
FILE = harness.SUPPORT / "envs.py"
LONG = ["train", harness.TICKER, f"{FILE}:Paced", "--steps", "1e8", "--checkpoint-every", 0.5]
ALONE = {"actors": 1, "eval_episodes": 0, "steps": 3000}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)actor 0 failed:\nTraceback.*envs.py.*the simulator broke.*2 times in a row"),
        slow("nan", r"(?s)actor 0 failed.*NaN or infinity in reward"),
        slow("infinity", r"(?s)actor 0 failed.*NaN or infinity in observation"),
        slow("hang", r"(?s)actor 0 was stuck for \d+ s.*envs.py\", line \d+,? in step"),
    ],
)
def test_an_env_that_keeps_failing_ends_the_run_with_its_first_traceback(where, fault, message, tmp_path):
    options = {**where, "out": tmp_path, "max_restarts": 1, "stall_timeout": 3, **ALONE}
    with pytest.raises(repertory.RunFailed, match=message):
        repertory.train(agents.ticker, functools.partial(envs.Faulty, fault), **options)
    result = harness.result(tmp_path)
    assert (result["status"], result["restarts"]) == ("failed", 1) and not harness.survivors(tmp_path)
    assert "envs.py" in (tmp_path / "logs/actor-0.log").read_text() or fault in ("nan", "infinity")
    assert harness.final_state(tmp_path)["['count']"] == result["updates"] > 0, "the learner still saves"


@pytest.mark.parametrize("source", ["rounds", slow("replay"), slow("queue")])
def test_an_actor_that_fails_once_is_replaced_and_the_run_finishes(launcher, source, tmp_path, capfd):
    env, out = functools.partial(envs.Faulty, once=tmp_path / "once"), tmp_path / "run"
    result = repertory.train(
        agents.ticker, env, launcher=launcher, out=out, **ALONE, **{"agent.source": source}
    )
    assert (result.status, result.restarts) == ("finished", 1) and result.env_steps >= 3000
    assert re.search("actor 0 failed.*the simulator broke.*\nRestarting actor 0", capfd.readouterr().err)


@pytest.mark.slow
def test_an_actor_that_keeps_exiting_hard_ends_the_run_with_status_1(apart, tmp_path):
    words = ["--env-kwargs", '{"fault": "exit"}', "--eval-episodes", 0, "--actors", 1, "--out", tmp_path]
    words += harness.flags(apart)
    done = harness.python("-m", "repertory", "train", harness.TICKER, f"{FILE}:Faulty", *words)
    assert done.returncode == 1 and "repertory: actor 0 exited with status 7" in done.stderr
    assert harness.result(tmp_path)["restarts"] == 5 and not harness.survivors(tmp_path)


@pytest.mark.parametrize(
    "launcher",
    ["inline", slow("processes"), pytest.param("launchpad", marks=[pytest.mark.reverb, pytest.mark.slow])],
)
def test_a_loss_that_turns_nan_ends_the_run_by_name_and_the_last_good_checkpoint_stays(launcher, tmp_path):
    def loss(config, net, target, batch, key):
        losses, report = dqn.q_loss(config, net, target, batch, key)
        return losses * jnp.where(jnp.max(batch.reward) > 150, jnp.nan, 1), report

    options = {
        "agent.hidden": [8],
        "agent.warmup": 50,
        "checkpoint_every": 0.01,
        "launcher": launcher,
        **ALONE,
    }
    with pytest.raises(repertory.RunFailed, match=r"(?s)learner failed.*NaN or infinity in .*q/loss"):
        repertory.train(functools.partial(dqn.make_agent, loss=loss), envs.Counting, out=tmp_path, **options)
    assert harness.result(tmp_path)["restarts"] == 0 and not harness.survivors(tmp_path)
    assert all(np.isfinite(array).all() for array in harness.final_state(tmp_path).values())


def test_nan_that_no_loss_shows_never_reaches_a_checkpoint(tmp_path):
    with pytest.raises(repertory.RunFailed, match=r"NaN or infinity in the learner's state, at \['hidden'\]"):
        repertory.train(
            agents.ticker, envs.Constant, launcher="inline", out=tmp_path, **ALONE, **{"agent.nan_at": 9}
        )
    assert not harness.checkpoints(tmp_path)


@pytest.mark.parametrize("source", ["replay", slow("rounds"), slow("queue")])
def test_killed_nodes_are_replaced_with_fresh_seeds_and_actors_rejoin(apart, source, tmp_path):
    out, seeds = tmp_path / "run", tmp_path / "seeds"
    flags = harness.replay_apart(apart) if source == "rounds" else []
    words = ["--agent.source", source, "--env-kwargs", json.dumps({"seeds": str(seeds)}), *flags]
    with harness.background(
        *LONG, *harness.flags(apart), *words, "--envs-per-actor", 2, "--eval-episodes", 1, "--out", out
    ) as run:
        harness.wait_until(lambda: harness.is_learning(out) and harness.checkpoints(out))
        survivor = harness.pid(out, "actor", 1)
        for role in ("actor", "evaluator", "learner", "replay"):
            harness.signal_and_await_replacement(out, role, signal.SIGKILL)
        assert harness.pid(out, "actor", 1) == survivor
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
        said = run.stderr.read()
    assert said.count("was killed by SIGKILL") == harness.result(out)["restarts"] == 4
    assert said.count("Going on from checkpoint") == 2 and "refilled" not in said
    harness.assert_never_backwards(out)
    assert harness.final_state(out)["['count']"] == harness.last(out, "updates")
    listed = seeds.read_text().split()
    assert len(listed) == len(set(listed)) >= 1 + 3 * 2
    if source == "rounds":  # Every step came from the very parameters that then learned from it.
        assert {
            row[lag] for row in harness.metrics(out) for lag in ("most_lag", "least_lag") if lag in row
        } == {0}


@pytest.mark.slow
def test_frozen_nodes_are_named_located_and_replaced_and_no_other_is_blamed(apart, tmp_path):
    roles = ["actor", "learner", *["replay"] * len(harness.replay_apart(apart))]
    words = [*harness.replay_apart(apart), "--stall-timeout", 3, "--eval-episodes", 0, "--out", tmp_path]
    with harness.background(*LONG, *harness.flags(apart), *words) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path) and harness.checkpoints(tmp_path))
        for role in roles:
            harness.signal_and_await_replacement(tmp_path, role, signal.SIGSTOP)
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
        blamed = re.findall(r"(?m)^(.*) was frozen for \d+ s.* File .* line \d+", run.stderr.read())
    assert blamed == ["actor 0", *roles[1:]] and harness.result(tmp_path)["restarts"] == len(roles)


@pytest.mark.slow
def test_a_learner_that_keeps_dying_ends_the_run_by_name(apart, tmp_path):
    with harness.background(*LONG, *harness.flags(apart), "--max-restarts", 0, "--out", tmp_path) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        os.kill(harness.pid(tmp_path, "learner"), signal.SIGKILL)
        assert run.wait(30) == 1 and "repertory: learner was killed by SIGKILL" in run.stderr.read()
    assert not harness.survivors(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"agent.compile_seconds": 6, "steps": 300},
        {"agent.update_seconds": 0.2, "steps": 400, "envs_per_actor": 40},  # Actors wait 8 s on the limiter.
        {"agent.source": "rounds", "steps": 80, "env_kwargs": {"seconds": 0.08}},  # One round takes 6 s.
    ],
)
def test_compiling_waiting_and_slow_nodes_are_left_alone(where, settings, tmp_path):
    options = {**ALONE, **settings, "stall_timeout": 2.5, **where, "out": tmp_path}
    result = repertory.train(agents.ticker, envs.Paced, **options)
    assert result.updates > 0 and result.restarts == 0


@pytest.mark.parametrize(
    ("state", "seconds"),
    [
        (Activity.STUCK, 11),
        (Activity.WAITING_FOR_REPLAY, 26),
        (Activity.COMPILING, 601),
        (Activity.SAVING, 601),
    ],
)
def test_every_state_has_its_bound(state, seconds):
    watch = stalls.StallTimer(10)
    overdue = [watch.hear(state) or watch.is_overdue(1.0) for _ in range(seconds)]
    assert overdue == [False] * (seconds - 1) + [True]


def test_the_first_of_a_row_of_faults_is_the_one_reported(tmp_path):
    class Failing(envs.Constant):
        faults = itertools.count(0)  # The first goes to the launcher's trial, before the run.

        def step(self, action):
            raise KeyError(next(self.faults))

    with pytest.raises(repertory.RunFailed, match=r"KeyError: 1\nactor 0 failed 6 times"):
        repertory.train(agents.ticker, Failing, launcher="inline", out=tmp_path, **ALONE)


@pytest.mark.slow
def test_a_learner_killed_as_the_run_ends_gets_its_actors_back(apart, tmp_path):
    launcher = os.getpid()

    class Lingering(envs.Constant):
        def close(self):
            if hasattr(self, "t") and os.getpid() != launcher and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                learner = json.loads((tmp_path / "run/nodes.json").read_text())[0]["pid"]
                os.kill(learner, signal.SIGSTOP)
                shutil.rmtree(tmp_path / "run/checkpoints", ignore_errors=True)  # As if it had not saved yet.
                (tmp_path / "run/has-saved").unlink(missing_ok=True)
                os.kill(learner, signal.SIGKILL)
                time.sleep(3)

    options = {**ALONE, **apart, "agent.source": "rounds", "steps": 400, "out": tmp_path / "run"}
    result = repertory.train(agents.ticker, Lingering, **options)
    assert (result.status, result.restarts) == ("finished", 1) and 400 <= result.env_steps < 480
    assert harness.final_state(tmp_path / "run")["['count']"] == result.updates > 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["processes", pytest.param("launchpad", marks=pytest.mark.reverb)])
def test_nodes_that_all_wait_for_each_other_do_not_wait_in_silence(name, tmp_path):
    def agent(task):
        Actor.step = Actor.step if os.getpid() == launcher else lambda self: False
        return agents.ticker(task)

    launcher = os.getpid()
    with pytest.raises(repertory.RunFailed, match="every other node had nothing to do"):
        repertory.train(
            agent, envs.Constant, launcher=name, actors=1, stall_timeout=2, max_restarts=0, out=tmp_path
        )
