"""Three hosts, as network namespaces on a bridge that is inside the first."""

import contextlib
import os
import signal
import subprocess
import sys

import harness
import launching
import pytest
from launching import PACED

from repertory.launch.launchpad import forwarding

pytestmark = [pytest.mark.slow, pytest.mark.reverb]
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


def test_a_run_outlasts_strangers_at_its_port_and_a_host_that_is_cut_off_for_a_while(hosts, tmp_path):
    def on(number, *words):
        """Each host has a home, and so a default key, of its own."""
        env = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path / str(number))}
        return harness.background(*words, inside=["ip", "netns", "exec", hosts[number]], env=env)

    out, key = tmp_path / "run", tmp_path / "0/repertory/key"
    join = ["join", "192.0.2.1:4000", "--actors", 1, "--agent", harness.TICKER, "--env", PACED]
    flags = ["--port", 4000, "--actors", 0, "--steps", "1e8", "--eval-episodes", 0, "--out", out]
    crowd = str(3 * forwarding.MOST_HANDSHAKES)
    command = ["ip", "netns", "exec", hosts[2], sys.executable, "-c", STRANGER, crowd]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(on(0, "serve", harness.TICKER, PACED, *flags))
        harness.wait_until(key.exists)
        first = stack.enter_context(on(1, *join, "--key", key))
        launching.await_joined_actors(out, 1)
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
        second = stack.enter_context(on(2, *join, "--key", key))
        launching.await_joined_actors(out, 2)
        launching.await_updates(out)
        assert stranger.poll() is None
        stranger.kill()
        ip("-n", hosts[0], "link", "set", "to2", "down")
        launching.await_joined_actors(out, 1)
        assert any("Waiting for it" in line for line in second.stderr)
        ip("-n", hosts[0], "link", "set", "to2", "up")
        launching.await_joined_actors(out, 2)
        assert any("4000 answers." in line for line in second.stderr)
        server.send_signal(signal.SIGINT)
        assert (server.wait(30), first.wait(20), second.wait(20)) == (130, 0, 0)
        said = server.stderr.read()
    assert said.count("Turned away 192.0.2.3, which has the wrong key") == 1
    assert 1 <= said.count("Turned away 192.0.2.3, which showed no key") <= 3 and "Traceback" not in said
    counts = [row.get("joined_actors", 0) for row in harness.metrics(out)]
    assert harness.result(out)["restarts"] == 0 and min(counts[counts.index(1) :]) == 1
