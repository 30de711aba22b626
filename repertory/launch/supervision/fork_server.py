"""Starts a run's first nodes as forks of a process that has imported JAX already, which saves seconds.

The server is itself a fork of the `repertory` command, made before any of the user's code has run and before
JAX has started a thread. So a node begins as it would in a new interpreter. The server ends once the first
nodes have started. Restarted nodes, a script's nodes, and all nodes outside Linux get a new interpreter.
See "Speed tricks" in docs/benchmarks.md.
"""

import contextlib
import ctypes
import importlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from repertory.launch.nodes import entry
from repertory.runtime import machine

_PR_SET_CHILD_SUBREAPER = 36
_WHAT_NODES_IMPORT = ("repertory.launch.nodes.workers", "repertory.core.networks", "repertory.core.trainer")
# Variables with these prefixes are read when a process starts or a library loads, which is before the fork.
_READ_EARLY = ("JAX_", "LD_", "PYTHON", "OMP_", "MKL_", "OPENBLAS_")
_APPLIED_AFTER_FORK = ("JAX_PLATFORMS", "OMP_NUM_THREADS", "PYTHONUNBUFFERED")


class Forked:
    """A node that is now this process's child, with the part of `subprocess.Popen` that a spawner uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self, blocks: bool = False) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, 0 if blocks else os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self) -> int | None:
        return self.poll(blocks=True)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def _read_early(environment: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in environment if name.startswith(_READ_EARLY))
    return {name: environment[name] for name in names if name not in _APPLIED_AFTER_FORK}


class _Server:
    """The launcher's handle on the server."""

    def __init__(self) -> None:
        self._socket, servers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._read_early = _read_early(os.environ)
        with servers_end:
            if not (pid := os.fork()):
                self._socket.close()
                _serve(servers_end)
        self._process = Forked(pid)

    def fork(
        self, arguments: Sequence[str], environment: Mapping[str, str], descriptors: Sequence[int]
    ) -> Forked | None:
        if _read_early(environment) != self._read_early:
            return None
        request = json.dumps([arguments, dict(environment), os.getcwd()]).encode()
        libc = ctypes.CDLL(None)
        if libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):  # This process now adopts orphaned descendants.
            return None
        try:
            socket.send_fds(self._socket, [request], descriptors)
            return Forked(int(self._socket.recv(32)))
        except (OSError, ValueError):  # The server has been killed.
            return None
        finally:
            libc.prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def close(self) -> None:
        self._socket.close()
        self._process.send_signal(
            signal.SIGKILL
        )  # A process that the user's code forked may hold the socket.
        self._process.wait()


_servers: list[_Server] = []


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Starts the server, where that is safe.

    An accelerator's plug-in may not survive a fork. Nor may a JAX that a script has used before calling the
    command's `main`.
    """
    if sys.platform == "linux" and "jax" not in sys.modules and not machine.has_accelerator_plugin():
        for name in _WHAT_NODES_IMPORT:
            importlib.import_module(name)
        _servers.append(_Server())
    try:
        yield
    finally:
        close()


def fork(arguments: Sequence[str], environment: Mapping[str, str], output: int, pipe: int) -> Forked | None:
    """Runs `entry.py ARGUMENTS` in a session of its own, or returns None if that needs a new interpreter."""
    return _servers[0].fork(arguments, environment, [output, pipe]) if _servers else None


def close() -> None:
    """Ends the server, if there is one, to free its memory."""
    while _servers:
        _servers.pop().close()


def _serve(requests: socket.socket) -> NoReturn:
    """Forks twice for each request, so that the node is orphaned, and the launcher becomes its parent."""
    try:
        entry.die_with_parent()
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nothing, stream)
        while (received := socket.recv_fds(requests, 2**22, 2))[0]:
            request, descriptors = received[:2]
            reading, writing = os.pipe()
            if not (go_between := os.fork()):
                go_between = os.getpid()
                if not os.fork():
                    requests.close()
                    while os.getppid() == go_between:
                        time.sleep(0.001)
                    _run_node(json.loads(request), descriptors, (reading, writing))
                os._exit(0)
            for descriptor in (*descriptors, writing):
                os.close(descriptor)
            os.waitpid(go_between, 0)
            requests.send(os.read(reading, 32) or b"failed")
            os.close(reading)
    finally:
        os._exit(0)


def _run_node(request: list, descriptors: Sequence[int], to_server: tuple[int, int]) -> NoReturn:
    import jax
    import threadpoolctl

    try:
        (arguments, environment, folder), (output, pipe) = request, descriptors
        os.setsid()
        os.write(to_server[1], str(os.getpid()).encode())
        for stream in (1, 2):
            os.dup2(output, stream)
        for descriptor in (output, *to_server):
            os.close(descriptor)
        for text in (sys.stdout, sys.stderr):
            text.reconfigure(line_buffering=True, write_through=True)  # type: ignore[union-attr]
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment, REPERTORY_PIPE=str(pipe))
        jax.config.update("jax_platforms", environment.get("JAX_PLATFORMS"))
        if environment.get("OMP_NUM_THREADS", "").isdecimal():
            threadpoolctl.threadpool_limits(int(environment["OMP_NUM_THREADS"]))
        entry.run(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
