"""Signals, and what is left after a run."""

import functools
import os
import signal
import threading
import time

import agents
import envs
import harness
import psutil
import pytest

import repertory

LONG = ["train", harness.TICKER, f"{harness.SUPPORT / 'envs.py'}:Paced", "--steps", "1e8"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("number", [signal.SIGINT, slow(signal.SIGTERM)])
def test_a_signal_saves_the_run_within_5_s_and_leaves_no_process(any_launcher, number, tmp_path):
    with harness.background(*LONG, "--launcher", any_launcher, "--out", tmp_path) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        os.killpg(run.pid, number)
        assert run.wait(5) == 128 + number and "Traceback" not in run.stderr.read()
    assert harness.result(tmp_path)["status"] == "stopped" and not harness.survivors(tmp_path)
    assert harness.final_state(tmp_path)["['count']"] == harness.last(tmp_path, "updates")
    assert repertory.load_policy(tmp_path)([1]) == 0


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_an_env_that_hangs(any_launcher, tmp_path):
    env = [
        f"{harness.SUPPORT / 'envs.py'}:Faulty",
        "--env-kwargs",
        '{"fault": "hang"}',
        "--envs-per-actor",
        12,
    ]
    with harness.background(
        "train", harness.TICKER, *env, "--launcher", any_launcher, "--out", tmp_path
    ) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        time.sleep(1)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(5) == 130
    assert harness.checkpoints(tmp_path) and not harness.survivors(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("again", "status", "seconds"), [(True, 130, 2), (False, 1, 5)])
def test_ctrl_c_with_a_frozen_learner_ends_and_a_second_ends_at_once(apart, again, status, seconds, tmp_path):
    with harness.background(*LONG, *harness.flags(apart), "--out", tmp_path) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        os.kill(harness.pid(tmp_path, "learner"), signal.SIGSTOP)
        run.send_signal(signal.SIGINT)
        if again:
            time.sleep(0.3)
            run.send_signal(signal.SIGINT)
        assert run.wait(seconds) == status and (again or "learner was frozen" in run.stderr.read())
    assert not harness.survivors(tmp_path)


@pytest.mark.slow
def test_sigterm_to_every_process_at_once_still_saves_the_run(apart, tmp_path):
    with harness.background(
        *LONG,
        *harness.flags(apart),
        *harness.replay_apart(apart),
        "--agent.update-seconds",
        0.7,
        "--out",
        tmp_path,
    ) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        for pid in [*(node["pid"] for node in harness.nodes(tmp_path)), run.pid]:
            os.kill(pid, signal.SIGTERM)
        assert run.wait(30) == 143
    assert harness.final_state(tmp_path)["['count']"] > 0 and not harness.survivors(tmp_path)


def test_a_signals_handler_can_ask_whether_to_stop_while_the_node_waits_for_that():
    code = """
import os, signal, socket
from repertory.launch.nodes.link import PipeLink
supervisor, node = socket.socketpair()
os.environ["REPERTORY_PIPE"] = str(node.detach())
link = PipeLink()
signal.signal(signal.SIGALRM, lambda *_: print(link.should_stop()) or supervisor.send(b"x"))
signal.setitimer(signal.ITIMER_REAL, 0.3)
print(link.should_stop(wait=20))
"""
    done = harness.python("-c", code)
    assert done.stdout.split() == ["False", "True"], done.stderr


def test_ctrl_c_while_the_nodes_start_ends_at_once(apart, tmp_path):
    with harness.background(*LONG, *harness.flags(apart), "--out", tmp_path) as run:
        harness.wait_until((tmp_path / "nodes.json").exists)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(5) == 130
    assert harness.result(tmp_path)["status"] == "stopped" and not harness.survivors(tmp_path)


def test_nothing_outlives_a_killed_launcher_and_its_run_resumes(apart, tmp_path):
    words = ["--env-kwargs", '{"helper": true}', "--envs-per-actor", 1, "--eval-episodes", 0, "--actors", 1]
    with harness.background(
        *LONG, *harness.flags(apart), *words, "--checkpoint-every", 0.5, "--out", tmp_path
    ) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path) and harness.checkpoints(tmp_path))
        with pytest.raises(ValueError, match="in use by a run that is still going"):
            repertory.resume(tmp_path)
        family = psutil.Process(run.pid).children(recursive=True)
        assert "sleep" in [each.name() for each in family]
        run.kill()
        harness.wait_until(lambda: not any(map(harness.is_alive, (each.pid for each in family))), 10)
    steps = harness.steps_done(tmp_path) + 100
    assert repertory.resume(tmp_path, steps=steps, launcher="inline").env_steps >= steps
    harness.assert_never_backwards(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"steps": 1}, {"steps": 1, "agent.source": "rounds"}, {"steps": 400, "agent.update_seconds": 0.02}],
)
def test_a_budget_of_one_step_or_one_reached_by_blocked_actors_ends_promptly(launcher, settings, tmp_path):
    result = repertory.train(agents.ticker, envs.Constant, launcher=launcher, out=tmp_path, **settings)
    assert result.status == "finished" and result.seconds - harness.metrics(tmp_path)[0]["seconds"] < 12


@pytest.mark.slow
def test_two_runs_at_once_share_no_port_or_folder(apart, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [*LONG, *harness.flags(apart), "--steps", 3000, "--eval-episodes", 0, "--actors", 1]
    with harness.background(*words) as one, harness.background(*words) as two:
        assert (one.wait(120), two.wait(120)) == (0, 0)
    assert [3000 <= harness.result(out)["env_steps"] <= 3032 for out in tmp_path.glob("runs/*")] == [True] * 2


@pytest.mark.slow
def test_with_fast_actors_and_a_slow_learner_memory_levels_off(apart, tmp_path):
    (tmp_path / "large.py").write_text(
        "import gymnasium, numpy as np\n"
        "def env():\n"
        "    space = gymnasium.spaces.Box(0, 1, (5000,))\n"
        "    make = lambda obs: np.random.rand(5000)\n"
        "    return gymnasium.wrappers.TransformObservation(gymnasium.make('CartPole-v1'), make, space)"
    )
    words = ["--agent.source", "queue", "--agent.update-seconds", 0.3, "--eval-episodes", 0, "--steps", "1e8"]
    words += harness.flags(apart)
    out, sizes = tmp_path / "run", []
    with harness.background("train", harness.TICKER, f"{tmp_path}/large.py:env", *words, "--out", out):
        for updates in (15, 45):
            harness.wait_until(
                lambda n=updates: harness.is_learning(out) and harness.last(out, "updates") > n
            )
            sizes.append(
                sum(psutil.Process(pid).memory_info().rss for pid in {n["pid"] for n in harness.nodes(out)})
            )
    assert sizes[1] - sizes[0] < 30e6, "actors that ran free would add some 100 MB a second"


@pytest.mark.slow
@pytest.mark.reverb
def test_replay_in_a_process_of_its_own_trains(tmp_path):
    options = {"steps": 3000, "replay_process": True, **harness.SMALL}
    assert repertory.train("dqn", envs.Delayed, out=tmp_path, **options).eval_return == 1
    assert not harness.survivors(tmp_path)


def test_a_factory_that_cannot_be_sent_is_refused_before_anything_starts(apart, tmp_path):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to other processes"):
        repertory.train("dqn", lambda: lock and envs.Constant(), out=tmp_path / "run", **apart)
    assert not (tmp_path / "run").exists()


CALLER = """
import logging, pathlib, signal, sys, threading, psutil, repertory

def native_threads():
    # LLVM's pool grows whenever tracing happens to find its threads busy, up to one thread for each core.
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    return psutil.Process().num_threads() - sum(name.startswith("llvm-worker") for name in names)

def surroundings():
    handlers = [signal.getsignal(number) for number in range(1, 32)]
    logs = list(logging.root.handlers), logging.root.level
    return handlers, logs, list(sys.argv), psutil.Process().children()

signal.signal(signal.SIGTERM, lambda *_: None)
before = surroundings()
held, options = [], dict(steps=400, actors=1, eval_episodes=0, launcher="{launcher}")
for out in "{outs}":
    result = repertory.train("{agent}", "CartPole-v1", out=out, **options)
    assert result.updates > 0 and surroundings() == before, (surroundings(), before)
    held.append((threading.active_count(), native_threads(), psutil.Process().num_fds()))
if "{launcher}" == "ray":  # Its client keeps a pool of threads, and a socket or two of each cluster.
    (_, threads, files), last = held[0], held[-1]
    assert last[0] == 1 and last[1] <= threads + 2 and last[2] <= files + 2 * len(held), held
else:
    assert set(held) == {{(1, *held[0][1:])}}, held
print("tensorflow" in sys.modules)
"""


@pytest.mark.parametrize("outs", ["ab", slow("abcde")])
def test_runs_in_one_interpreter_leave_the_caller_as_it_was(any_launcher, outs, tmp_path):
    code = CALLER.format(launcher=any_launcher, outs=outs, agent=harness.TICKER)
    done = harness.python("-c", code, "-v", "--odd", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr


@pytest.mark.slow
@pytest.mark.reverb
def test_it_works_when_the_user_imports_tensorflow_and_reverb_first(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import tensorflow, reverb, gymnasium\ndef env():\n    return gymnasium.make('CartPole-v1')"
    )
    code = "import theirs, repertory; print(repertory.train('dqn', theirs.env, steps=1200).updates > 0)"
    done = harness.python("-c", code, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
