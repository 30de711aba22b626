"""What a terminal or a shell can do to a run: hang up, close its output, or pause it."""

import os
import signal
import subprocess
import sys
import time

import harness
import psutil
import pytest

LONG = ["train", harness.TICKER, f"{harness.SUPPORT / 'envs.py'}:Paced", "--steps", "1e8"]
AWKWARD = harness.SUPPORT / "awkward_envs.py"
WITH_SIGHUP = ["env", "--default-signal=HUP"]


def test_a_hang_up_saves_the_run_even_when_it_comes_twice(launcher, tmp_path):
    with harness.background(*LONG, "--launcher", launcher, "--out", tmp_path, inside=WITH_SIGHUP) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        for _ in range(2):
            run.send_signal(signal.SIGHUP)
            time.sleep(0.02)
        assert run.wait(10) == 129
    assert harness.final_state(tmp_path)["['count']"] == harness.result(tmp_path)["updates"] > 0
    assert not harness.survivors(tmp_path)


@pytest.mark.slow
def test_a_terminal_that_closes_under_the_live_display_leaves_a_saved_run(launcher, tmp_path):
    terminal, runs_end = os.openpty()
    command = [*WITH_SIGHUP, "setsid", "--ctty", sys.executable, "-m", "repertory", *LONG]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], runs_end)
    with subprocess.Popen(
        [*command, "--launcher", launcher, "--out", tmp_path], env={**os.environ, "TERM": "xterm"}, **streams
    ) as run:
        try:
            os.close(runs_end)
            harness.wait_until(lambda: os.read(terminal, 2**16) and harness.is_learning(tmp_path))
            os.close(terminal)
            assert run.wait(10) == 129
        finally:
            run.kill()
    assert harness.final_state(tmp_path)["['count']"] == harness.result(tmp_path)["updates"] > 0


@pytest.mark.slow
def test_under_nohup_a_hang_up_is_ignored(launcher, tmp_path):
    options = {"inside": ["nohup"], "stdout": subprocess.DEVNULL}
    with harness.background(*LONG, "--launcher", launcher, "--out", tmp_path, **options) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        for pid in {run.pid, *(node["pid"] for node in harness.nodes(tmp_path))}:
            os.kill(pid, signal.SIGHUP)
        time.sleep(3)
        run.send_signal(signal.SIGTERM)
        assert run.wait(10) == 143 and harness.result(tmp_path)["restarts"] == 0


@pytest.mark.parametrize(
    "ending", ["| true", pytest.param("2>&1 | true", marks=pytest.mark.slow), ">&- 2>&-"]
)
def test_a_closed_output_does_not_fail_an_env_that_prints(ending, tmp_path):
    words = ["train", harness.TICKER, f"{AWKWARD}:Chatty", "--steps", "500", "--launcher", "inline"]
    command = ["bash", "-o", "pipefail", "-c", f'"$@" {ending}', "bash", sys.executable, "-m", "repertory"]
    done = subprocess.run([*command, *words, "--out", tmp_path], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert (harness.result(tmp_path)["status"], harness.result(tmp_path)["restarts"]) == ("finished", 0)


@pytest.mark.slow
def test_ctrl_z_pauses_every_node_and_the_run_then_goes_on(any_launcher, tmp_path):
    def all_are(stopped):
        found = {psutil.Process(node["pid"]).status() for node in harness.nodes(tmp_path)}
        return {status == psutil.STATUS_STOPPED for status in found} == {stopped}

    words = ["--launcher", any_launcher, "--stall-timeout", 3, "--actors", 1, "--eval-episodes", 0]
    with harness.background(*LONG, *words, "--out", tmp_path) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        # The kernel drops an unhandled SIGTSTP for a process that has no shell, so inline gets its effect.
        run.send_signal(signal.SIGSTOP if any_launcher == "inline" else signal.SIGTSTP)
        harness.wait_until(lambda: all_are(stopped=True), 5)
        time.sleep(5)
        updates = harness.last(tmp_path, "updates")
        run.send_signal(signal.SIGCONT)
        harness.wait_until(
            lambda: all_are(stopped=False) and harness.last(tmp_path, "updates") > updates + 50
        )
        run.send_signal(signal.SIGTERM)
        assert run.wait(10) == 143 and harness.result(tmp_path)["restarts"] == 0


@pytest.mark.slow
def test_no_process_that_an_env_left_behind_outlives_a_killed_run(launcher, tmp_path):
    out, pids = tmp_path / "run", tmp_path / "pids"
    words = [f"{AWKWARD}:LeavesAProcess", "--env-kwargs", f'{{"pids": "{pids}"}}', "--launcher", launcher]
    with harness.background("train", harness.TICKER, *words, "--steps", "1e8", "--out", out) as run:
        harness.wait_until(lambda: harness.is_learning(out))
        helpers = list(map(int, pids.read_text().split()))
        assert len(helpers) > 2 and all(map(harness.is_alive, helpers))
        run.kill()
        harness.wait_until(lambda: not any(map(harness.is_alive, helpers)), 10)
