"""A Launchpad node's side of its pipe and of Reverb."""

import faulthandler
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

from repertory.core.replay import messages
from repertory.core.replay.service import Client, Unavailable
from repertory.core.run.experiment import Experiment, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.job.job import Job
from repertory.launch.launchers.launchpad import connection as wire
from repertory.launch.launchers.subprocesses.spawner import LENGTH
from repertory.launch.nodes import main_loop as node
from repertory.launch.nodes.checkpointing import REVERB_SCRATCH


class _Pipe(node.Line):
    def __init__(self) -> None:
        self._pipe = socket.socket(fileno=int(os.environ.pop("REPERTORY_PIPE")))
        self._pipe.set_inheritable(False)
        self._requests = select.poll()
        self._requests.register(self._pipe, select.POLLIN)
        self._sending = threading.Lock()
        super().__init__()

    def tell(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None:
        message = messages.encode({"kind": kind, "fields": fields}, payload)
        with self._sending:
            self._pipe.sendall(LENGTH.pack(len(message)) + message)

    def stopping(self, wait: float = 0) -> bool:
        if 0 < wait < 0.01:  # poll() would round up to a whole millisecond.
            time.sleep(wait)
            wait = 0
        return bool(self._requests.poll(1000 * wait))


class _Reverb:
    def __init__(self, address: str) -> None:
        self._address = address

    def open(self, node: Node, job: Job, experiment: Experiment, start: Start) -> None:
        from repertory.core.replay import reverb_service as replay_reverb

        self._tag, self._table = (
            wire.new_tag(wire.shapes(job, experiment)),
            experiment.table.restoring(start.items),
        )
        self._orders = node.role == "learner" and bool(job.run.replay_host)
        self._ordered_from: Any = None
        if node.role == ("replay" if job.run.replay_process else "learner") and not self._orders:
            # Beside the checkpoints, so that what Reverb saves moves into one by a rename.
            scratch = str(job.out / "checkpoints" / f"{REVERB_SCRATCH}{os.getpid()}")
            port, boards = wire.split(self._address)[1], [wire.DESCRIPTION] * bool(job.run.port)
            self._server = replay_reverb.serve(self._table, port, scratch, self._tag, boards)

    def connect(self) -> Client:
        client = wire.connect(self._address)
        if self._orders and client.tag != self._tag:
            if client.tag != self._ordered_from:
                wire.order(client, self._address, self._table, self._tag)
                self._ordered_from = client.tag
            client.close()
            raise Unavailable("Replay is yet to start on this learner's order.")
        if client.tag[:2] != self._tag[:2]:
            raise Unavailable("Replay belongs to another run.")
        return client


def main(role: str, number: int, address: Any, job: bytes) -> None:
    """Every Launchpad node's function."""
    line = _Pipe()

    def on_signal(number: int, _: object) -> None:
        # Slurm and systemd signal every process at once. The launcher then asks for an orderly stop.
        if not line.stopping(wait=2):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    # In place of Launchpad's handlers, which would swallow these.
    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    faulthandler.register(signal.SIGUSR1)
    if not isinstance(address, str):
        address = address.resolve().replace("localhost", "127.0.0.1")
    start = Start(**json.loads(os.environ["REPERTORY_START"]))
    node.live(Node(role, number, os.environ["REPERTORY_LIFE"]), job, start, _Reverb(address), line)
    os._exit(1)
