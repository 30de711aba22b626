"""Hears nodes directly, not through replay, replaces those that fail, and leaves none behind."""

import math
import time
from collections.abc import Callable, Iterable, Sequence

from repertory.core.errors import UsageError
from repertory.core.run.experiment import Experiment, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.job.job import Job
from repertory.launch.nodes import heartbeat as health
from repertory.launch.records.display import say
from repertory.launch.records.result import RunFailed
from repertory.launch.records.run_writer import Recorder
from repertory.launch.supervision import recovery
from repertory.launch.supervision.child import Child, Command, Spawner
from repertory.launch.supervision.signals import Interrupts

_STOP_SECONDS = 2.5
_LAST_ROUND_SECONDS = 20.0
_WITHOUT_REPLAY_SECONDS = 10.0
_DONE = "done"


def _holds_state(child: Child) -> bool:
    return child.node.role in ("learner", "replay")


class Supervisor:
    """One call of `run` starts and outlives every child."""

    def __init__(
        self,
        job: Job,
        experiment: Experiment,
        recorder: Recorder,
        interrupts: Interrupts,
        spawner: Spawner,
    ) -> None:
        self._job, self._experiment, self._recorder = job, experiment, recorder
        self._interrupts, self._spawner = interrupts, spawner
        self._restarts = recovery.Restarts(job, recorder)
        self._children: list[Child] = []
        self._listed: dict[tuple[str, int], tuple[str, int]] = {}
        self._failure: RunFailed | None = None
        self._idle = 0.0
        self._held: list[Command] = []

    def run(
        self, commands: Sequence[Command], start: Start, farewell: Callable[[], None] = lambda: None
    ) -> None:
        """Returns when the run has finished or has been stopped, and raises RunFailed if it cannot go on.

        `farewell` is called at an orderly end, while replay is still there.
        """
        self._commands, self._start = commands, start
        try:
            self._spawn(commands)
            then = time.monotonic()
            while not self._is_over():
                self._ask_to_stop()
                self._spawner.wait()
                passed, then = time.monotonic() - then, time.monotonic()
                for child in list(self._children):
                    if child in self._children and (fault := self._attend(child, passed)):
                        self._replace(child, fault)
                self._check_progress(passed)
                if self._held and self._recorder.learner_started:
                    held, self._held = self._held, []
                    self._spawn(held)
                self._list()
            if not self._failure:
                farewell()
        finally:
            for child in self._children:
                child.kill()
        if self._failure:
            raise self._failure

    @property
    def _stopping(self) -> bool:
        return bool(self._interrupts.received or self._recorder.satisfied or self._failure)

    def _is_over(self) -> bool:
        """Replay and the learner have to outlive the others, and have nothing to tidy."""
        if self._stopping and not self._recorder.learner_started:
            return True
        return self._recorder.learner_done and all(map(_holds_state, self._children))

    def _ask_to_stop(self) -> None:
        for child in self._children:
            if self._stopping:  # Replay goes on regardless, but then knows that a signal was for all.
                child.stop(math.inf if _holds_state(child) else _STOP_SECONDS)
            elif self._recorder.learner_done and child.node.role == "actor":
                child.stop(_LAST_ROUND_SECONDS)

    def _spawn(self, commands: Iterable[Command]) -> None:
        for command in commands:
            # Until its new learner has started, a replay host holds what the one before it published.
            if self._job.run.replay_host and not (
                self._recorder.learner_started or "learner" in command.roles
            ):
                self._held.append(command)
                continue
            node = Node(command.roles[0], command.number, self._recorder.life)
            log = recovery.log_file(self._job, node)
            self._children.append(
                self._spawner.spawn(command, node, self._start, log, self._job.run.stall_timeout)
            )
        self._list()

    def _list(self) -> None:
        placed = {
            (role, child.node.number): child.place
            for child in self._children
            for role in child.command.roles
            if child.place
        }
        if not placed.items() <= self._listed.items():
            self._listed.update(placed)
            self._recorder.nodes((*node, *place) for node, place in self._listed.items())

    def _remove(self, child: Child) -> None:
        child.kill()
        self._children.remove(child)

    def _attend(self, child: Child, passed: float) -> str | None:
        """Passes on what a child has said. Returns what is wrong with it, or _DONE."""
        ended = child.has_ended()
        for kind, fields, payload in child.receive():
            if kind == "beat":
                # Until a new learner is up, a wait for replay is a wait for its compiler.
                excused = fields["state"] == health.CALLING and not self._recorder.learner_started
                child.watch.hear(health.COMPILING if excused else fields["state"])
            elif kind == "done":
                return _DONE
            elif kind == "refused":
                raise UsageError(fields["fault"])
            elif kind == "lost":
                return fields["fault"]
            elif kind == "failed":
                if _holds_state(child):  # Its own error, such as a loss's, would only come again.
                    raise RunFailed(f"{child.node.name} {fields['fault']}")
                return fields["fault"]
            elif not (kind == "acted" and child.outlived_a_learner):  # It may count steps that were undone.
                self._recorder.hear(kind, fields, payload)
        if ended:
            return child.death()
        silent = time.monotonic() - child.heard
        frozen = silent > 2 * health.BEAT_SECONDS and child.is_frozen()
        if frozen:
            child.watch.hear(health.STUCK)
        if child.watch.is_overdue(passed) or (self._stopping and frozen and silent > _STOP_SECONDS):
            return child.stall()
        if self._stopping and child.watch.state == health.CALLING and self._job.run.replay_host:
            child.stop(_WITHOUT_REPLAY_SECONDS if child.watch.seconds > _WITHOUT_REPLAY_SECONDS else math.inf)
        if time.monotonic() < child.deadline:
            return None
        return "could not save, since replay was gone." if _holds_state(child) else _DONE

    def _replace(self, child: Child, fault: str) -> None:
        recorder, holds_state = self._recorder, _holds_state(child)
        self._remove(child)
        spare = self._stopping or (recorder.learner_done and child.node.role == "actor")
        if fault == _DONE and child.outlived_a_learner and not (spare or recorder.learner_ending):
            self._spawn([child.command])  # It heard of an end that was then undone.
        if fault == _DONE or (spare and not holds_state):
            return
        if self._stopping:
            if recorder.learner_done or not recorder.learner_started:
                return
            if child.node.role == "replay":  # The learner may yet save its own state.
                for each in self._children:
                    each.stop(_WITHOUT_REPLAY_SECONDS)
                return
            raise self._failure or RunFailed(f"{child.node.name} {fault}\nSo there is no last checkpoint.")
        try:
            self._restarts.allow(child.node, fault, child.watch.seconds)
        except RunFailed as failure:
            if holds_state:
                raise
            self._failure = failure  # The learner is sound, so it saves first.
            return
        if holds_state:
            self._return_to_checkpoint()
        else:
            self._spawn([child.command])

    def _return_to_checkpoint(self) -> None:
        """The learner and replay go back together. The other nodes stay, and rejoin."""
        for child in [child for child in self._children if _holds_state(child)]:
            self._remove(child)
        try:
            saved = recovery.latest(self._job.out)
        except UsageError as error:
            raise RunFailed(str(error)) from error
        self._start = recovery.rewind(saved, self._job, self._experiment, self._recorder)
        for child in self._children:
            child.outlived_a_learner = True
        running = [*self._held, *(child.command for child in self._children)]
        self._spawn(command for command in self._commands if command not in running)

    def _check_progress(self, passed: float) -> None:
        """Every node may be well, and each waiting for another."""
        timeout = self._job.run.stall_timeout
        all_idle = all(
            child.watch.state in (health.IDLE, health.STUCK) and child.watch.seconds < 1
            for child in self._children
        )
        before, self._idle = self._idle, self._idle + min(passed, 1.0) if all_idle else 0.0
        if port := self._job.run.port:  # Other hosts come and go as they please.
            if (before + 50) // 60 < (self._idle + 50) // 60:
                away = self._job.run.replay_host and not self._recorder.learner_started
                whom = f"replay at {self._job.run.replay_host}" if away else "actors to join"
                say(f"Waiting for {whom}, on port {port}.")
        elif timeout is not None and self._idle > 2 * timeout + 10:
            learner = next(child for child in self._children if child.node.role == "learner")
            fault, self._idle = f"and every other node had nothing to do for {self._idle:.0f} s.", 0.0
            self._replace(learner, fault)
