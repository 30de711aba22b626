"""Three hosts, as network namespaces on a bridge that is inside the first."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import harness
import pytest

from repertory.launch.launchpad import forwarding

pytestmark = [pytest.mark.slow, pytest.mark.reverb]
PACED = f"{harness.SUPPORT / 'envs.py'}:Paced"
# Tries the served port in each way that lacks the key. It then holds many silent connections, and replaces
# each one that is dropped, until its input closes.
STRANGER = """
import contextlib, os, select, socket, ssl, sys
from repertory.data.replay.reverb_extension import reverb

def connect():
    return socket.create_connection(("192.0.2.1", 4000), timeout=30)

def await_close(connection):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while data := connection.recv(2**16):
            assert not isinstance(connection, ssl.SSLSocket), data

with contextlib.suppress(RuntimeError):
    sys.exit(f"A plain Reverb client got {reverb.Client('192.0.2.1:4000').ServerInfo(2)}")
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
await_close(context.wrap_socket(connect()))
oversized_record = b"\\x16\\x03\\x01\\xff\\xff" + bytes(99)
for garbage in (b"GET / HTTP/1.0\\r\\n\\r\\n", oversized_record, os.urandom(10**6), b""):
    with contextlib.suppress(ConnectionError), connect() as connection:
        connection.sendall(garbage)
        await_close(connection)
crowd = [connect() for _ in range(int(sys.argv[1]))]
print("crowding", flush=True)
while not select.select([sys.stdin], [], [], 0.5)[0]:
    for dropped in select.select(crowd, [], [], 0)[0]:
        crowd[crowd.index(dropped)] = connect()
        dropped.close()
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=20)


@pytest.fixture
def hosts():
    names = [f"repertory-{os.getpid()}-{number}" for number in range(3)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
                ip("-n", name, "link", "set", "lo", "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2, and the right to make network namespaces: {error}")
        ip("-n", names[0], "link", "add", "eth", "type", "bridge")
        for number, name in enumerate(names):
            if number:
                ip("-n", names[0], "link", "add", f"to{number}", "type", "veth", "peer", "eth", "netns", name)
                ip("-n", names[0], "link", "set", f"to{number}", "master", "eth", "up")
            ip("-n", name, "address", "add", f"192.0.2.{number + 1}/24", "dev", "eth")
            ip("-n", name, "link", "set", "eth", "up")
        yield names


@pytest.mark.timeout(400)
def test_cartpole_is_solved_though_one_of_two_actor_hosts_is_cut_off_for_a_while(hosts, tmp_path):
    def on(number, *words):
        (tmp_path / str(number)).mkdir()
        inside = ["ip", "netns", "exec", hosts[number]]
        return harness.background(*words, inside=inside, cwd=tmp_path / str(number))

    def await_actors(count):
        harness.wait_until(
            lambda: harness.is_learning(out) and harness.metrics(out)[-1].get("joined_actors") == count
        )

    out, join = tmp_path / "0/run", ["join", "192.0.2.1:4000", "--actors", 1]
    flags = ["--port", 4000, "--actors", 0, "--envs-per-actor", 4, "--steps", "1e7", "--eval-every", 20_000]
    with (
        on(1, *join) as one,
        on(2, *join) as two,
        on(0, "serve", "ppo", "CartPole-v1", *flags, "--out", "run") as server,
    ):
        await_actors(2)
        ip("-n", hosts[0], "link", "set", "to2", "down")
        await_actors(1)
        time.sleep(3)
        ip("-n", hosts[0], "link", "set", "to2", "up")
        await_actors(2)
        restored = harness.last(out, "env_steps")
        harness.wait_until(
            lambda: any(
                row.get("eval_return", 0) >= 475 and row["eval_env_steps"] > restored
                for row in harness.metrics(out)
            )
        )
        server.send_signal(signal.SIGINT)
        assert (server.wait(30), one.wait(20), two.wait(20)) == (130, 0, 0)
        assert "Waiting for it" in two.stderr.read()
    assert harness.result(out)["restarts"] == 0 and not list((tmp_path / "2").iterdir())


@pytest.mark.timeout(400)
def test_strangers_are_turned_away_and_neither_disturb_the_run_nor_keep_actors_out(hosts, tmp_path):
    def on(number, *words):
        """Each host has a home, and so a default key, of its own."""
        env = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path / str(number))}
        return harness.background(*words, inside=["ip", "netns", "exec", hosts[number]], env=env)

    def await_actors(count):
        harness.wait_until(
            lambda: harness.is_learning(out) and harness.metrics(out)[-1].get("joined_actors") == count
        )

    out, key = tmp_path / "run", tmp_path / "0/repertory/key"
    join = ["join", "192.0.2.1:4000", "--actors", 1, "--agent", harness.TICKER, "--env", PACED]
    flags = ["--port", 4000, "--actors", 0, "--steps", "1e8", "--eval-episodes", 0, "--out", out]
    crowd = str(3 * forwarding.MOST_HANDSHAKES)
    command = ["ip", "netns", "exec", hosts[2], sys.executable, "-c", STRANGER, crowd]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(on(0, "serve", harness.TICKER, PACED, *flags))
        harness.wait_until(key.exists)
        first = stack.enter_context(on(1, *join, "--key", key))
        await_actors(1)
        with on(2, *join) as wrong:
            assert wrong.wait(60) == 2
            assert (
                f"Wrong key: 192.0.2.1:4000 has another key than this host's {tmp_path}/2"
                in wrong.stderr.read()
            )
        stranger = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        stack.callback(stranger.kill)
        assert stranger.stdout.readline() == b"crowding\n"
        second = stack.enter_context(on(1, *join, "--key", key))
        await_actors(2)
        updates = harness.last(out, "updates")
        harness.wait_until(lambda: harness.last(out, "updates") > updates + 50)
        assert stranger.poll() is None
        server.send_signal(signal.SIGINT)
        assert (server.wait(30), first.wait(20), second.wait(20)) == (130, 0, 0)
        said = server.stderr.read()
    assert said.count("Turned away 192.0.2.3, which has the wrong key") == 1
    assert 1 <= said.count("Turned away 192.0.2.3, which showed no key") <= 3 and "Traceback" not in said
    counts = [row.get("joined_actors", 0) for row in harness.metrics(out)]
    assert harness.result(out)["restarts"] == 0 and min(counts[counts.index(1) :]) == 1
