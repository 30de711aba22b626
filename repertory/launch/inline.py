"""The inline launcher: the nodes take turns in the caller's thread, so one seed gives one result."""

import collections
import contextlib
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from repertory.core.errors import UsageError, one_line
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.job.job import Job
from repertory.launch.nodes import workers
from repertory.launch.nodes.main_loop import Worker
from repertory.launch.supervision import fork_server
from repertory.launch.supervision.run_supervisor import Launch
from repertory.launch.supervision.stalls import Stalled, Watchdog
from repertory.launch.supervision.supervisor import Restarts
from repertory.runtime import cleanup, seeds, xla
from repertory.runtime.nodes import Node
from repertory.store.result import RunFailed

_LEARNER = Node("learner")


class _Workers:
    """The run's workers, by node. One that fails is replaced at its next turn, unless it is the learner.

    Attributes:
        failure: to be raised once the learner has saved, if another node has failed too often.
        has_ended: whether all that is left is to close the workers.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch, self._job, self._state = launch, launch.job, launch.state
        run = launch.job.run
        self._restarts = Restarts(launch.job, launch.state.writer)
        seed = seeds.derive(run.seed, *filter(None, ["replay", launch.state.writer.incarnation]))
        self._server = MemoryServer(launch.experiment.service_table(launch.start.items), seed)
        self._workers: dict[Node, Worker] = {}
        self.watchdog = Watchdog(None if run.debug else run.stall_timeout, self._abandon)
        self._at_work, self.has_ended = _LEARNER, False
        self.failure: RunFailed | None = None

    def is_stopping(self) -> bool:
        return self._state.stop_requested or self.failure is not None

    def is_finished(self, node: Node) -> bool:
        return self.is_stopping() or (node in self._workers and self._workers[node].finished)

    def start(self, node: Node) -> None:
        if node not in self._workers and not self.is_stopping():
            with cleanup.new_processes_end_with_this_one():
                self._guarded(node, lambda: self._create(node))

    def step(self, node: Node) -> bool:
        if self.is_finished(node):
            return False
        self.start(node)
        return node in self._workers and self._guarded(node, self._workers[node].step)

    def finish(self, node: Node) -> None:
        if node in self._workers:
            self._guarded(node, lambda: workers.finish(self._workers[node], self._state.hear))

    def close(self, node: Node) -> None:
        """Closes a worker, which waits for a save under way, unless a second signal has come."""
        worker = self._workers.pop(node, None)
        if worker is not None and not self._state.signals.repeated:
            self._at_work, self.watchdog.stopping_seconds = node, 0.0
            # A broken environment may fail to close too.
            with contextlib.suppress(Exception, Stalled), self.watchdog.watching(node != _LEARNER):
                worker.close()

    def _abandon(self, stall: str) -> NoReturn:
        """The learner is between two steps while another node is stuck, so another thread can save it."""
        loses_state = self._at_work == _LEARNER and self._state.learner_started
        has_failed = loses_state or bool(self.failure) or not (self._state.stop_requested or self.has_ended)
        stall = f"{self._at_work.name} {stall}"
        if self._at_work != _LEARNER and _LEARNER in self._workers and not self._state.learner_done:
            try:
                workers.finish(self._workers[_LEARNER], self._state.hear)
            except Exception as error:
                has_failed, stall = True, f"The run could not save ({one_line(error)}), and {stall}"
        self._launch.abandon(stall, has_failed)

    def _create(self, node: Node) -> None:
        launch, state = self._launch, self._state
        self._workers[node] = workers.create(
            node._replace(incarnation=state.writer.incarnation),
            launch.job,
            launch.experiment,
            launch.start,
            state.hear,
            self.is_stopping,
            launch.sampler,
        )
        self._workers[node].connect(MemoryClient(self._server))

    def _guarded(self, node: Node, work: Callable[[], Any]) -> bool:
        """Runs a worker's code under the watchdog, and says whether it did any work."""
        watchdog = self.watchdog
        try:
            self._at_work, watchdog.progress.worker = node, self._workers.get(node)
            # A learner that is still compiling has nothing to save, so a signal need not wait for it.
            with watchdog.watching(may_interrupt=node != _LEARNER or not self._state.learner_started):
                did_work = bool(work())
        except (Exception, Stalled, SystemExit) as error:
            if isinstance(error, Stalled) and self.is_stopping() and not self._state.learner_started:
                return False
            if isinstance(error, UsageError) and node.role == "learner" and node not in self._workers:
                raise
            if self._job.run.debug or self._state.signals.repeated or isinstance(error, RunFailed):
                raise  # Unchanged, so that a debugger's post-mortem lands where the error happened.
            self._recover(node, error)
            return False
        watchdog.progress.count_step(did_work)
        return did_work

    def _recover(self, node: Node, error: BaseException) -> None:
        report = traceback.format_exc()
        fault = f"failed:\n{report.rstrip()}"
        if isinstance(error, Stalled):
            frames = traceback.format_tb(error.__traceback__)[:-1]
            fault = f"{error}:\n{''.join(frames).rstrip()}"
        with contextlib.suppress(OSError), open(self._job.log_file(node), "a") as log:
            log.write(report)
        if node.role == "learner":
            raise RunFailed(f"learner {fault}") from error
        self.close(node)
        if not self.is_stopping():
            try:
                self._restarts.allow(node, fault, error.seconds if isinstance(error, Stalled) else 0)
            except RunFailed as failure:
                self.failure, failure.__cause__ = failure, error


def check(job: Job) -> None:
    """Any job can run inline."""


def run(launch: Launch) -> None:
    """Steps the learner, the evaluator and the actors in turn until the run ends."""
    job, experiment = launch.job, launch.experiment
    fork_server.close()
    nodes = workers.nodes_of(job)
    launch.use_this_process(nodes)
    actors = collections.deque(node for node in nodes if node.role == "actor")
    learner, evaluators = _LEARNER, [node for node in nodes if node.role == "evaluator"]
    running = _Workers(launch)
    with jax.disable_jit(job.run.debug), running.watchdog, contextlib.ExitStack() as stack:
        stack.enter_context(seeds.global_generators(job.run.seed, "learner"))
        for node in nodes:
            stack.callback(running.close, node)
        for node in (learner, *evaluators, *actors):
            running.start(node)
        if not running.is_stopping():
            xla.while_compiling(launch.state.policy_writer.prepare)
        while not running.is_finished(learner):
            # With no replay ratio the learner never runs out of work, so it takes one step for each turn.
            while running.step(learner) and experiment.plan.limited:
                pass
            for node in evaluators:
                running.step(node)
            for node in actors:
                running.step(node)
            actors.rotate(-1)  # Otherwise the first few would use all the room that the rate limiter allows.
        running.finish(learner)
        for node in evaluators:
            while not running.is_finished(node):
                running.step(node)
        running.has_ended = True
    if running.failure:
        raise running.failure
