"""The ray launcher, on a real Ray. `test_conformance.py` covers it too."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys

import harness
import launching
import psutil
import pytest

from repertory import cli
from repertory.runtime import cleanup

pytestmark = pytest.mark.ray
# A namespace with only loopback counts every attempt to reach anything else.
ATTEMPTS = """
import socket, sys

def attempts():
    names, values = (line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:"))
    return int(values[names.index("OutNoRoutes")])
"""
# In a new namespace even loopback is down, which shows that the count works.
CONTROL = """
socket.socket(type=socket.SOCK_DGRAM).connect_ex(("127.0.0.1", 9))
print(attempts())
"""
TRAINING = """
import repertory
options = dict(launcher="ray", steps=600, actors=1, eval_episodes=0, out="run")
assert repertory.train(sys.argv[1], "CartPole-v1", **options).updates >= 100
print(attempts())
"""


def test_a_local_ray_trains_and_makes_no_outside_look_up(tmp_path):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GRPC_"))}

    def run(*inside, code):
        command = [*inside, sys.executable, "-c", ATTEMPTS + code, harness.TICKER]
        env = {**own, "HOME": str(tmp_path)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)

    controls = (run("sh", "-c", f'unshare {flags} "$@"', "sh", code=CONTROL) for flags in ("-n", "-rn"))
    if not (control := next((each for each in controls if each.returncode == 0), None)):
        pytest.skip("needs the right to make a network namespace")
    done = run("sh", harness.ROOT / "scripts/isolated", code=TRAINING)
    assert (control.stdout, done.stdout, done.returncode) == ("1\n", "0\n", 0), done.stderr
    assert len({node["pid"] for node in harness.nodes(tmp_path / "run")}) == 2
    assert not harness.survivors(tmp_path / "run")


def test_a_cluster_that_is_not_there_is_refused_at_once(tmp_path, capsys):
    address, out = f"127.0.0.1:{harness.free_port()}", tmp_path / "run"
    words = [*launching.endless("ray"), "--ray-address", address, "--out", out]
    assert cli.main(list(map(str, words))) == 2 and "No Ray cluster answers" in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.slow
def test_a_hung_actor_is_located_and_a_frozen_learner_is_replaced(tmp_path):
    out = tmp_path / "run"
    words = [*launching.faulty_once("hang", tmp_path), *launching.ENDLESS, "--launcher", "ray"]
    words += ["--stall-timeout", 4, "--checkpoint-every", 0.5, "--out", out]
    with harness.background("train", harness.TICKER, *words):
        harness.wait_until(lambda: launching.restarts(out))
        launching.await_updates(out)
        # Ray gives a frozen process 5 s to exit.
        harness.signal_and_await_replacement(out, "learner", signal.SIGSTOP, grace=30)
    hung, frozen = launching.restarts(out)
    assert re.fullmatch(r"(?s)actor 0 was stuck.*envs.py.* in step", hung) and frozen.startswith(
        "learner was"
    )
    harness.assert_never_backwards(out)


# Only the learner asks for no CPU, so the actors can be nowhere but on a worker node. A line of input adds
# another. The head's agent has a fixed port by default, which any other Ray on this machine may hold.
CLUSTER = """
import sys
from ray.cluster_utils import Cluster

head = {"num_cpus": 0, "include_dashboard": False, "dashboard_agent_listen_port": 0}
cluster = Cluster(True, head_node_args=head)
while sys.stdin.readline():
    worker = cluster.add_node(num_cpus=1)
    print("ready", cluster.address, worker.all_processes["raylet"][0].process.pid, flush=True)
cluster.shutdown()
"""


@pytest.mark.slow
def test_a_run_on_a_cluster_survives_the_loss_of_the_node_that_has_its_actors(tmp_path):
    def add_worker_node():
        print(file=cluster.stdin, flush=True)
        _, address, raylet = next(line for line in cluster.stdout if line.startswith("ready")).split()
        return address, psutil.Process(int(raylet))

    def actors():
        return {node["pid"] for node in harness.nodes(out) if node["role"] == "actor"}

    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    out, pipes = tmp_path / "run", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(cleanup.private_folder())
        env = {**os.environ, **quiet, "HOME": str(tmp_path), "RAY_TMPDIR": folder}
        cluster = stack.enter_context(subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes))
        address, raylet = add_worker_node()
        words = [
            *launching.endless("ray"),
            "--ray-address",
            address,
            "--actors",
            2,
            "--agent.source",
            "rounds",
        ]
        run = stack.enter_context(harness.background(*words, "--out", out, env=env))
        launching.await_learning(out)  # A round needs both actors.
        lost, learner, family = actors(), harness.pid(out, "learner"), raylet.children(recursive=True)
        assert len(lost) == 2 and lost <= {each.pid for each in family}
        add_worker_node()
        for each in (raylet, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        harness.wait_until(lambda: not actors() & lost)
        launching.await_updates(out)
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130, run.stderr.read()
    assert sorted(cause.partition(" lost its process")[0] for cause in launching.restarts(out)) == [
        "actor 0",
        "actor 1",
    ]
    assert harness.pid(out, "learner") == learner
    launching.assert_saved(out)
