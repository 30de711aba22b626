"""The nodes that a run has, and how each one's worker is built from a Job, under every launcher."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import cloudpickle

from repertory.data.datasets.sampler import DatasetSampler
from repertory.data.replay.in_memory import MemoryServer
from repertory.data.replay.service import Client
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.job.resolve import OWN_DATASET
from repertory.launch.nodes import messages
from repertory.launch.nodes.checkpointing import CheckpointingLearner
from repertory.launch.nodes.link import SupervisorLink, follow_jax_if_imported
from repertory.launch.nodes.main_loop import Work, Worker
from repertory.launch.nodes.messages import Send
from repertory.loops.actor import Actor
from repertory.loops.evaluator import Evaluator
from repertory.runtime import devices, files, machine, process_setup, seeds
from repertory.runtime.nodes import Activity, Node, doing
from repertory.store.checkpoint import StartPoint

_FOR_THE_PROCESS = contextlib.ExitStack()  # Never closed, since the supervisor kills the process.


def nodes_of(job: Job) -> list[Node]:
    """Every node of a run. Replay is listed even where it shares the learner's process."""
    run = job.run
    counts = {
        "replay": not run.replay_host,
        "learner": 1,
        "actor": run.actors or 0,
        "evaluator": run.eval_episodes > 0,
    }
    return [Node(role, number) for role, count in counts.items() for number in range(count)]


def create(
    node: Node,
    job: Job,
    experiment: Experiment,
    start: StartPoint,
    send: Send,
    should_stop: Callable[[], bool],
    sampler: DatasetSampler | None = None,
) -> Worker:
    """A node's worker. A learner loads the run's dataset itself, unless it is given a `sampler` of it."""
    if node.role == "learner":
        return CheckpointingLearner(
            job, experiment, sampler or job.load_dataset(experiment.agent), start, send
        )
    if node.role == "actor":
        return Actor(experiment.actor_setup, node)
    assert job.run.eval_every is not None
    return Evaluator(
        experiment,
        node,
        lambda row, params: send(messages.Evaluation(row, params)),
        should_stop,
        episodes=job.run.eval_episodes,
        every=job.run.eval_every,
        max_steps=job.run.eval_max_steps,
    )


def finish(worker: Worker, send: Send) -> None:
    """Has a worker save and report what it must, once it has finished or has been told to stop."""
    if isinstance(worker, CheckpointingLearner):
        worker.finish()
    elif isinstance(worker, Actor):
        send(messages.ActorDone(worker.count))


class ReplayAccess(Protocol):
    """How a launcher's nodes start and reach the replay service."""

    def open(self, node: Node, job: Job, experiment: Experiment, start: StartPoint) -> None:
        """Starts the server, if this node is the one that hosts it."""

    def connect(self) -> Client:
        """Connects to the server, or raises Unavailable if that would take long."""


def replay_in_memory(learner: Node, experiment: Experiment, start: StartPoint) -> MemoryServer:
    """The server for a learner that keeps replay in its own memory, and serves it to other processes."""
    seed = seeds.derive(experiment.seed, "replay", learner.incarnation)
    return MemoryServer(experiment.service_table(start.items), seed, wait_seconds=0.1)


def _in_folder(job: Job, out: Path) -> Job:
    """The job, with its run folder followed from where that is now."""
    out, dataset = _FOR_THE_PROCESS.enter_context(files.following_folder(out)), job.run.dataset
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
    follow_jax_if_imported()
    if node.role != "learner":  # The learner needs asynchronous calls, to fetch a batch during an update.
        devices.call_directly()
    machine.skip_plugins_if_cpu_only()
    process_setup.keep_freed_memory()
    with doing(Activity.LOADING):
        with seeds.importing():
            job, start = cloudpickle.loads(pickled_job), StartPoint(**start_fields)
        job = _in_folder(job, Path(start.run_folder or job.out))
        seeds.seed_global_generators(job.run.seed, *node.seed_names)
        experiment = job.experiment()
    replay.open(node, job, experiment, start)
    if node.role == "replay":
        return None
    worker = create(node, job, experiment, start, link.send, link.should_stop)
    return Work(worker, replay.connect, lambda: finish(worker, link.send))
