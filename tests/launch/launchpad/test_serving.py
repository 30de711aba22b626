"""`serve`, `join` and `replay`, over loopback."""

import contextlib
import json
import signal
import socket
import threading
import time

import harness
import pytest

import repertory
from repertory import cli
from repertory.data.replay.service import Table
from repertory.launch.launchpad import connection, forwarding, joining, tls
from repertory.launch.launchpad.joining import ServerMonitor
from repertory.launch.launchpad.serving import Announcer, describe
from repertory.launch.supervision.signals import StopSignals
from repertory.runtime import cleanup
from repertory.workflows import preflight

pytestmark = pytest.mark.reverb
PACED = f"{harness.SUPPORT / 'envs.py'}:Paced"
OWN = ["--agent", harness.TICKER, "--env", PACED, "--actors", 1]


def serving(port, out, *flags):
    words = ["--port", port, "--actors", 0, "--eval-episodes", 0, "--checkpoint-every", 0.5, "--out", out]
    return harness.background("serve", harness.TICKER, PACED, *words, *flags)


def advance(out, updates=20):
    harness.wait_until(lambda: harness.is_learning(out))
    before = harness.last(out, "updates")
    harness.wait_until(lambda: harness.is_learning(out) and harness.last(out, "updates") > before + updates)


def await_actors(out, count):
    harness.wait_until(
        lambda: harness.is_learning(out) and harness.metrics(out)[-1].get("joined_actors") == count
    )


def test_an_actor_that_starts_first_feeds_the_run_and_exits_0_at_its_end(tmp_path):
    port = harness.free_port()
    with (
        harness.background("join", f"127.0.0.1:{port}", *OWN) as actor,
        serving(port, tmp_path, "--steps", 1000) as server,
    ):
        assert (server.wait(100), actor.wait(15)) == (0, 0), (server.stderr.read(), actor.stderr.read())
    assert harness.result(tmp_path)["env_steps"] >= 1000 and harness.result(tmp_path)["updates"] >= 200


@pytest.mark.slow
@pytest.mark.parametrize("source", ["rounds", "replay"])
def test_actors_come_and_go_with_distinct_seeds_and_outlast_the_learner(source, tmp_path):
    port, out, seeds = harness.free_port(), tmp_path / "run", tmp_path / "seeds"
    flags = ["--steps", "1e8", "--agent.source", source, "--envs-per-actor", 2]
    join = ["join", f"127.0.0.1:{port}", *OWN, "--env-kwargs", json.dumps({"seeds": str(seeds)})]
    with harness.background(*join) as stayer:
        with serving(port, out, *flags) as server:
            with harness.background(*join):
                await_actors(out, 2)
            await_actors(out, 1)  # Killed, perhaps with a lease.
            advance(out)
            harness.signal_and_await_replacement(out, "learner", signal.SIGKILL)
            server.send_signal(signal.SIGTERM)
            assert server.wait(30) == 143
        with serving(port, out, *flags) as server:  # As after a preemption.
            advance(out)
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), stayer.wait(15)) == (130, 0) and "Resuming" in server.stderr.read()
    listed = (
        seeds.read_text().split()
    )  # Each host also makes one copy, from the same seed, to read its spaces.
    assert len(listed) - 1 == len(set(listed)) == 1 + 2 * 2
    harness.assert_never_backwards(out)
    assert source == "replay" or set(harness.series(out, "most_lag")) == {0}


@pytest.mark.slow
def test_replay_on_a_host_of_its_own_outlasts_the_learner_and_can_be_lost_itself(tmp_path):
    port = harness.free_port()
    with (
        serving(port, tmp_path, "--replay-host", "127.0.0.1", "--steps", "1e8") as server,
        harness.background("join", f"127.0.0.1:{port}", *OWN) as actor,
    ):
        with harness.background("replay", "--port", port):
            advance(tmp_path)
            harness.signal_and_await_replacement(tmp_path, "learner", signal.SIGKILL)
        learner = harness.pid(tmp_path, "learner")
        with harness.background("replay", "--port", port) as replay:
            harness.wait_until(lambda: harness.pid(tmp_path, "learner") != learner)
            advance(tmp_path)
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), actor.wait(15), replay.wait(15)) == (130, 0, 0)
    assert harness.result(tmp_path)["restarts"] == 2


@pytest.mark.slow
def test_a_preempted_learners_own_nodes_are_not_misled_by_what_replays_host_still_holds(tmp_path):
    port = harness.free_port()
    flags = ["--replay-host", "127.0.0.1", "--steps", "1e8", "--actors", 1, "--agent.source", "rounds"]
    with harness.background("replay", "--port", port):
        for _ in range(2):
            with serving(port, tmp_path, *flags, "--agent.compile-seconds", 2) as server:
                advance(tmp_path, 5)
                server.send_signal(signal.SIGTERM)
                assert server.wait(30) == 143
        with harness.background("join", f"127.0.0.1:{port}", *OWN, "--patience", 4) as actor:
            assert actor.wait(40) == 1 and "is silent" in actor.stderr.read()


def test_a_port_in_use_is_refused_before_anything_is_written(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [
            "serve",
            harness.TICKER,
            PACED,
            "--port",
            str(taken.getsockname()[1]),
            "--out",
            str(tmp_path / "a"),
        ]
        assert cli.main(words) == 2 and "is in use" in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "Cannot read the key"),
        (b" \n", "is empty"),
        (b"hunter2", "is not a key"),
        (b"\xff\x00", "is not a key"),
    ],
)
@pytest.mark.parametrize("command", ["serve", "join", "replay"])
def test_a_bad_key_file_is_refused_before_anything_starts(command, contents, message, tmp_path, capsys):
    port, out, key = str(harness.free_port()), str(tmp_path / "run"), tmp_path / "key"
    if contents is not None:
        key.write_bytes(contents)
    words = {
        "serve": [harness.TICKER, PACED, "--port", port, "--out", out],
        "join": [f"127.0.0.1:{port}", "--out", out],
        "replay": ["--port", port],
    }
    assert cli.main([command, *words[command], "--key", str(key)]) == 2
    said = capsys.readouterr().err
    assert message in said and str(key) in said and "hunter2" not in said and not (tmp_path / "run").exists()


def test_a_key_without_a_port_is_refused(tmp_path):
    with pytest.raises(ValueError, match="key needs a port"):
        repertory.train(harness.TICKER, PACED, key=tmp_path / "key", out=tmp_path / "run")


@pytest.mark.slow
def test_a_replay_host_keeps_its_key_when_it_restarts_and_a_learner_with_another_is_refused(tmp_path):
    port, out, key = harness.free_port(), tmp_path / "run", tmp_path / "key"
    key.write_bytes(tls.generate_key())
    flags = ["--replay-host", "127.0.0.1", "--steps", 500, "--actors", 1]
    with harness.background("replay", "--port", port, "--key", "key", cwd=tmp_path) as replay:
        assert str(key) in replay.stderr.readline()
        with serving(port, out, *flags) as server:
            assert server.wait(60) == 2 and "Wrong key" in server.stderr.read() and not out.exists()
        with serving(port, out, *flags, "--key", key) as server:
            assert (server.wait(100), replay.wait(15)) == (0, 0)
        assert "which has the wrong key" in replay.stderr.read()
    secret, files = key.read_bytes().splitlines()[1], [each for each in out.rglob("*") if each.is_file()]
    assert files and not any(secret in each.read_bytes() for each in files)


def test_another_version_is_refused_and_a_server_that_never_comes_is_given_up(tmp_path, capsys):
    from repertory.data.replay import reverb_extension, reverb_service

    port, table = harness.free_port(), Table(item_bytes=1, size=1, min_diff=0, max_diff=1)
    assert cli.main(["join", f"127.0.0.1:{port}", "--patience", "0.5"]) == 1
    assert cli.main(["join", "127.0.0.1"]) == 2
    with (
        cleanup.private_folder() as folder,
        forwarding.Gateway(port, tls.load_key(None), reverb_extension.path_in(folder), print),
    ):
        tag, boards = reverb_service.Tag("9.9"), [connection.DESCRIPTION]
        server = reverb_service.serve(table, folder, str(tmp_path), tag, boards)
        assert cli.main(["join", f"127.0.0.1:{port}", "--patience", "20"]) == 2
        server.stop()
    said = capsys.readouterr().err
    assert "Gave up after" in said and "HOST:PORT" in said
    assert f"runs Repertory '9.9', and this host has '{repertory.__version__}'" in said


@pytest.mark.parametrize("command", ["serve", "join"])
def test_a_call_in_progress_ends_before_the_command_does(command, tmp_path, monkeypatch):
    """A Reverb call that returned while Python was shutting down would abort the process."""
    port, connect, began, callers = harness.free_port(), connection.connect, threading.Event(), []

    def connect_slowly(path):
        callers.append(threading.current_thread())
        began.set()
        time.sleep(0.2)
        return connect(path)

    monkeypatch.setattr(connection, "connect", connect_slowly)
    with forwarding.Tunnel(f"127.0.0.1:{port}", tls.load_key(None)) as tunnel:
        if command == "serve":
            layers = [({"port": port}, "")]
            polling = Announcer(
                *preflight.prepare("dqn", "CartPole-v1", tmp_path, layers, print)[:2], StopSignals()
            )
        else:
            polling = contextlib.closing(ServerMonitor(tunnel, patience=10))
        with polling:
            assert began.wait(10)
        assert not any(thread.is_alive() for thread in callers)


@pytest.fixture(scope="module")
def description(tmp_path_factory):
    out = tmp_path_factory.mktemp("unused")
    return describe(*preflight.prepare("dqn", "CartPole-v1", out, [({"port": 1}, "")], print)[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent": "planted.py:make"}, "custom agent"),
        ({"agent": "planted:make"}, "custom agent"),
        ({"agent": "dqn+planted.py:make"}, "custom agent"),
        ({"env": "planted:CartPole-v1"}, "custom environment"),
        ({"env": "planted.py:make"}, "custom environment"),
        ({"env_kwargs": {"inner": ["planted:make"]}}, "may name files or code"),
        ({"env": "Acrobot-v1"}, "disagree on the environment's spaces"),
        ({"hidden": [3]}, "disagree on the policy's parameters"),
        ({"pack": 2}, "disagree on the items"),
        ({"pack": "lots"}, "The server's agent.pack should be"),
        ({"shapes": None}, "incomplete"),
    ],
)
def test_join_runs_no_code_that_the_server_names_and_checks_shapes(
    description, change, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    sent = json.loads(json.dumps(description))
    for name, value in change.items():
        next(part for part in (sent, sent["settings"], sent["settings"]["agent"]) if name in part)[name] = (
            value
        )
    with pytest.raises(ValueError, match=message):
        joining.joined_job(sent, tmp_path, None, None, {"actors": 1})
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_run_neither_stores_its_keys_path_nor_takes_one_from_its_folder(tmp_path, capsys):
    key, out = tmp_path / "first.key", tmp_path / "run"
    key.write_bytes(tls.generate_key())
    options = {"actors": 1, "eval_episodes": 0, "port": harness.free_port()}
    repertory.train(harness.TICKER, PACED, steps=100, key=key, out=out, **options)
    stored = (out / "config.toml").read_text()
    assert key.name in capsys.readouterr().err and key.name not in stored + harness.manifest(out)["settings"]
    (out / "config.toml").write_text(f'key = "{key}"\n{stored}')
    assert repertory.resume(out, steps=1000, trust=True).env_steps >= 1000
    assert str(tls.load_key(None).path) in capsys.readouterr().err
