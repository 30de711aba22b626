"""The function that every Launchpad node runs, and its way to start and to reach Reverb."""

import functools
import os
from typing import Any

from repertory.data.replay.service import Client, Unavailable
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.launchpad import connection
from repertory.launch.nodes import main_loop, workers
from repertory.launch.nodes.checkpointing import REVERB_SCRATCH
from repertory.runtime.nodes import Node
from repertory.store.checkpoint import StartPoint


class _ReverbAccess:
    def __init__(self, path: str) -> None:
        self._path = path

    def open(self, node: Node, job: Job, experiment: Experiment, start: StartPoint) -> None:
        from repertory.data.replay import reverb_service

        self._tag = connection.new_tag(connection.shape_digests(job, experiment))
        self._table = experiment.service_table(start.items)
        # With `--replay-host`, the learner asks that host for its table instead of starting a server.
        self._requests_table = node.role == "learner" and bool(job.run.replay_host)
        self._requested_from: Any = None
        self._address = str(connection.fixed_address(job))
        if node.role == ("replay" if job.run.replay_process else "learner") and not self._requests_table:
            # Reverb saves beside the checkpoints, so that a rename moves its files into one.
            scratch = str(job.out / "checkpoints" / f"{REVERB_SCRATCH}{os.getpid()}")
            folder, boards = os.path.dirname(self._path), [connection.DESCRIPTION] * bool(job.run.port)
            self._server = reverb_service.serve(self._table, folder, scratch, self._tag, boards)

    def connect(self) -> Client:
        client = connection.connect(self._path)
        if self._requests_table and client.tag != self._tag:
            if client.tag != self._requested_from:
                connection.request_table(client, self._address, self._table, self._tag)
                self._requested_from = client.tag
            client.close()
            raise Unavailable("The replay host has not yet started the table that this learner asked for.")
        if client.tag[:2] != self._tag[:2]:
            raise Unavailable("Replay belongs to another run.")
        return client


def main(role: str, number: int, path: str, pickled_job: bytes) -> None:
    """`path` is the Unix socket at which replay is reached."""
    set_up = functools.partial(workers.set_up, pickled_job, main_loop.start_fields(), _ReverbAccess(path))
    main_loop.run_in_child(role, number, set_up)
