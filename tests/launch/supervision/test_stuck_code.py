"""Ctrl-C and the stall timeout, against code that swallows exceptions or never returns to Python."""

import os
import signal
import subprocess
import sys
import time

import harness
import jax_envs
import launching
import pytest

import repertory

slow = pytest.mark.slow


def stuck_once(fault, folder):
    flags = ["--launcher", "inline", "--actors", 1, "--eval-episodes", 0]
    return [harness.TICKER, *launching.faulty_once(fault, folder), *flags]


def wait_until_stuck(folder, out):
    harness.wait_until(lambda: (folder / "fault").exists() and harness.is_learning(out))


@slow
@pytest.mark.ci
def test_ctrl_c_saves_a_run_whose_env_is_stuck_in_native_code(tmp_path):
    out = tmp_path / "run"
    with harness.background("train", *stuck_once("native", tmp_path), "--out", out) as run:
        wait_until_stuck(tmp_path, out)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(30) == 130
    assert harness.result(out)["status"] == "stopped" and not harness.survivors(out)
    launching.assert_saved(out)
    assert repertory.resume(out, steps=1000, launcher="inline").status == "finished"


@slow
def test_an_inline_run_that_stalls_in_native_code_saves_and_names_the_line(tmp_path):
    words = [*stuck_once("native", tmp_path), "--stall-timeout", 3, "--out", tmp_path / "run"]
    done = harness.python("-m", "repertory", "train", *words)
    assert done.returncode == 1 and harness.result(tmp_path / "run")["status"] == "failed"
    assert "actor 0 was stuck for" in done.stderr and "envs.py, line" in done.stderr
    launching.assert_saved(tmp_path / "run")


@slow
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_a_command_whose_env_holds_the_gil_and_a_second_press_ends_it_sooner(presses, tmp_path):
    with harness.background("train", *stuck_once("gil", tmp_path), "--out", tmp_path / "run") as run:
        harness.wait_until((tmp_path / "fault").exists)
        family = launching.descendants(run)
        for _ in range(presses):
            time.sleep(0.5)
            os.killpg(run.pid, signal.SIGINT)
        assert run.wait(60) == -signal.SIGKILL
        said = run.stderr.read()
    assert "held Python's GIL" in said and ("Waiting for native code to return" in said) == (presses == 1)
    launching.await_gone(family)


@slow
def test_with_no_signal_code_that_holds_the_gil_is_still_ended(tmp_path):
    code = """
    import time, envs
    from repertory.launch.supervision import signals, stalls
    stalls.SLOW_WORK_SECONDS = 1
    with signals.StopSignals(), stalls.giving_up_after(2):
        time.sleep(0.75)  # The monitor hears of the limit at the next tick.
        envs.deadlock(holds_gil=True)
    """
    done = launching.script(code, tmp_path)
    assert done.returncode == -signal.SIGKILL and "held Python's GIL" in done.stderr


@slow
def test_a_sweep_restarts_runs_that_are_stuck_and_finishes_every_seed(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, envs\n"
        "def make():\n"
        "    fault = 'gil' if os.path.exists('all/seed=1') else 'native'\n"
        "    return envs.Faulty(fault, once=fault)\n"
    )
    words = [harness.TICKER, "stuck.py:make", "--launcher", "inline", "--actors", 1, "--eval-episodes", 0]
    words += ["--envs-per-actor", 12, "--stall-timeout", 3, "--steps", 1000, "--seeds", 2, "--jobs", 1]
    done = harness.python(
        "-m", "repertory", "sweep", *words, "--out", "all", cwd=tmp_path, env=launching.environment()
    )
    assert done.returncode == 0 and (tmp_path / "native").exists() and (tmp_path / "gil").exists(), (
        done.stderr
    )
    for out in (tmp_path / "all/seed=0", tmp_path / "all/seed=1"):
        (cause,) = launching.restarts(out)
        assert harness.result(out)["status"] == "finished" and "was stuck for" in cause and "envs.py" in cause


IMPATIENT_COMMAND = """
from repertory import cli
from repertory.launch.supervision import gil_monitor
gil_monitor.SECONDS_TO_STOP = 4
raise SystemExit(cli.main())
"""


@slow
@pytest.mark.parametrize("fault", ["native", "gil"])
def test_ctrl_c_ends_a_sweep_with_a_stuck_run(fault, tmp_path):
    out = tmp_path / "all/seed=0"
    words = ["sweep", *stuck_once(fault, tmp_path), "--seeds", 2, "--jobs", 1, "--out", out.parent]
    with subprocess.Popen([sys.executable, "-c", IMPATIENT_COMMAND, *map(str, words)]) as sweep:
        try:
            wait_until_stuck(tmp_path, out)
            sweep.send_signal(signal.SIGINT)
            assert sweep.wait(60) == 130
        finally:
            sweep.kill()
    assert not harness.survivors(out) and not (tmp_path / "all/seed=1").exists()
    assert bool(harness.checkpoints(out)) == (fault == "native")


@slow
def test_a_sweep_that_is_busy_with_its_callback_at_ctrl_c_still_lets_its_runs_save(tmp_path):
    code = """
    import signal, time, agents, envs, repertory
    from repertory.workflows.sweeps import pool
    pool.SECONDS_TO_STOP, learning = 4, set()
    def callback(row):
        if row["updates"] and len(learning) < 2 and len(learning.add(row["run"]) or learning) == 2:
            signal.raise_signal(signal.SIGINT)
            time.sleep(5)
    options = dict(seeds=2, jobs=2, steps=10**8, eval_episodes=0, launcher="inline", out=".")
    repertory.sweep(agents.ticker, envs.Paced, callback=callback, **options)
    """
    assert "KeyboardInterrupt" in launching.script(code, tmp_path).stderr
    for out in (tmp_path / "seed=0", tmp_path / "seed=1"):
        launching.assert_saved(out)


@slow
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_script_waits_for_a_native_call_that_is_only_slow(library, tmp_path):
    code = f"""
    import ctypes, agents, envs, repertory
    class Slow(envs.Constant):
        steps = 0
        def step(self, action):
            self.steps += 1
            if self.steps == 200:
                ctypes.{library}(None).pclose(popen(b"sleep 0.2; kill -INT $PPID; sleep 4.5", b"r"))
            return super().step(action)
    popen = ctypes.CDLL(None).popen
    popen.restype = type("File", (ctypes.c_void_p,), {{}})
    try:
        repertory.train(agents.ticker, Slow, launcher="inline", envs_per_actor=1, eval_episodes=0, out="run")
    except KeyboardInterrupt:
        print("interrupted")
    """
    done = launching.script(code, tmp_path)
    assert (done.returncode, done.stdout) == (0, "interrupted\n"), done.stderr
    assert harness.result(tmp_path / "run")["status"] == "stopped" and harness.checkpoints(tmp_path / "run")


@slow
@pytest.mark.parametrize("by_signal", [False, True])
def test_a_compiled_run_whose_evaluation_never_ends_is_saved(by_signal, tmp_path):
    words = [harness.TICKER, f"{jax_envs.__file__}:Delayed", "--eval-env", f"{jax_envs.__file__}:Spinning"]
    words += ["--eval-every", 2000, "--stall-timeout", 300 if by_signal else 3, "--out", tmp_path]
    with harness.background("train", *words) as run:
        if by_signal:
            harness.wait_until(
                lambda: harness.is_learning(tmp_path) and harness.last(tmp_path, "env_steps") >= 2000
            )
            time.sleep(1)
            run.send_signal(signal.SIGINT)
        assert run.wait(100) == (130 if by_signal else 1)
    launching.assert_saved(tmp_path)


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


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("train", "collector"),
        *(pytest.param("train", kind, marks=slow) for kind in list(START_UPS)[1:]),
        pytest.param("sweep", "bare_except", marks=slow),
    ],
)
def test_ctrl_c_during_start_up_ends_the_command_whatever_code_it_lands_in(command, kind, tmp_path):
    words = [command, harness.TICKER, env_file(kind, tmp_path), "--steps", "1e8", "--out", tmp_path / "run"]
    with harness.background(*words, "--launcher", "inline") as run:
        assert run.wait(60) == 130
    assert not list(tmp_path.rglob("metrics.jsonl"))


@slow
@pytest.mark.parametrize("kind", ["collector", "import_error"])
def test_a_script_gets_its_keyboard_interrupt_whatever_code_it_lands_in(kind, tmp_path):
    call = f"repertory.train('dqn', {env_file(kind, tmp_path)!r}, steps=10**8, out='run')"
    code = f"import repertory\ntry:\n    {call}\nexcept KeyboardInterrupt:\n    print('interrupted')"
    done = launching.script(code, tmp_path)
    assert (done.returncode, done.stdout) == (0, "interrupted\n"), done.stderr
