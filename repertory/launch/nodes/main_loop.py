"""What a node does in a process of its own, whichever launcher started that process.

It does not import JAX, which an actor under `--inference learner` goes without.
"""

import abc
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, Protocol

from repertory.core.errors import UsageError
from repertory.core.run.node import Node
from repertory.data.replay.in_memory import MemoryClient
from repertory.data.replay.service import Client, ReplayRestarted, Unavailable
from repertory.launch.nodes import heartbeat, messages
from repertory.launch.nodes.backoff import Backoff
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS, Message
from repertory.runtime.nodes import Activity, slow_work_has_ended
from repertory.store.result import RunFailed

_LONGEST_SLEEP = {"learner": 0.02, "actor": 0.02, "evaluator": HEARTBEAT_SECONDS / 2}
# The count in replay's status that an idle node waits on. The evaluator skips most parameters, so it polls.
_AWAITED_COUNT = {"learner": "inserted", "actor": "published"}
_LONGEST_WAIT = 0.1


class Worker(Protocol):
    """An actor, the learner or the evaluator. Each `step` does a bounded amount of work."""

    @property
    def finished(self) -> bool: ...

    def connect(self, client: Client) -> None:
        """Starts to use a replay service."""

    def step(self) -> bool:
        """Does the next piece of work without waiting long for it, and says whether there was any."""

    def close(self) -> None: ...


class Work(NamedTuple):
    """A node that is ready to run.

    Attributes:
        connect: connects to replay, or raises Unavailable if that would take long.
        finish: has the worker save and report what it must, once it has finished or has been told to stop.
    """

    worker: Worker
    connect: Callable[[], Client]
    finish: Callable[[], None]


class SupervisorLink(abc.ABC):
    """A node's connection to its supervisor. Create it in the thread that will do the node's work."""

    def __init__(self) -> None:
        self.progress = heartbeat.ProgressMonitor()
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    @abc.abstractmethod
    def send(self, message: Message) -> None:
        """Sends a message. Any thread may call it."""

    @abc.abstractmethod
    def should_stop(self, wait: float = 0) -> bool:
        """Whether the supervisor has asked the node to stop, waiting up to `wait` seconds for it to ask."""

    def _activity(self) -> Activity:
        return self.progress.read()

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                slow_work_has_ended.wait(HEARTBEAT_SECONDS)
                slow_work_has_ended.clear()
                self.send(messages.Heartbeat(self._activity()))


# Builds a node in its own process. It returns None for a replay server, which has no loop to run.
SetUp = Callable[[Node, SupervisorLink], Work | None]


def _connect(work: Work, link: SupervisorLink) -> Client | None:
    """Tries until it succeeds, or gives None once told to stop. The supervisor decides when to give up."""
    while True:
        with contextlib.suppress(Unavailable):
            return work.connect()
        link.progress.count_step(False)
        if link.should_stop(0.02):
            return None


def _step_until_done(worker: Worker, client: Client, role: str, link: SupervisorLink) -> bool:
    """Returns True once the worker has finished or is told to stop, and False if replay was restarted."""
    backoff, sleep = Backoff(_LONGEST_SLEEP[role]), 0.0
    can_wait = client if isinstance(client, MemoryClient) and role in _AWAITED_COUNT else None
    while not (worker.finished or link.should_stop(sleep)):
        try:
            did_work = worker.step()
            if can_wait and not (did_work or worker.finished):
                can_wait.wait_for_change(_AWAITED_COUNT[role], _LONGEST_WAIT)
        except ReplayRestarted:
            return False
        except Unavailable:
            did_work = False
        link.progress.count_step(did_work)
        sleep = 0.0 if can_wait else backoff.after(did_work)
    return True


def _run(node: Node, work: Work, link: SupervisorLink) -> None:
    link.progress.worker = work.worker
    heartbeat.follow_jax_if_imported()
    while client := _connect(work, link):
        work.worker.connect(client)
        if _step_until_done(work.worker, client, node.role, link):
            break
        if node.role == "learner":
            return link.send(messages.ReplayLost())
        client.close()
    work.finish()


def _flush_output() -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()


def report_failure(node: Node, error: BaseException, link: SupervisorLink) -> None:
    """Writes the exception that is being handled to the node's log, and tells the supervisor."""
    # Some bad input shows only in the learner's process, which alone knows its devices.
    is_refusal = isinstance(error, UsageError) and node.role == "learner"
    report = str(error) if is_refusal or isinstance(error, RunFailed) else traceback.format_exc().rstrip()
    with contextlib.suppress(OSError):
        print(report, file=sys.stderr)
    _flush_output()
    with contextlib.suppress(OSError):
        link.send(messages.Refused(report) if is_refusal else messages.Failed(report))


def run_node(node: Node, set_up: SetUp, link: SupervisorLink) -> None:
    """Runs a node until the supervisor ends its process. It returns only after reporting a failure."""
    try:
        if work := set_up(node, link):
            with contextlib.closing(work.worker):
                _run(node, work, link)
        _flush_output()
        if node.role not in ("learner", "replay"):
            link.send(messages.Done())
        # A finished node waits to be killed, because Reverb's threads can block the interpreter's shutdown.
        while True:
            link.progress.count_step(False)
            time.sleep(HEARTBEAT_SECONDS / 2)
    except BaseException as error:
        report_failure(node, error, link)
