"""Builds a node from a Job, in the node's own process."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import cloudpickle

from repertory.core.run.node import Node
from repertory.data.replay.in_memory import MemoryServer
from repertory.data.replay.service import Client
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.job.resolve import OWN_DATASET
from repertory.launch.base import allocator, threads
from repertory.launch.nodes import heartbeat, workers
from repertory.launch.nodes.main_loop import SupervisorLink, Work
from repertory.launch.records import live_folder
from repertory.runtime import machine, seeds
from repertory.runtime.nodes import Activity, doing
from repertory.store.checkpoint import StartPoint

_FOR_THE_PROCESS = contextlib.ExitStack()


class ReplayAccess(Protocol):
    """How a launcher's nodes start and reach the replay service."""

    def open(self, node: Node, job: Job, experiment: Experiment, start: StartPoint) -> None:
        """Starts the server, if this node is the one that hosts it."""

    def connect(self) -> Client:
        """Connects to the server, or raises Unavailable if that would take long."""


def replay_in_memory(learner: Node, experiment: Experiment, start: StartPoint) -> MemoryServer:
    """The server for a learner that keeps replay in its own memory, and serves it to other processes."""
    seed = seeds.derive(experiment.seed, "replay", learner.incarnation)
    return MemoryServer(experiment.table.restoring(start.items), seed, wait_seconds=0.1)


def _in_folder(job: Job, out: Path) -> Job:
    """The job, with its run folder followed from where that is now."""
    out, dataset = _FOR_THE_PROCESS.enter_context(live_folder.following(out)), job.run.dataset
    if dataset and Path(dataset).name == OWN_DATASET and not Path(dataset).exists():
        dataset = str(out / OWN_DATASET)
    return dataclasses.replace(job, out=out, run=dataclasses.replace(job.run, dataset=dataset))


def set_up(
    pickled_job: bytes,
    start_fields: Mapping[str, Any],
    replay: ReplayAccess,
    node: Node,
    link: SupervisorLink,
) -> Work | None:
    """With its first three arguments given, this is a `main_loop.SetUp`.

    The job arrives pickled, so that a failure to import the user's code is reported like any other.
    """
    heartbeat.follow_jax_if_imported()
    if node.role != "learner":  # The learner needs asynchronous calls, to fetch a batch during an update.
        threads.call_directly()
    machine.skip_plugins_if_cpu_only()
    allocator.keep_freed_memory()
    with doing(Activity.LOADING):
        with seeds.importing():
            job, start = cloudpickle.loads(pickled_job), StartPoint(**start_fields)
        job = _in_folder(job, Path(start.run_folder or job.out))
        seeds.seed_global_generators(job.run.seed, *node.seed_names)
        experiment = job.experiment()
    replay.open(node, job, experiment, start)
    if node.role == "replay":
        return None
    worker = workers.create(node, job, experiment, start, link.send, link.should_stop)
    return Work(worker, replay.connect, lambda: workers.finish(worker, link.send))
