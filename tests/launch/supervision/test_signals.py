"""Signals, and what a terminal or a shell can do to a run: hang up, close its output, or pause it."""

import os
import signal
import subprocess
import sys
import time

import harness
import launching
import pytest

WITH_SIGHUP = ["env", "--default-signal=HUP"]


def pids(out):
    return {node["pid"] for node in harness.nodes(out)}


@pytest.mark.timing
@pytest.mark.parametrize(("launcher", "number"), [("inline", signal.SIGTERM), ("processes", signal.SIGINT)])
def test_a_signal_saves_the_run_within_5_s_even_though_its_env_hangs(launcher, number, tmp_path):
    out = tmp_path / "run"
    words = [*launching.faulty_once("hang", tmp_path), *launching.ENDLESS, "--launcher", launcher]
    with harness.background("train", harness.TICKER, *words, "--out", out) as run:
        harness.wait_until(lambda: (tmp_path / "fault").exists() and harness.is_learning(out))
        os.killpg(run.pid, number)
        assert run.wait(5) == 128 + number
    assert harness.result(out)["status"] == "stopped" and not harness.survivors(out)
    launching.assert_saved(out)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_frozen_learner(tmp_path):
    with harness.background(*launching.endless(), "--out", tmp_path) as run:
        launching.await_learning(tmp_path)
        os.kill(harness.pid(tmp_path, "learner"), signal.SIGSTOP)
        run.send_signal(signal.SIGINT)  # Alone, it would end the run as failed, once the learner is given up.
        time.sleep(0.5)
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
    assert harness.result(tmp_path)["status"] == "stopped" and not harness.survivors(tmp_path)


@pytest.mark.slow
@pytest.mark.reverb  # Launchpad has handlers of its own, which each node must replace.
def test_sigterm_to_every_process_at_once_still_saves_the_run(tmp_path):
    words = [harness.TICKER, launching.PACED, *launching.ENDLESS, "--replay-process"]
    words += ["--agent.update-seconds", 0.3]
    with harness.background("train", *words, "--out", tmp_path) as run:
        launching.await_learning(tmp_path)
        for pid in [*pids(tmp_path), run.pid]:
            os.kill(pid, signal.SIGTERM)
        assert run.wait(30) == 143
    launching.assert_saved(tmp_path)
    assert not harness.survivors(tmp_path)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_nodes_to_start(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time, envs\n"
        "time.sleep(100 if 'REPERTORY_LAUNCHER_PID' in os.environ else 0)\n"
        "def make():\n    return envs.Constant()\n"
    )
    out, words = tmp_path / "run", ["train", harness.TICKER, "slow.py:make", "--launcher", "processes"]
    with harness.background(*words, "--out", out, cwd=tmp_path, env=launching.environment()) as run:
        harness.wait_until((out / "nodes.json").exists)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(30) == 130
    assert harness.result(out)["status"] == "stopped" and not harness.survivors(out)


def test_a_signals_handler_can_ask_whether_to_stop_while_the_node_waits_for_that(tmp_path):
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
    done = launching.script(code, tmp_path)
    assert done.stdout.split() == ["False", "True"], done.stderr


def test_a_signal_to_a_forked_process_is_not_taken_for_one_to_the_run(tmp_path):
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
    done = launching.script(code, tmp_path)
    assert done.stdout.split() == ["-15", "0"], done.stderr


def test_only_a_users_second_signal_ends_the_work_at_once(tmp_path):
    code = """
    import signal
    from signal import SIGHUP, SIGINT, SIGTERM
    from repertory.launch.supervision.signals import StopSignals
    signal.signal(SIGHUP, signal.SIG_DFL)
    for pair in (SIGHUP, SIGHUP), (SIGHUP, SIGTERM), (SIGTERM, SIGHUP), (SIGHUP, SIGINT), (SIGINT, SIGINT):
        try:
            with StopSignals() as signals:
                list(map(signal.raise_signal, pair))
            print(signals.received)
        except (KeyboardInterrupt, SystemExit) as stop:
            print(repr(stop))
    """
    done = launching.script(code, tmp_path)
    assert done.stdout.split() == ["1", "1", "15", "SystemExit(129)", "KeyboardInterrupt()"], done.stderr


def test_a_terminal_that_closes_under_the_live_display_leaves_a_saved_run(tmp_path):
    terminal, runs_end = os.openpty()
    words = ["-m", "repertory", *launching.endless(), "--out", tmp_path]
    command = [*WITH_SIGHUP, "setsid", "--ctty", sys.executable, *map(str, words)]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], runs_end)
    with subprocess.Popen(command, env={**os.environ, "TERM": "xterm"}, **streams) as run:
        try:
            os.close(runs_end)
            harness.wait_until(lambda: os.read(terminal, 2**16) and harness.is_learning(tmp_path))
            os.close(terminal)
            run.send_signal(signal.SIGHUP)  # A shell passes the terminal's signal on, so it comes twice.
            assert run.wait(30) == 129
        finally:
            run.kill()
    launching.assert_saved(tmp_path)
    assert not harness.survivors(tmp_path)


@pytest.mark.slow
def test_neither_a_hang_up_under_nohup_nor_a_long_pause_is_a_fault(tmp_path):
    words = [*launching.endless(), "--stall-timeout", 4, "--out", tmp_path]
    with harness.background(*words, inside=["nohup"], stdout=subprocess.DEVNULL) as run:
        launching.await_learning(tmp_path)
        for pid in {run.pid, *pids(tmp_path)}:
            os.kill(pid, signal.SIGHUP)
        launching.await_updates(tmp_path)
        run.send_signal(signal.SIGTSTP)
        launching.await_paused(tmp_path)
        time.sleep(5)
        run.send_signal(signal.SIGCONT)
        launching.await_updates(tmp_path)
        run.send_signal(signal.SIGTERM)
        assert run.wait(30) == 143 and harness.result(tmp_path)["restarts"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["2>&1 | true", ">&- 2>&-"])
def test_a_closed_output_does_not_fail_an_env_that_prints(ending, tmp_path):
    chatty = f"{harness.SUPPORT / 'awkward_envs.py'}:Chatty"
    words = ["train", harness.TICKER, chatty, "--steps", "500", "--launcher", "inline", "--out", tmp_path]
    command = ["bash", "-o", "pipefail", "-c", f'"$@" {ending}', "bash", sys.executable, "-m", "repertory"]
    assert subprocess.run([*command, *words], timeout=100).returncode == 0
    assert (harness.result(tmp_path)["status"], harness.result(tmp_path)["restarts"]) == ("finished", 0)
