"""Three hosts, as network namespaces on a bridge that is inside the first."""

import contextlib
import os
import signal
import subprocess
import time

import harness
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.reverb]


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
