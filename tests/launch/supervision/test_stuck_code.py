"""Ctrl-C and the stall timeout, against code that swallows exceptions or never returns to Python."""

import functools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import harness
import jax_envs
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
@pytest.mark.parametrize(("presses", "seconds"), [(1, 30), (2, 8)])
def test_ctrl_c_ends_an_inline_run_whose_env_holds_the_gil(presses, seconds, tmp_path):
    out = tmp_path / "run"
    with harness.background("train", *faulty("gil", tmp_path), "--launcher", "inline", "--out", out) as run:
        harness.wait_until((tmp_path / "stuck").exists)
        family = psutil.Process(run.pid).children(recursive=True)
        for _ in range(presses):
            time.sleep(0.5)
            os.killpg(run.pid, signal.SIGINT)
        assert run.wait(seconds) == -signal.SIGKILL and "held Python's GIL" in run.stderr.read()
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
        assert sweep.wait(30) == 130
    assert not harness.survivors(out) and not (tmp_path / "all/seed=1").exists()
    assert bool(harness.checkpoints(out)) == (fault == "native")


def script(code, folder):
    """Runs Python code that may use the modules of `tests/support`."""
    head = f"import sys; sys.path.append({str(harness.SUPPORT)!r})\nimport agents, envs, repertory\n"
    return harness.python("-c", head + textwrap.dedent(code), cwd=folder)


@pytest.mark.slow
def test_with_no_signal_an_env_that_holds_the_gil_still_ends_the_run(tmp_path):
    code = """
    from repertory.launch.supervision import stalls
    stalls.SLOW_WORK_SECONDS = 10
    repertory.train(agents.ticker, lambda: envs.Faulty("gil"), launcher="inline", stall_timeout=2)
    """
    done = script(code, tmp_path)
    assert done.returncode == -signal.SIGKILL and "held Python's GIL" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_script_waits_for_a_native_call_that_is_only_slow(library, tmp_path):
    code = f"""
    import ctypes
    class Slow(envs.Constant):
        steps = 0
        def step(self, action):
            self.steps += 1
            if self.steps == 200:
                ctypes.{library}(None).pclose(popen(b"sleep 0.5; kill -INT $PPID; sleep 6", b"r"))
                self.__class__.step = envs.Constant.step
            return envs.Constant.step(self, action)
    popen = ctypes.CDLL(None).popen
    popen.restype = type("File", (ctypes.c_void_p,), {{}})
    try:
        repertory.train(agents.ticker, Slow, launcher="inline", envs_per_actor=1, eval_episodes=0, out="run")
    except KeyboardInterrupt:
        print("interrupted")
    """
    done = script(code, tmp_path)
    assert (done.returncode, done.stdout) == (0, "interrupted\n"), done.stderr
    assert harness.result(tmp_path / "run")["status"] == "stopped" and harness.checkpoints(tmp_path / "run")


@pytest.mark.slow
def test_a_sweep_that_is_busy_with_its_callback_at_ctrl_c_still_lets_its_runs_save(tmp_path):
    code = """
    import signal, time
    learning = set()
    def callback(row):
        if row["updates"] and len(learning) < 2 and len(learning.add(row["run"]) or learning) == 2:
            signal.raise_signal(signal.SIGINT)
            time.sleep(16)
    repertory.sweep(
        agents.ticker, envs.Paced, seeds=2, jobs=2, steps=10**8, launcher="inline", callback=callback, out="."
    )
    """
    assert "KeyboardInterrupt" in script(code, tmp_path).stderr
    for out in (tmp_path / "seed=0", tmp_path / "seed=1"):
        assert harness.final_state(out)["['count']"] == harness.result(out)["updates"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("by_signal", [False, True])
def test_a_compiled_run_whose_evaluation_never_ends_is_saved(by_signal, tmp_path):
    words = [harness.TICKER, f"{jax_envs.__file__}:Delayed", "--eval-env", f"{jax_envs.__file__}:Spinning"]
    words += ["--eval-every", 2000, "--stall-timeout", 300 if by_signal else 4, "--out", tmp_path]
    with harness.background("train", *words) as run:
        if by_signal:
            harness.wait_until(
                lambda: harness.is_learning(tmp_path) and harness.last(tmp_path, "env_steps") >= 2000
            )
            time.sleep(1)
            run.send_signal(signal.SIGINT)
        assert run.wait(100) == (130 if by_signal else 1)
    assert harness.final_state(tmp_path)["['count']"] == harness.result(tmp_path)["updates"] > 0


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
