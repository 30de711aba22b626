"""Ctrl-C and the stall timeout, against code that swallows exceptions or never returns to Python."""

import functools
import json
import os
import signal
import subprocess
import sys

import harness
import psutil
import pytest

import repertory

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
FAULTY = f"{harness.SUPPORT / 'envs.py'}:Faulty"


def faulty(fault, folder):
    """The words for an environment of which one copy gets stuck, once. It first writes `folder/stuck`."""
    kwargs = json.dumps({"fault": fault, "once": str(folder / "stuck")})
    return [harness.TICKER, FAULTY, "--env-kwargs", kwargs, "--envs-per-actor", 12, "--eval-episodes", 0]


def wait_until_stuck(folder, out):
    harness.wait_until(lambda: (folder / "stuck").exists() and harness.is_learning(out))


@pytest.mark.parametrize(
    ("launcher", "fault", "number"),
    [
        ("inline", "native", signal.SIGINT),
        slow("inline", "native", signal.SIGTERM),
        slow("processes", "native", signal.SIGINT),
        slow("processes", "gil", signal.SIGINT),
    ],
)
def test_a_signal_saves_a_run_whose_env_is_stuck_in_native_code(launcher, fault, number, tmp_path):
    out, words = tmp_path / "run", [*faulty(fault, tmp_path), "--launcher", launcher, "--actors", 1]
    with harness.background("train", *words, "--out", out) as run:
        wait_until_stuck(tmp_path, out)
        os.killpg(run.pid, number)
        assert run.wait(15) == 128 + number
    assert harness.result(out)["status"] == "stopped" and not harness.survivors(out)
    assert harness.final_state(out)["['count']"] == harness.result(out)["updates"] > 0
    assert repertory.resume(out, steps=1000, launcher="inline").status == "finished"


@pytest.mark.slow
def test_an_inline_run_that_stalls_in_native_code_saves_and_names_the_line(tmp_path):
    words = [*faulty("native", tmp_path), "--launcher", "inline", "--stall-timeout", 2]
    done = harness.python("-m", "repertory", "train", *words, "--out", tmp_path / "run")
    assert done.returncode == 1 and harness.result(tmp_path / "run")["status"] == "failed"
    assert "actor 0 was stuck for" in done.stderr and "envs.py, line" in done.stderr
    assert harness.final_state(tmp_path / "run")["['count']"] > 0


@pytest.mark.slow
def test_ctrl_c_ends_an_inline_run_whose_env_holds_the_gil(tmp_path):
    out = tmp_path / "run"
    with harness.background("train", *faulty("gil", tmp_path), "--launcher", "inline", "--out", out) as run:
        harness.wait_until((tmp_path / "stuck").exists)
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(20) == -signal.SIGKILL and "held Python's GIL" in run.stderr.read()
    harness.wait_until(lambda: not any(harness.is_alive(each.pid) for each in family), 5)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [pytest.param("native", marks=pytest.mark.ci), "gil"])
def test_a_sweep_restarts_a_run_that_is_stuck_and_finishes_every_seed(fault, tmp_path):
    words = [*faulty(fault, tmp_path), "--launcher", "inline", "--stall-timeout", 3, "--steps", 1000]
    done = harness.python("-m", "repertory", "sweep", *words, "--seeds", 2, "--out", tmp_path / "all")
    assert done.returncode == 0 and "was stuck for" in done.stderr and "envs.py" in done.stderr, done.stderr
    results = [harness.result(tmp_path / f"all/seed={seed}") for seed in (0, 1)]
    assert [(each["status"], each["restarts"]) for each in results] == [("finished", 1), ("finished", 0)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["native", "gil"])
def test_ctrl_c_ends_a_sweep_with_a_stuck_run(fault, tmp_path):
    words, out = [*faulty(fault, tmp_path), "--launcher", "inline", "--seeds", 2], tmp_path / "all/seed=0"
    with harness.background("sweep", *words, "--out", out.parent) as sweep:
        wait_until_stuck(tmp_path, out)
        os.killpg(sweep.pid, signal.SIGINT)
        assert sweep.wait(20) == 130
    assert not harness.survivors(out) and not (tmp_path / "all/seed=1").exists()
    assert bool(harness.checkpoints(out)) == (fault == "native")


# Each is the body of a file with an environment's factory. It gets a Ctrl-C while it is imported.
START_UPS = {
    "collector": "gc.callbacks.append(lambda *_: gc.callbacks.pop() and ctrl_c())\ngc.collect()",
    "bare_except": "try:\n    ctrl_c()\nexcept BaseException:\n    pass",
    "import_error": "try:\n    ctrl_c()\nexcept BaseException:\n    raise ImportError('failed')",
    "retry_loop": "while True:\n    try:\n        ctrl_c()\n    except BaseException:\n        pass",
    "native": "threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()\nenvs.deadlock()",
    "thread": "threading.Thread(target=time.sleep, args=[1000]).start()\nctrl_c()",
}
START_UP = """
import gc, os, signal, sys, threading, time
sys.path.append({support!r})
import envs
make = envs.Constant
def ctrl_c():
    signal.raise_signal(signal.SIGINT)
    time.sleep(0.01)
{body}
"""


def env_file(kind, folder):
    (folder / "theirs.py").write_text(START_UP.format(support=str(harness.SUPPORT), body=START_UPS[kind]))
    return f"{folder / 'theirs.py'}:make"


@pytest.mark.parametrize("command", ["train", slow("sweep")])
@pytest.mark.parametrize("kind", ["collector", *map(slow, list(START_UPS)[1:])])
def test_ctrl_c_during_start_up_ends_the_command_whatever_code_it_lands_in(command, kind, tmp_path):
    words = [command, harness.TICKER, env_file(kind, tmp_path), "--steps", "1e8", "--out", tmp_path / "run"]
    with harness.background(*words, "--launcher", "inline") as run:
        assert run.wait(60) == 130
    assert not list(tmp_path.rglob("metrics.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["collector", "import_error"])
def test_a_script_gets_its_keyboard_interrupt_whatever_code_it_lands_in(kind, tmp_path):
    call = f"repertory.train('dqn', {env_file(kind, tmp_path)!r}, steps=10**8, out={str(tmp_path / 'run')!r})"
    code = f"import repertory\ntry:\n    {call}\nexcept KeyboardInterrupt:\n    print('interrupted')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "interrupted\n"), done.stderr


def test_a_signal_to_a_forked_process_is_not_taken_for_one_to_the_run():
    code = """
import os, signal, time
from repertory.launch.supervision.signals import StopSignals
with StopSignals() as signals:
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    time.sleep(0.5)
print(signals.received)
"""
    done = harness.python("-c", code)
    assert done.stdout.split() == ["-15", "0"], done.stderr
