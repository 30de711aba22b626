"""The inline launcher: every node takes its turn in one thread, so one seed gives one result."""

import collections
import contextlib
import os
import socket
import traceback
from collections.abc import Callable
from typing import Any

import jax

from repertory.core.compute import seeds
from repertory.core.errors import UsageError
from repertory.core.replay.in_memory import MemoryClient, MemoryServer
from repertory.core.run.experiment import Experiment, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.base import accelerators, threads
from repertory.launch.job.job import Job
from repertory.launch.nodes import workers as roles
from repertory.launch.records.result import RunFailed
from repertory.launch.records.run_writer import Recorder
from repertory.launch.supervision import recovery
from repertory.launch.supervision.signals import Interrupts
from repertory.launch.supervision.watchdog import Stalled, Watchdog


class _Turns:
    """The run's workers. One that fails is replaced at its next turn, unless it is the learner."""

    def __init__(
        self, job: Job, experiment: Experiment, recorder: Recorder, interrupts: Interrupts, start: Start
    ) -> None:
        self._job, self._experiment, self._recorder, self._start = job, experiment, recorder, start
        self._interrupts, self._restarts = interrupts, recovery.Restarts(job, recorder)
        seed = seeds.derive(job.run.seed, *filter(None, ["replay", recorder.life]))
        self._server = MemoryServer(experiment.table.restoring(start.items), seed)
        self._workers: dict[Node, roles.Worker] = {}
        self.watchdog = Watchdog(
            None if job.run.debug else job.run.stall_timeout, lambda: bool(interrupts.received)
        )
        self.failure: RunFailed | None = None

    def stopping(self) -> bool:
        return bool(self._interrupts.received or self._recorder.satisfied or self.failure)

    def finished(self, node: Node) -> bool:
        return self.stopping() or (node in self._workers and self._workers[node].finished)

    def start(self, node: Node) -> None:
        if node not in self._workers and not self.stopping():
            self._guard(node, lambda: self._create(node))

    def step(self, node: Node) -> bool:
        if self.finished(node):
            return False
        self.start(node)
        return node in self._workers and self._guard(node, self._workers[node].step)

    def end(self, node: Node) -> None:
        if node in self._workers:
            self._guard(node, lambda: roles.end(self._workers[node], self._recorder.hear))

    def close(self, node: Node) -> None:
        """A save under way is waited for, unless a second signal says not to."""
        worker = self._workers.pop(node, None)
        if worker is not None and not self._interrupts.insisted:
            self.watchdog.armed, self.watchdog.expendable = True, node.role != "learner"
            self.watchdog.stopping_for = 0.0
            with contextlib.suppress(Exception, Stalled):  # A broken environment may not close either.
                worker.close()
            self.watchdog.armed = False

    def _create(self, node: Node) -> None:
        born, tell = node._replace(life=self._recorder.life), self._recorder.hear
        self._workers[node] = roles.start(born, self._job, self._experiment, self._start, tell, self.stopping)
        self._workers[node].join(MemoryClient(self._server))

    def _guard(self, node: Node, work: Callable[[], Any]) -> bool:
        watchdog = self.watchdog
        try:
            watchdog.pulse.worker, watchdog.expendable = self._workers.get(node), node.role != "learner"
            watchdog.armed = True
            moved = bool(work())
            watchdog.armed = False
        except (Exception, Stalled, SystemExit) as error:
            watchdog.armed = False
            if isinstance(error, UsageError) and node.role == "learner" and node not in self._workers:
                raise
            if self._job.run.debug or self._interrupts.insisted or isinstance(error, RunFailed):
                raise  # A debugger's post-mortem should land where it happened.
            self._recover(node, error)
            return False
        watchdog.pulse.turn(moved)
        return moved

    def _recover(self, node: Node, error: BaseException) -> None:
        report = traceback.format_exc()
        fault = f"failed:\n{report.rstrip()}"
        if isinstance(error, Stalled):
            frames = traceback.format_tb(error.__traceback__)[:-1]
            fault = f"{error}:\n{''.join(frames).rstrip()}"
        with contextlib.suppress(OSError), open(recovery.log_file(self._job, node), "a") as log:
            log.write(report)
        if node.role == "learner":
            raise RunFailed(f"learner {fault}") from error
        self.close(node)
        if not self.stopping():
            try:
                self._restarts.allow(node, fault, error.seconds if isinstance(error, Stalled) else 0)
            except RunFailed as failure:
                self.failure, failure.__cause__ = failure, error


def run(job: Job, experiment: Experiment, recorder: Recorder, interrupts: Interrupts, start: Start) -> None:
    """Returns when the run has finished or has been stopped, and raises RunFailed if it cannot go on."""
    accelerators.allow()
    threads.fit_inline(experiment)
    nodes = roles.nodes(job, "")
    recorder.nodes((node.role, node.number, socket.gethostname(), os.getpid()) for node in nodes)
    actors = collections.deque(node for node in nodes if node.role == "actor")
    learner, evaluators = Node("learner"), [node for node in nodes if node.role == "evaluator"]
    turns = _Turns(job, experiment, recorder, interrupts, start)
    with jax.disable_jit(job.run.debug), turns.watchdog, contextlib.ExitStack() as stack:
        for node in nodes:
            stack.callback(turns.close, node)
        for node in (learner, *evaluators, *actors):
            turns.start(node)
        if not turns.stopping():
            recorder.policy.prepare()  # The learner is still compiling, on another core.
        while not turns.finished(learner):
            # With no replay ratio there is always more to learn, so the sides take equal turns.
            while turns.step(learner) and experiment.plan.limited:
                pass
            for node in evaluators:
                turns.step(node)
            for node in actors:
                turns.step(node)
            actors.rotate(-1)  # Or the first few would take all the room that the limiter makes.
        turns.end(learner)
        for node in evaluators:
            while not turns.finished(node):
                turns.step(node)
    if turns.failure:
        raise turns.failure
