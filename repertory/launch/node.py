"""What a node's process does, from Launchpad's entry to its exit."""

import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from typing import Any

import cloudpickle

from repertory.core import messages
from repertory.core.checkpoint import Start
from repertory.core.experiment import Experiment, Node
from repertory.core.replay import Replaced, Unavailable
from repertory.launch import health, roles
from repertory.launch.child import LENGTH
from repertory.launch.job import Job
from repertory.launch.naps import Naps
from repertory.launch.outcome import RunFailed
from repertory.launch.saver import REVERB_SCRATCH

_LONGEST_NAP = {"learner": 0.02, "actor": 0.02, "evaluator": health.BEAT_SECONDS / 2}


class Line:
    """A node's end of its pipe to the supervisor, which can only ask it to stop."""

    def __init__(self) -> None:
        self._pipe = socket.socket(fileno=int(os.environ.pop("REPERTORY_PIPE")))
        self._pipe.set_inheritable(False)
        self._requests = select.poll()
        self._requests.register(self._pipe, select.POLLIN)
        self._sending = threading.Lock()
        self.pulse = health.Pulse()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def tell(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None:
        message = messages.encode({"kind": kind, "fields": fields}, payload)
        with self._sending:
            self._pipe.sendall(LENGTH.pack(len(message)) + message)

    def stopping(self, wait: float = 0) -> bool:
        """The request is never read, so it stays true."""
        if 0 < wait < 0.01:  # poll() would round up to a whole millisecond.
            time.sleep(wait)
            wait = 0
        return bool(self._requests.poll(1000 * wait))

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(health.BEAT_SECONDS)
                self.tell("beat", {"state": self.pulse.read()})


def _connect(address: str, line: Line) -> Any:
    """A client, or None if told to stop first. The supervisor decides when replay has been away too long."""
    from repertory.core.replay_reverb import ReverbClient

    host, _, port = address.rpartition(":")
    while True:
        # gRPC backs off for seconds after a refusal, so its first attempt should wait for the server.
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), timeout=1):
            return ReverbClient(address)
        line.pulse.turn(False)
        if line.stopping(0.05):
            return None


def _drive(worker: roles.Worker, role: str, line: Line) -> bool:
    """Steps a worker until it is done, or returns False once replay has been replaced."""
    naps, nap = Naps(_LONGEST_NAP[role]), 0.0
    while not (worker.finished or line.stopping(nap)):
        try:
            worked = worker.step()
        except Replaced:
            return False
        except Unavailable:
            worked = False
        line.pulse.turn(worked)
        nap = naps.after(worked)
    return True


def _work(node: Node, address: str, job: Job, experiment: Experiment, start: Start, line: Line) -> None:
    with contextlib.closing(roles.start(node, job, experiment, start, line.tell, line.stopping)) as worker:
        line.pulse.worker = worker
        while client := _connect(address, line):
            worker.join(client)
            if _drive(worker, node.role, line):
                break
            client.close()
        roles.end(worker, line.tell)


def _run(node: Node, address: str, job: Job, line: Line) -> None:
    from repertory.core import replay_reverb

    experiment, start = job.experiment(), Start(**json.loads(os.environ["REPERTORY_START"]))
    servers = []
    if node.role == ("replay" if job.run.replay_process else "learner"):
        # Beside the checkpoints, so that what Reverb saves moves into one by a rename.
        scratch = job.out / "checkpoints" / f"{REVERB_SCRATCH}{os.getpid()}"
        table = experiment.table.restoring(start.items)
        servers.append(replay_reverb.serve(table, int(address.rpartition(":")[2]), str(scratch)))
    if node.role != "replay":
        _work(node, address, job, experiment, start, line)
    _flush_output()
    if node.role not in ("learner", "replay"):
        line.tell("done", {})
    # The supervisor ends every node, since Reverb's threads can block an interpreter's own teardown.
    while True:
        line.pulse.turn(False)
        time.sleep(health.BEAT_SECONDS / 2)


def _flush_output() -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()


def main(role: str, number: int, address: Any, job: bytes) -> None:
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
    faulthandler.register(signal.SIGUSR1)
    try:
        node = Node(role, number, os.environ["REPERTORY_LIFE"])
        _run(node, address.resolve().replace("localhost", "127.0.0.1"), cloudpickle.loads(job), line)
    except BaseException as error:
        report = str(error) if isinstance(error, RunFailed) else traceback.format_exc().rstrip()
        with contextlib.suppress(OSError):
            print(report, file=sys.stderr)
        _flush_output()
        with contextlib.suppress(OSError):
            line.tell("failed", {"fault": f"failed:\n{report}"})
    os._exit(1)
