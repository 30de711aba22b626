"""The loop that a node runs in a process of its own: connect to replay, step its worker, and report.

It does not import JAX, which an actor under `--inference learner` goes without.
"""

import collections
import contextlib
import faulthandler
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

from repertory.core.errors import UsageError
from repertory.data.replay.in_memory import MemoryClient
from repertory.data.replay.service import Client, ReplayRestarted, Unavailable
from repertory.launch.nodes import messages
from repertory.launch.nodes.link import PipeLink, SupervisorLink, follow_jax_if_imported
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS
from repertory.runtime.nodes import Node
from repertory.store.result import RunFailed

_SHORTEST_SLEEP = 0.0005
_LONGEST_SLEEP = {"learner": 0.02, "actor": 0.02, "evaluator": HEARTBEAT_SECONDS / 2}
# The count in replay's status that an idle node waits on. The evaluator skips most parameters, so it polls.
_AWAITED_COUNT = {"learner": "inserted", "actor": "published"}
_LONGEST_WAIT = 0.1


class Backoff:
    """How long an idle node sleeps before it polls replay again.

    Polling costs CPU time on both the node and the server. So the node first sleeps through most of the
    shortest wait that it has had recently, and only then polls often.
    """

    def __init__(self, longest: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._longest, self._clock = longest, clock
        self._recent_waits = collections.deque([0.0], maxlen=8)
        self._idle_since: float | None = None
        self._waited = 0.0

    def after(self, did_work: bool) -> float:
        """The seconds to sleep after a step of the node's worker."""
        if did_work:
            if self._idle_since is not None:
                self._recent_waits.append(self._waited)  # The wait ended when the work began.
            self._idle_since = None
            return 0.0
        now = self._clock()
        self._idle_since = self._idle_since or now
        idle = now - self._idle_since
        sleep = min(self._longest, max(_SHORTEST_SLEEP, idle / 32, 0.7 * min(self._recent_waits) - idle))
        self._waited = idle + sleep
        return sleep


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
    follow_jax_if_imported()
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


def start_fields() -> dict[str, Any]:
    """The fields of the StartPoint that this process was started with."""
    return json.loads(os.environ["REPERTORY_START"])


def run_in_child(role: str, number: int, set_up: SetUp) -> NoReturn:
    """Runs a node in a process that `SubprocessSpawner` has started."""
    link = PipeLink()

    def on_signal(signal_number: int, _: object) -> None:
        # Slurm and systemd signal every process at once. The supervisor then asks for an orderly stop, so
        # the node dies of the signal only if no such request follows.
        if not link.should_stop(wait=2):
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    # These replace Launchpad's handlers, which would swallow the signals.
    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, on_signal)
    faulthandler.register(signal.SIGUSR2)
    node = Node(role, number, os.environ["REPERTORY_INCARNATION"])
    run_node(node, set_up, link)
    os._exit(1)
