"""Failures, signals and what is left afterwards."""

import functools
import json
import os
import signal
import threading
import time

import envs
import harness
import jax.numpy as jnp
import pytest

import repertory
from repertory.agents import dqn

LONG = ["train", "dqn", "CartPole-v1", "--steps", "1e8", "--agent.hidden", "16"]
TINY = {"agent.hidden": [8], "agent.warmup": 50, "eval_episodes": 0, "steps": 5000}


def status(out):
    return json.loads((out / "result.json").read_text())["status"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)actor \d failed:\nTraceback.*envs.py.*the simulator broke"),
        ("nan", "NaN or infinity in reward"),
    ],
)
def test_an_env_that_fails_ends_the_run_with_its_traceback(launcher, fault, message, tmp_path):
    with pytest.raises(repertory.RunFailed, match=message):
        repertory.train("dqn", functools.partial(envs.Faulty, fault), launcher=launcher, out=tmp_path, **TINY)
    assert status(tmp_path) == "failed" and not harness.survivors(tmp_path)
    assert any("Traceback" in log.read_text() for log in (tmp_path / "logs").iterdir())


def test_a_loss_that_turns_nan_ends_the_run_by_name(launcher, tmp_path):
    def loss(config, net, target, batch, key):
        losses, report = dqn.q_loss(config, net, target, batch, key)
        return losses * jnp.nan, report

    with pytest.raises(repertory.RunFailed, match=r"(?s)learner failed.*NaN or infinity in .*q/loss"):
        repertory.train(
            functools.partial(dqn.make_agent, loss=loss),
            envs.Constant,
            launcher=launcher,
            out=tmp_path,
            **TINY,
        )
    assert status(tmp_path) == "failed" and not harness.survivors(tmp_path)


@pytest.mark.reverb
def test_an_actor_that_exits_hard_ends_the_run_with_status_1(tmp_path):
    env = f"{harness.TESTS / 'envs.py'}:Faulty"
    words = ["--env-kwargs", '{"fault": "exit"}', "--eval-episodes", 0, "--actors", 1, "--out", tmp_path]
    done = harness.python("-m", "repertory", "train", "dqn", env, *words)
    assert done.returncode == 1 and "actor 0 exited with status 7" in done.stderr
    assert not harness.survivors(tmp_path)


@pytest.mark.reverb
@pytest.mark.parametrize("role", ["replay", pytest.param("learner", marks=pytest.mark.slow)])
def test_a_killed_node_ends_the_run_and_is_named(role, tmp_path):
    with harness.background(*LONG, "--replay-process", "--out", tmp_path) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        nodes = harness.nodes(tmp_path)
        assert len({node["pid"] for node in nodes}) == 5
        os.kill(next(node["pid"] for node in nodes if node["role"] == role), signal.SIGKILL)
        assert run.wait(30) == 1 and f"{role} was killed by SIGKILL" in run.stderr.read()
    assert not harness.survivors(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_saves_the_run_and_leaves_no_process(launcher, number, tmp_path):
    with harness.background(*LONG, "--launcher", launcher, "--out", tmp_path) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        os.killpg(run.pid, number)
        assert run.wait(30) == 128 + number and "Traceback" not in run.stderr.read()
    assert status(tmp_path) == "stopped" and not harness.survivors(tmp_path)
    assert harness.final_state(tmp_path)[".count"] == harness.last(tmp_path, "updates")
    assert repertory.load_policy(tmp_path)([0, 0, 0, 0]) in (0, 1)


@pytest.mark.reverb
def test_sigterm_to_every_process_at_once_still_saves_the_run(tmp_path):
    with harness.background(*LONG, "--replay-process", "--out", tmp_path) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        for pid in [*(node["pid"] for node in harness.nodes(tmp_path)), run.pid]:
            os.kill(pid, signal.SIGTERM)
        assert run.wait(30) == 143
    assert harness.final_state(tmp_path)[".count"] > 0 and not harness.survivors(tmp_path)


@pytest.mark.reverb
def test_ctrl_c_while_the_nodes_start_ends_at_once(tmp_path):
    with harness.background(*LONG, "--out", tmp_path) as run:
        harness.wait_until((tmp_path / "nodes.json").exists)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(10) == 130
    assert status(tmp_path) == "stopped" and not harness.survivors(tmp_path)


@pytest.mark.reverb
def test_no_node_outlives_a_killed_launcher(tmp_path):
    with harness.background(*LONG, "--out", tmp_path) as run:
        harness.wait_until((tmp_path / "nodes.json").exists)
        time.sleep(1)
        assert len(harness.survivors(tmp_path)) == 5
        run.kill()
        harness.wait_until(lambda: not harness.survivors(tmp_path), 10)


@pytest.mark.reverb
def test_replay_in_a_process_of_its_own_trains(tmp_path):
    options = {"steps": 3000, "replay_process": True, **harness.SMALL}
    assert repertory.train("dqn", envs.Delayed, out=tmp_path, **options).eval_return == 1
    assert not harness.survivors(tmp_path)


@pytest.mark.reverb
def test_a_factory_that_cannot_be_sent_is_refused_before_anything_starts(tmp_path):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to other processes"):
        repertory.train("dqn", lambda: lock and envs.Constant(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


CALLER = """
import logging, signal, sys, psutil, repertory

def surroundings():
    handlers = [signal.getsignal(number) for number in range(1, 32)]
    logs = list(logging.root.handlers), logging.root.level
    return handlers, logs, list(sys.argv), psutil.Process().children()

signal.signal(signal.SIGTERM, lambda *_: None)
before = surroundings()
for out in "ab":
    result = repertory.train("dqn", "CartPole-v1", steps=1200, actors=1, launcher="{launcher}", out=out)
    assert result.updates > 0 and surroundings() == before, (surroundings(), before)
print("tensorflow" in sys.modules)
"""


def test_train_can_be_called_again_and_leaves_the_caller_as_it_was(launcher, tmp_path):
    done = harness.python("-c", CALLER.format(launcher=launcher), "-v", "--odd", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr


@pytest.mark.reverb
def test_it_works_when_the_user_imports_tensorflow_and_reverb_first(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import tensorflow, reverb, gymnasium\ndef env():\n    return gymnasium.make('CartPole-v1')"
    )
    code = "import theirs, repertory; print(repertory.train('dqn', theirs.env, steps=1200).updates > 0)"
    done = harness.python("-c", code, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
