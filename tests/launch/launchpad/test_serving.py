"""`serve`, `join` and `replay`, over loopback."""

import contextlib
import json
import signal
import socket
import threading
import time

import harness
import launching
import pytest
from launching import PACED, await_joined_actors, await_updates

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
OWN = ["--agent", harness.TICKER, "--env", PACED, "--actors", 1]


def serving(port, out, *flags):
    words = ["--port", port, "--actors", 0, "--eval-episodes", 0, "--checkpoint-every", 0.5, "--out", out]
    return harness.background("serve", harness.TICKER, PACED, *words, *flags)


@pytest.mark.slow
@pytest.mark.ci
def test_an_actor_that_starts_first_teaches_the_run_its_task_and_exits_0_at_its_end(tmp_path):
    port, env, home = harness.free_port(), f"{launching.ENVS}:Delayed", tmp_path / "joined"
    words = ["--steps", 3000, "--agent.hidden", 32, "--agent.warmup", 200, "--agent.learning-rate", 3e-3]
    words += ["--port", port, "--actors", 0, "--out", tmp_path / "run"]
    home.mkdir()
    with (
        harness.background("join", f"127.0.0.1:{port}", "--env", env, "--actors", 1, cwd=home) as actor,
        harness.background("serve", "dqn", env, *words) as server,
    ):
        assert (server.wait(100), actor.wait(30)) == (0, 0), (server.stderr.read(), actor.stderr.read())
    result = harness.result(tmp_path / "run")
    assert result["env_steps"] >= 3000 and result["eval_return"] == 1 and not list(home.iterdir())


@pytest.mark.slow
def test_actors_come_and_go_with_distinct_seeds_and_outlast_the_learner(tmp_path):
    port, out, seeds = harness.free_port(), tmp_path / "run", tmp_path / "seeds"
    flags = ["--steps", "1e8", "--agent.source", "rounds", "--envs-per-actor", 2]
    join = ["join", f"127.0.0.1:{port}", *OWN, "--env-kwargs", json.dumps({"seeds": str(seeds)})]
    with harness.background(*join) as stayer:
        with serving(port, out, *flags) as server:
            with harness.background(*join):
                await_joined_actors(out, 2)
            await_joined_actors(out, 1)  # Killed, perhaps with a lease.
            await_updates(out)
            server.send_signal(signal.SIGTERM)
            assert server.wait(30) == 143
        with serving(port, out, *flags) as server:  # As after a preemption.
            await_updates(out)
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), stayer.wait(15)) == (130, 0) and "Resuming" in server.stderr.read()
    # Each host also makes one copy, from the same seed, to read its spaces.
    listed = seeds.read_text().split()
    assert len(listed) - 1 == len(set(listed)) == 1 + 2 * 2
    harness.assert_never_backwards(out)
    assert set(harness.series(out, "most_lag")) == {0}


@pytest.mark.slow
def test_replay_on_a_host_of_its_own_keeps_its_key_outlasts_the_learner_and_can_be_lost_itself(tmp_path):
    port, out, key = harness.free_port(), tmp_path / "run", tmp_path / "first.key"
    key.write_bytes(tls.generate_key())
    flags = ["--replay-host", "127.0.0.1", "--steps", "1e8", "--actors", 1, "--agent.source", "rounds"]
    with contextlib.ExitStack() as stack:
        with harness.background("replay", "--port", port, "--key", key.name, cwd=tmp_path) as replay:
            assert str(key) in replay.stderr.readline()
            with pytest.raises(ValueError, match="Wrong key"):
                repertory.train(harness.TICKER, PACED, replay_host="127.0.0.1", port=port, out=out)
            assert not out.exists()
            server = stack.enter_context(serving(port, out, *flags, "--key", key))
            launching.await_checkpoint(out)
            harness.signal_and_await_replacement(out, "learner", signal.SIGKILL)
            learner = harness.pid(out, "learner")
        with harness.background("replay", "--port", port, "--key", key) as replay:
            harness.wait_until(lambda: harness.pid(out, "learner") != learner)
            await_updates(out)
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), replay.wait(30)) == (130, 0)
    assert harness.result(out)["restarts"] == 2 and set(harness.series(out, "most_lag")) == {0}
    secret, files = key.read_bytes().splitlines()[1], [each for each in out.rglob("*") if each.is_file()]
    assert files and not any(secret in each.read_bytes() for each in files)
    assert key.name not in (out / "config.toml").read_text() + str(harness.manifest(out))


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
    ("command", "contents", "message"),
    [
        ("serve", None, "Cannot read the key"),
        ("join", b" \n", "is empty"),
        ("replay", b"hunter2", "is not a key"),
        ("join", b"\xff\x00", "is not a key"),
    ],
)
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


def test_a_server_that_never_comes_is_given_up(capsys):
    assert cli.main(["join", f"127.0.0.1:{harness.free_port()}", "--patience", "0.2"]) == 1
    assert cli.main(["join", "127.0.0.1"]) == 2
    said = capsys.readouterr().err
    assert "Gave up after" in said and "HOST:PORT" in said


@contextlib.contextmanager
def bare_server(version, scratch):
    """Reverb behind a port, with no learner. Yields its address and its socket."""
    from repertory.data.replay import reverb_extension, reverb_service

    port, table = harness.free_port(), Table(item_bytes=1, size=1, min_diff=0, max_diff=1)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(cleanup.private_folder())
        path, tag = reverb_extension.path_in(folder), reverb_service.Tag(version)
        stack.enter_context(forwarding.Gateway(port, tls.load_key(None), path, print))
        stack.callback(reverb_service.serve(table, folder, str(scratch), tag, [connection.DESCRIPTION]).stop)
        yield f"127.0.0.1:{port}", path


def test_another_version_is_refused(tmp_path, capsys):
    with bare_server("9.9", tmp_path) as (address, _):
        assert cli.main(["join", address, "--patience", "20"]) == 2
    assert f"runs Repertory '9.9', and this host has '{repertory.__version__}'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_description_that_a_dead_learner_left_on_replay_is_not_taken_for_a_live_run(tmp_path):
    with bare_server(repertory.__version__, tmp_path) as (address, path):
        with contextlib.closing(connection.connect(path)) as client:
            client.write_board(connection.DESCRIPTION, b'{"count": 7, "ended": false}')
        with (
            forwarding.Tunnel(address, tls.load_key(None)) as tunnel,
            contextlib.closing(ServerMonitor(tunnel, patience=3)) as server,
            pytest.raises(repertory.RunFailed, match="is silent"),
        ):
            harness.wait_until(lambda: server.description() == "never", 30)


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
        ({"randomise": "planted.py:function"}, "Give it here too, with --randomise"),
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


def test_join_needs_no_flag_for_a_built_in_agent_and_a_registered_env(description, tmp_path):
    job, _ = joining.joined_job(json.loads(json.dumps(description)), tmp_path, None, None, {"actors": 1})
    assert (job.agent_name, job.env_name, job.run.actors) == ("dqn", "CartPole-v1", 1)


@pytest.mark.slow
def test_a_resume_takes_no_key_from_the_run_folder(tmp_path, capsys):
    key, out = tmp_path / "planted.key", tmp_path / "run"
    key.write_bytes(tls.generate_key())
    repertory.train(harness.TICKER, PACED, steps=100, actors=1, eval_episodes=0, launcher="inline", out=out)
    (out / "config.toml").write_text(f'key = "{key}"\n{(out / "config.toml").read_text()}')
    options = {"launcher": "launchpad", "port": harness.free_port(), "trust": True}
    assert repertory.resume(out, steps=300, **options).env_steps >= 300
    assert str(tls.load_key(None).path) in capsys.readouterr().err
