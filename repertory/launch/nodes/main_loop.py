"""What a node does in a process of its own, whichever launcher started that process."""

import abc
import contextlib
import sys
import threading
import time
import traceback
from typing import Protocol

import cloudpickle

from repertory.core.activity import Activity, doing
from repertory.core.compute import seeds
from repertory.core.errors import UsageError
from repertory.core.replay.service import Client, ReplayRestarted, Unavailable
from repertory.core.run.experiment import Experiment
from repertory.core.run.node import Node
from repertory.core.storage.checkpoint import StartPoint
from repertory.launch.base import accelerators, threads
from repertory.launch.job.job import Job
from repertory.launch.nodes import messages, workers
from repertory.launch.nodes.backoff import Backoff
from repertory.launch.nodes.heartbeat import ProgressMonitor
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS, Message
from repertory.launch.records.result import RunFailed

_LONGEST_SLEEP = {"learner": 0.02, "actor": 0.02, "evaluator": HEARTBEAT_SECONDS / 2}


class SupervisorLink(abc.ABC):
    """A node's connection to its supervisor. Create it in the thread that will do the node's work."""

    def __init__(self) -> None:
        self.progress = ProgressMonitor()
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    @abc.abstractmethod
    def send(self, message: Message) -> None:
        """Sends a message. Any thread may call it."""

    @abc.abstractmethod
    def should_stop(self, wait: float = 0) -> bool:
        """Whether the supervisor has asked the node to stop, waiting up to `wait` seconds for it to ask."""

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                self.send(messages.Heartbeat(self.progress.read()))


class ReplayAccess(Protocol):
    """How a launcher's nodes start and reach the replay service."""

    def open(self, node: Node, job: Job, experiment: Experiment, start: StartPoint) -> None:
        """Starts the server, if this node is the one that hosts it."""

    def connect(self) -> Client:
        """Connects to the server, or raises Unavailable if that would take long."""


def _connect(replay: ReplayAccess, link: SupervisorLink) -> Client | None:
    """Tries until it succeeds, or gives None once told to stop. The supervisor decides when to give up."""
    while True:
        with contextlib.suppress(Unavailable):
            return replay.connect()
        link.progress.count_step(False)
        if link.should_stop(0.05):
            return None


def _step_until_done(worker: workers.Worker, role: str, link: SupervisorLink) -> bool:
    """Returns True once the worker has finished or is told to stop, and False if replay was restarted."""
    backoff, sleep = Backoff(_LONGEST_SLEEP[role]), 0.0
    while not (worker.finished or link.should_stop(sleep)):
        try:
            did_work = worker.step()
        except ReplayRestarted:
            return False
        except Unavailable:
            did_work = False
        link.progress.count_step(did_work)
        sleep = backoff.after(did_work)
    return True


def _work(node: Node, worker: workers.Worker, replay: ReplayAccess, link: SupervisorLink) -> None:
    link.progress.worker = worker
    while client := _connect(replay, link):
        worker.connect(client)
        if _step_until_done(worker, node.role, link):
            break
        if node.role == "learner":
            return link.send(messages.ReplayLost())
        client.close()
    workers.finish(worker, link.send)


def _flush_output() -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()


def _report_failure(node: Node, error: BaseException, link: SupervisorLink) -> None:
    # Some bad input shows only in the learner's process, which alone knows its devices.
    is_refusal = isinstance(error, UsageError) and node.role == "learner"
    report = str(error) if is_refusal or isinstance(error, RunFailed) else traceback.format_exc().rstrip()
    with contextlib.suppress(OSError):
        print(report, file=sys.stderr)
    _flush_output()
    with contextlib.suppress(OSError):
        link.send(messages.Refused(report) if is_refusal else messages.Failed(report))


def run_node(
    node: Node, pickled_job: bytes, start: StartPoint, replay: ReplayAccess, link: SupervisorLink
) -> None:
    """Runs a node until the supervisor ends its process. It returns only after reporting a failure.

    The job arrives pickled, so that a failure to import the user's code is reported like any other.
    """
    if node.role != "learner":  # The learner needs asynchronous calls, to fetch a batch during an update.
        threads.call_directly()
    accelerators.skip_plugins_if_cpu_only()
    try:
        with doing(Activity.LOADING):
            with seeds.importing():
                job = cloudpickle.loads(pickled_job)
            seeds.seed_global_generators(job.run.seed, *node.seed_names)
            experiment = job.experiment()
        replay.open(node, job, experiment, start)
        if node.role != "replay":
            worker = workers.create(node, job, experiment, start, link.send, link.should_stop)
            with contextlib.closing(worker):
                _work(node, worker, replay, link)
        _flush_output()
        if node.role not in ("learner", "replay"):
            link.send(messages.Done())
        # A finished node waits to be killed, because Reverb's threads can block the interpreter's shutdown.
        while True:
            link.progress.count_step(False)
            time.sleep(HEARTBEAT_SECONDS / 2)
    except BaseException as error:
        _report_failure(node, error, link)
