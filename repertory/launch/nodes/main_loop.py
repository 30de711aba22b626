"""What a node does in a process of its own, under either launcher that gives it one."""

import abc
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from typing import Any, Protocol

import cloudpickle

from repertory.core.errors import UsageError
from repertory.core.replay.service import Client, Replaced, Unavailable
from repertory.core.run.experiment import Experiment, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.base import threads
from repertory.launch.job.job import Job
from repertory.launch.nodes import heartbeat as health
from repertory.launch.nodes import workers as roles
from repertory.launch.nodes.backoff import Naps
from repertory.launch.records.result import RunFailed

_LONGEST_NAP = {"learner": 0.02, "actor": 0.02, "evaluator": health.BEAT_SECONDS / 2}


class Line(abc.ABC):
    """A node's end of its line to the supervisor, which can only ask it to stop. Make it in its thread."""

    def __init__(self) -> None:
        self.pulse = health.Pulse()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    @abc.abstractmethod
    def tell(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None: ...

    @abc.abstractmethod
    def stopping(self, wait: float = 0) -> bool:
        """Once true, it stays true."""

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(health.BEAT_SECONDS)
                self.tell("beat", {"state": self.pulse.read()})


class Service(Protocol):
    """A launcher's replay."""

    def open(self, node: Node, job: Job, experiment: Experiment, start: Start) -> None:
        """Starts the server, if that is for this node to do."""

    def connect(self) -> Client:
        """Raises Unavailable rather than wait for long."""


def _connect(service: Service, line: Line) -> Client | None:
    """None if told to stop first. The supervisor decides when replay has been away too long."""
    while True:
        with contextlib.suppress(Unavailable):
            return service.connect()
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


def _work(node: Node, worker: roles.Worker, service: Service, line: Line) -> None:
    line.pulse.worker = worker
    while client := _connect(service, line):
        worker.join(client)
        if _drive(worker, node.role, line):
            break
        if node.role == "learner":  # The two go back to a checkpoint together.
            return line.tell("lost", {"fault": "lost its replay, which has started again."})
        client.close()
    roles.end(worker, line.tell)


def _flush_output() -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()


def live(node: Node, code: bytes, start: Start, service: Service, line: Line) -> None:
    """Returns only once it has reported a failure. The job comes as bytes, so that loading it can be one."""
    if node.role != "learner":  # Which fetches while its call runs.
        threads.call_directly()
    try:
        job = cloudpickle.loads(code)
        experiment = job.experiment()
        service.open(node, job, experiment, start)
        if node.role != "replay":
            worker = roles.start(node, job, experiment, start, line.tell, line.stopping)
            with contextlib.closing(worker):
                _work(node, worker, service, line)
        _flush_output()
        if node.role not in ("learner", "replay"):
            line.tell("done", {})
        # The supervisor ends every node, since Reverb's threads can block an interpreter's own teardown.
        while True:
            line.pulse.turn(False)
            time.sleep(health.BEAT_SECONDS / 2)
    except BaseException as error:
        # Only the learner can know some things, such as how many devices it has.
        refused = isinstance(error, UsageError) and node.role == "learner"
        report = str(error) if refused or isinstance(error, RunFailed) else traceback.format_exc().rstrip()
        with contextlib.suppress(OSError):
            print(report, file=sys.stderr)
        _flush_output()
        with contextlib.suppress(OSError):
            line.tell(
                *(("refused", {"fault": report}) if refused else ("failed", {"fault": f"failed:\n{report}"}))
            )
