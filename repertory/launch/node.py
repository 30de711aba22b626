"""What a node's process does, from Launchpad's entry to its exit."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from repertory.core import messages
from repertory.core.actor import Actor
from repertory.core.replay import Client, Unavailable
from repertory.launch import roles
from repertory.launch.job import Job

_ABSENT_SECONDS = 120.0


class Line:
    """A node's end of its pipe to the supervisor, which can only ask it to stop."""

    def __init__(self) -> None:
        descriptor = int(os.environ.pop("REPERTORY_PIPE"))
        os.set_inheritable(descriptor, False)
        self._pipe = Connection(descriptor)

    def tell(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None:
        self._pipe.send_bytes(messages.encode({"kind": kind, "fields": fields}, payload))

    def stopping(self, wait: float = 0) -> bool:
        """The request is never read, so it stays true."""
        return self._pipe.poll(wait)


def _reach(client: Client, line: Line) -> None:
    """Waits for replay, which may start later than this node."""
    deadline = time.monotonic() + _ABSENT_SECONDS
    while not line.stopping():
        try:
            client.status()
            return
        except Unavailable:
            if time.monotonic() > deadline:
                raise


def _drive(worker: Any, client: Client, line: Line, longest_nap: float) -> None:
    """Steps a worker until it is done. The longer it has had nothing to do, the longer it naps."""
    busy, nap = time.monotonic(), 0.0
    while not (worker.finished or line.stopping(nap)):
        try:
            if worker.step():
                busy, nap = time.monotonic(), 0.0
            else:
                nap = min(longest_nap, max(longest_nap / 20, (time.monotonic() - busy) / 20))
        except Unavailable:
            _reach(client, line)


def _run(role: str, index: int, address: str, job: Job, line: Line) -> None:
    from repertory.core import replay_reverb

    experiment, server = job.experiment(), None
    host, _, port = address.rpartition(":")
    if role == ("replay" if job.run.replay_process else "learner"):
        server = replay_reverb.serve(experiment.table, int(port), os.environ["REPERTORY_SCRATCH"])
    client = replay_reverb.ReverbClient(address)
    if role == "learner":
        _await_port(host, int(port), line)
        learner = roles.start_learner(experiment, client, line.tell)
        _drive(learner, client, line, 0.02)
        roles.end_learner(job, learner, line.tell)
    elif role == "actor":
        with contextlib.closing(Actor(experiment, client, index)) as actor:
            _await_port(host, int(port), line)
            _drive(actor, client, line, 0.02)
            roles.end_actor(actor, index, line.tell)
    elif role == "evaluator":
        with contextlib.closing(
            roles.start_evaluator(job, experiment, client, line.tell, line.stopping)
        ) as judge:
            _await_port(host, int(port), line)
            _drive(judge, client, line, 0.4)
    _flush_output()
    if server is None:
        line.tell("done", {})
    # The supervisor ends every node, since Reverb's threads can block an interpreter's own teardown.
    threading.Event().wait()


def _await_port(host: str, port: int, line: Line) -> None:
    """gRPC backs off for seconds after a refusal, so its first attempt should wait for the server."""
    deadline = time.monotonic() + _ABSENT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
            return
        if line.stopping(0.05):
            return


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def main(role: str, index: int, address: Any, job: bytes) -> None:
    """Every Launchpad node's function. The job comes as bytes, so that failing to load it is reported."""
    line = Line()

    def on_signal(number: int, _: object) -> None:
        # Slurm and systemd signal every process at once. The launcher then asks for an orderly stop.
        if not line.stopping(wait=2):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    # In place of Launchpad's handlers, which would swallow these.
    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    try:
        _run(role, index, address.resolve().replace("localhost", "127.0.0.1"), cloudpickle.loads(job), line)
    except BaseException:
        traceback.print_exc()
        _flush_output()
        with contextlib.suppress(OSError):
            line.tell("failed", {"traceback": traceback.format_exc().rstrip()})
    os._exit(1)
