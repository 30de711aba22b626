"""The ray launcher, on a real Ray. Tests that take `any_launcher` cover it too."""

import contextlib
import functools
import os
import secrets
import signal
import subprocess
import sys

import agents
import envs
import harness
import psutil
import pytest

import repertory
from repertory import cli
from repertory.runtime import file_io

pytestmark = pytest.mark.ray
PACED = f"{harness.SUPPORT / 'envs.py'}:Paced"
LONG = ["train", harness.TICKER, PACED, "--launcher", "ray", "--steps", "1e8", "--checkpoint-every", 0.5]
# A namespace with only loopback counts every attempt to reach anything else.
LOOK_UPS = """
import socket, sys, repertory

def attempts():
    names, values = (line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:"))
    return int(values[names.index("OutNoRoutes")])

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit(77)
options = dict(launcher="ray", steps=600, actors=1, eval_episodes=0, out="run")
assert repertory.train(sys.argv[1], "CartPole-v1", **options).updates >= 100
assert attempts() == 0, attempts()
assert socket.socket(type=socket.SOCK_DGRAM).connect_ex(("192.0.2.1", 9)) and attempts() == 1
"""


def test_a_local_ray_trains_and_makes_no_outside_look_up(tmp_path):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GRPC_"))}
    command = [
        "sh",
        harness.ROOT / "scripts/isolated",
        sys.executable,
        "-c",
        LOOK_UPS,
        harness.TICKER,
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env={**own, "HOME": str(tmp_path)}, capture_output=True, timeout=200
    )
    if done.returncode == 77:
        pytest.skip("needs the right to make a network namespace")
    assert done.returncode == 0, done.stderr.decode()
    assert len({node["pid"] for node in harness.nodes(tmp_path / "run")}) == 2
    assert not harness.survivors(tmp_path / "run")


def test_a_cluster_that_is_not_there_is_refused_at_once(tmp_path, capsys):
    words = [
        *map(str, LONG),
        "--ray-address",
        f"127.0.0.1:{harness.free_port()}",
        "--out",
        str(tmp_path / "run"),
    ]
    assert cli.main(words) == 2 and "No Ray cluster answers" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_killed_and_frozen_nodes_are_replaced_and_nothing_outlives_a_killed_launcher(tmp_path):
    words = ["--stall-timeout", 4, "--actors", 1, "--eval-episodes", 0, "--out", tmp_path]
    with harness.background(*LONG, *words) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path) and harness.checkpoints(tmp_path))
        for number in (signal.SIGKILL, signal.SIGSTOP):
            for role in ("actor", "learner"):
                harness.signal_and_await_replacement(
                    tmp_path, role, number, grace=10
                )  # Ray gives a frozen process 5 s to exit.
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
        harness.wait_until(lambda: not any(harness.is_alive(each.pid) for each in family), 15)
    restarted = [row["node"] for row in file_io.read_json_lines(tmp_path / "history.jsonl")]
    assert restarted == ["actor 0", "learner"] * 2
    harness.assert_never_backwards(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)actor 0 failed.*the simulator broke"),
        ("hang", r"(?s)actor 0 was stuck.*envs.py.* in step"),
    ],
)
def test_an_env_that_keeps_failing_ends_the_run_by_name(fault, message, tmp_path):
    options = {"actors": 1, "eval_episodes": 0, "max_restarts": 1, "stall_timeout": 3, "launcher": "ray"}
    with pytest.raises(repertory.RunFailed, match=message):
        repertory.train(agents.ticker, functools.partial(envs.Faulty, fault), out=tmp_path, **options)
    assert harness.result(tmp_path)["restarts"] == 1 and harness.checkpoints(tmp_path)


@pytest.mark.slow
def test_rounds_give_the_same_parameters_however_actors_are_delayed(tmp_path):
    options = {"steps": 3000, "actors": 2, "eval_episodes": 0, "launcher": "ray", **harness.SMALL}
    one, other = (repertory.train("a2c", envs.Jittery, out=tmp_path / name, **options) for name in "ab")
    assert one.params_sha256 == other.params_sha256


CLUSTER = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
worker = cluster.add_node(num_cpus=1)
print("ready", cluster.address, worker.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_run_on_a_two_node_cluster_survives_the_loss_of_the_worker_node(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    env, out = {**os.environ, **quiet, "HOME": str(tmp_path)}, tmp_path / "run"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as cluster:
        _, address, raylet = next(line for line in cluster.stdout if line.startswith("ready")).split()
        words = ["ppo", "CartPole-v1", "--ray-address", address, "--actors", 2, "--stop-at-return", 475]
        with harness.background("train", *words, "--eval-every", 40_000, "--out", out, env=env) as run:
            harness.wait_until(lambda: harness.is_learning(out))
            worker = [psutil.Process(int(raylet)), *psutil.Process(int(raylet)).children(recursive=True)]
            lost = [node for node in harness.nodes(out) if node["pid"] in [each.pid for each in worker]]
            for each in worker:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            assert run.wait(200) == 0, run.stderr.read()
    assert {node["role"] for node in lost} - {"evaluator"} == {"actor"}
    assert harness.result(out)["restarts"] == len(lost) and harness.result(out)["eval_return"] >= 475
