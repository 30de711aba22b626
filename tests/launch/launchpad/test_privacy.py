"""Under every launcher, a local run is out of the reach of other hosts and of other users."""

import importlib.util
import ipaddress
import json
import os
import signal
import socket
import tempfile
from pathlib import Path

import harness
import psutil
import pytest

from repertory.runtime import cleanup

TICKING = [harness.TICKER, f"{harness.SUPPORT / 'envs.py'}:Paced", "--actors", 1, "--checkpoint-every", 0.5]
SLOW, REVERB = pytest.mark.slow, pytest.mark.reverb
# Each way to run, and whether it has sockets.
RUNS = [
    pytest.param([*TICKING, "--launcher", "launchpad"], True, id="launchpad", marks=REVERB),
    pytest.param([*TICKING, "--replay-process"], True, id="replay-process", marks=[REVERB, SLOW]),
    pytest.param([*TICKING, "--launcher", "processes"], True, id="processes"),
    pytest.param([*TICKING, "--inference", "learner"], True, id="inference", marks=SLOW),
    pytest.param([*TICKING, "--launcher", "ray"], True, id="ray", marks=[pytest.mark.ray, SLOW]),
    pytest.param([*TICKING, "--launcher", "inline"], False, id="inline", marks=SLOW),
    pytest.param(["ppo", "gymnax/CartPole-v1", "--launcher", "compiled"], False, id="compiled", marks=SLOW),
]
# Prints those of the given sockets that the user `nobody` can connect to.
AS_NOBODY = """
import os, socket, sys
try:
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
except OSError:
    sys.exit(77)
print(*(path for path in sys.argv[1:] if not socket.socket(socket.AF_UNIX).connect_ex(path)))
"""
# Prints, for each given port, how a harmless call to each of Ray's services ends when it has no token.
WITHOUT_RAYS_TOKEN = """
import grpc, http.client, json, sys
CALLS = [
    "NodeInfoGcsService/GetAllNodeInfo",
    "InternalKVGcsService/InternalKVKeys",
    "NodeManagerService/GetSystemConfig",
    "ObjectManagerService/Pull",
    "CoreWorkerService/GetCoreWorkerStats",
]

def answer(port, call):
    try:
        grpc.insecure_channel(f"127.0.0.1:{port}").unary_unary(f"/ray.rpc.{call}")(b"", timeout=10)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"

def answers(port):
    if (found := {answer(port, call) for call in CALLS} - {"UNIMPLEMENTED"}) != {"UNAVAILABLE"}:
        return sorted(found)
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("POST", "/get_runtime_envs_info")
    return [connection.getresponse().status]

print(json.dumps({port: answers(port) for port in sys.argv[1:]}))
"""


@pytest.fixture
def public_folder():
    """A temporary folder that, like /tmp, is open to everyone."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def listeners(run, temporary):
    """The addresses at which a run's processes listen: those on a network, and the paths of Unix sockets."""
    addresses, paths = set(), set()
    for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]:
        for each in process.net_connections("all") if harness.is_alive(process.pid) else []:
            if each.family != socket.AF_UNIX:
                if each.status == psutil.CONN_LISTEN or each.type == socket.SOCK_DGRAM:
                    addresses.add(each.laddr)
            elif os.path.isabs(each.laddr):
                paths.add(Path(each.laddr))
            elif each.laddr:  # Reverb's are relative. An abstract socket, which has no file, fails here.
                (path,) = temporary.glob(f"*/{each.laddr}")
                paths.add(path)
    return addresses, paths


def assert_need_rays_token(run, addresses):
    hosts = {ipaddress.ip_address(each.ip.removeprefix("::ffff:")) for each in addresses}
    assert hosts and all(host.is_loopback for host in hosts), addresses
    family = psutil.Process(run.pid).children(recursive=True)
    (token,) = {each.environ()["RAY_AUTH_TOKEN"] for each in family if each.name() == "raylet"}
    for each in family:  # Every user can read a process's command line.
        assert token not in " ".join(each.as_dict(["cmdline"])["cmdline"] or [])
    if not importlib.util.find_spec("grpc"):  # It comes along with Reverb.
        return
    done = harness.python("-c", WITHOUT_RAYS_TOKEN, *(each.port for each in addresses))
    assert done.returncode == 0, done.stderr
    assert all(each in (["UNAUTHENTICATED"], [401]) for each in json.loads(done.stdout).values()), done.stdout


def assert_closed_to_other_users(paths, temporary):
    for path in paths:
        assert any(folder.stat().st_mode & 0o077 == 0 for folder in path.parents), path
    with socket.create_server(str(control := temporary / "control"), family=socket.AF_UNIX):
        control.chmod(0o777)
        done = harness.python("-c", AS_NOBODY, control, *paths)
    control.unlink()
    if done.returncode != 77:  # Only root can become another user.
        assert done.stdout.split() == [str(control)], done


@pytest.mark.parametrize(("words", "has_sockets"), RUNS)
def test_a_local_run_admits_nobody_else_and_leaves_no_socket(words, has_sockets, public_folder, tmp_path):
    if "compiled" in words:
        pytest.importorskip("gymnax")

    def check():
        addresses, paths = listeners(run, public_folder)
        if "ray" in words:
            assert_need_rays_token(run, addresses)
        else:
            assert not addresses
        assert bool(paths) == has_sockets
        assert_closed_to_other_users(paths, public_folder)
        return paths

    flags = ["--steps", "1e9", "--eval-episodes", 0, "--out", tmp_path]
    # With no umask, nothing is private by luck.
    options = {"env": {**os.environ, "TMPDIR": str(public_folder)}, "umask": 0}
    with harness.background("train", *words, *flags, **options) as run:
        harness.wait_until(lambda: harness.is_learning(tmp_path))
        paths = check()
        if has_sockets:
            harness.wait_until(lambda: harness.checkpoints(tmp_path))
            harness.signal_and_await_replacement(tmp_path, "learner", signal.SIGKILL, grace=10)
            assert check() == paths
        run.kill()
        harness.wait_until(lambda: not any(path.parent.exists() for path in paths), 15)


@pytest.mark.parametrize("name", ["x" * 100, "a?b", "50%25", "é" * 20])
def test_a_temporary_folder_that_cannot_hold_a_socket_is_passed_over(name, public_folder, monkeypatch):
    (public_folder / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(public_folder / name))
    with cleanup.private_folder() as folder:
        assert Path(folder).parent == Path("/tmp") and Path(folder).stat().st_mode & 0o777 == 0o700
    assert not os.path.exists(folder)
