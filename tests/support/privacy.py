"""Checks that a local run is out of the reach of other hosts and of other users."""

import contextlib
import ipaddress
import json
import os
import socket
import tempfile
from pathlib import Path

import harness
import psutil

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


@contextlib.contextmanager
def public_folder():
    """A temporary folder that, like /tmp, is open to everyone."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def listeners(run, temporary):
    """The addresses at which a run's processes listen: those on a network, and the paths of Unix sockets."""
    addresses, paths = set(), set()
    for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]:
        connections = []
        with contextlib.suppress(psutil.NoSuchProcess):
            connections = process.net_connections("all")
        for each in connections:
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
    family = []
    for each in psutil.Process(run.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends the workers that it does not need.
            family.append(each.as_dict(["name", "environ", "cmdline"]))
    (token,) = {each["environ"]["RAY_AUTH_TOKEN"] for each in family if each["name"] == "raylet"}
    for each in family:  # Every user can read a process's command line.
        assert token not in " ".join(each["cmdline"] or [])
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


def assert_private(run, temporary, is_ray=False):
    """`temporary` is the run's TMPDIR. Returns the paths of its Unix sockets."""
    addresses, paths = listeners(run, temporary)
    if is_ray:
        assert_need_rays_token(run, addresses)
    else:
        assert not addresses
    assert_closed_to_other_users(paths, temporary)
    return paths
