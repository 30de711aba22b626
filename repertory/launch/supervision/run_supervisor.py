"""A whole run: what its launcher is given, and when it ends, restarts a node or returns to a checkpoint."""

import dataclasses
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from repertory.core.errors import UsageError
from repertory.core.sources import Replay
from repertory.data.datasets.sampler import DatasetSampler
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import messages, workers
from repertory.launch.supervision.run_state import RunState
from repertory.launch.supervision.spawner import Command, Spawner
from repertory.launch.supervision.supervisor import Clock, Ending, NodeSupervisor, Restarts, Watched
from repertory.runtime import devices, machine, process_setup
from repertory.runtime.console import say
from repertory.runtime.nodes import Activity, Node
from repertory.store import checkpoint, curriculum_file, run_folder
from repertory.store.checkpoint import Checkpoint, StartPoint
from repertory.store.result import RunFailed

# The time that an actor has to complete its rollout, once the learner is done.
_LAST_ROLLOUT_SECONDS = 20.0
# The time that a stopping learner has to save its own state, once replay has gone.
_WITHOUT_REPLAY_SECONDS = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """A run that is ready to start, as a launcher receives it.

    Attributes:
        sampler: the run's dataset, already loaded, if the learner is to run in this process.
        start: the checkpoint to start from, if there is one.
        state: takes the nodes' messages, and says when the run should stop.
        announce_end: tells joined hosts that the run is over. It needs replay to be still running.
        abandon: for a launcher whose main thread is stuck in native code. It takes a description of that
            and whether the run has failed by it, closes the run's records, and ends the process.
    """

    job: Job
    experiment: Experiment
    sampler: DatasetSampler | None
    start: StartPoint
    state: RunState
    announce_end: Callable[[], None]
    abandon: Callable[[str, bool], NoReturn]

    def use_this_process(self, nodes: Iterable[Node]) -> None:
        """For a launcher that starts no process: sets this one up for a learner, and lists it."""
        machine.allow_accelerators()
        devices.fit_inline(self.experiment.is_small)
        self.state.writer.list_nodes((*node[:2], socket.gethostname(), os.getpid()) for node in nodes)


def commands_for(job: Job, experiment: Experiment, is_local: bool = True) -> list[Command]:
    """A command for each process of a run, to which a launcher adds any arguments.

    Replay is in the learner's process, unless it has a process or a host of its own.
    """
    is_shared = not (job.run.replay_process or job.run.replay_host)
    common = {"PYTHONUNBUFFERED": "1", **process_setup.compile_cache_environment()} if is_local else {}
    return [
        Command(
            roles=[role, "replay"] if role == "learner" and is_shared else [role],
            number=number,
            arguments=[],
            environment={**common, **devices.thread_environment(role, experiment.is_small, is_local)},
            needs_jax=not (role == "actor" and job.run.acts_in_learner),
        )
        for role, number, _ in workers.nodes_of(job)
        if not (role == "replay" and is_shared)
    ]


def _restorable_items(saved: Checkpoint, experiment: Experiment) -> int:
    """How many of the checkpoint's replay items the run can use with its present settings."""
    if not isinstance(experiment.plan.source, Replay):
        return 0
    items = checkpoint.saved_items(saved.folder)
    if items is not None and saved.manifest.item_layout == experiment.items.signature:
        return min(items, experiment.table.size)
    why = "was not saved" if items is None else "was saved with other settings, such as pack or n_step"
    say(f"Replay {why}, so it is refilled before learning goes on.")
    return 0


def _rewind_curriculum(saved: Checkpoint | None, job: Job, state: RunState) -> None:
    """A callback makes its changes in answer to rows of metrics, so they stay if all of the rows do."""
    text = saved.manifest.env_changes if saved else ""
    if not job.has_curriculum or text is None or (saved and not state.writer.has_rows_after(saved.manifest)):
        return
    with state.writer.tolerating_disk_errors("env-changes.json"):
        if curriculum_file.rewind(job.out, text):
            say("The callback's later changes to the environments are undone, as the learning from them is.")


def rewind(saved: Checkpoint | None, job: Job, experiment: Experiment, state: RunState) -> StartPoint:
    """Takes the run's records back to a checkpoint, and says where the next learner starts."""
    checkpoint.clear_unfinished(job.out / "checkpoints")
    _rewind_curriculum(saved, job, state)
    if saved is None:
        say("There is no checkpoint yet, so the run starts from the beginning.")
        state.rewind(0, 0)
        return StartPoint()
    updates = saved.manifest.updates
    env_steps = state.rewind(updates, saved.manifest.env_steps, saved.manifest.has_envs)
    say(f"Going on from checkpoint {saved.folder.name}, at {env_steps:,} steps and {updates:,} updates.")
    return StartPoint(str(saved.folder), env_steps, _restorable_items(saved, experiment))


class RunSupervisor(NodeSupervisor):
    """A lost actor or evaluator starts again. A lost learner or replay takes both back to a checkpoint."""

    def __init__(self, launch: Launch, spawner: Spawner, clock: Clock = time.monotonic) -> None:
        super().__init__(launch.job, spawner, launch.start, clock)
        self._launch, self._state = launch, launch.state
        self._restarts = Restarts(launch.job, launch.state.writer, clock)
        self._locations: dict[tuple[str, int], tuple[str, int]] = {}
        self._failure: RunFailed | None = None  # To be raised once the learner has saved.
        self._all_idle_seconds = 0.0
        self._postponed: list[Command] = []
        self._outlived_a_learner: list[Watched] = []

    def run(self, commands: Sequence[Command]) -> None:
        """Returns when the run has finished or has been stopped, and raises RunFailed if it cannot go on."""
        self._commands = commands
        super().run(commands)
        if self._failure:
            raise self._failure

    def _incarnation(self) -> str:
        return self._state.writer.incarnation

    def _is_stopping(self) -> bool:
        return self._state.stop_requested or self._failure is not None

    def _is_over(self) -> bool:
        if self._is_stopping() and not self._state.learner_started:
            return True  # There is nothing to save.
        # The learner and replay stay until the other nodes have finished, and are then simply killed.
        return self._state.learner_done and all(each.holds_state for each in self._running)

    def _activity_while_replay_is_away(self) -> Activity | None:
        """Until a new learner has started, its nodes are really waiting for it to compile."""
        return None if self._state.learner_started else Activity.COMPILING

    def _hear(self, watched: Watched, message: messages.Message) -> None:
        # Such an actor's count may include steps that the return to a checkpoint has undone.
        if not (isinstance(message, messages.ActorDone) and watched in self._outlived_a_learner):
            self._state.hear(message)

    def _spawn(self, commands: Iterable[Command]) -> None:
        for command in commands:
            # Until the new learner starts, a separate replay host still holds the old learner's parameters.
            if self._job.run.replay_host and not (self._state.learner_started or "learner" in command.roles):
                self._postponed.append(command)
            else:
                super()._spawn([command])
        self._list_nodes()

    def _after_polling(self, elapsed: float) -> None:
        for watched in self._running:
            if self._is_stopping():
                is_waiting = watched.timer.activity == Activity.WAITING_FOR_REPLAY
                if (
                    self._job.run.replay_host
                    and is_waiting
                    and watched.timer.seconds > _WITHOUT_REPLAY_SECONDS
                ):
                    watched.stop(_WITHOUT_REPLAY_SECONDS)
            elif self._state.learner_done and watched.node.role == "actor":
                watched.stop(_LAST_ROLLOUT_SECONDS)
        self._check_for_deadlock(elapsed)
        if self._postponed and self._state.learner_started:
            postponed, self._postponed = self._postponed, []
            self._spawn(postponed)
        self._list_nodes()

    def _before_killing(self) -> None:
        if not self._failure:
            self._launch.announce_end()

    def _after_ending(self, watched: Watched, ending: Ending) -> None:
        state, name = self._state, watched.node.name
        is_needed = not (self._is_stopping() or (state.learner_done and watched.node.role == "actor"))
        if ending.fault is None:
            # It finished because the old learner ended the run, which has since gone back to a checkpoint.
            if is_needed and watched in self._outlived_a_learner and not state.learner_ending:
                self._spawn([watched.command])
        elif not watched.holds_state:
            if is_needed:
                self._restart_stateless(watched, ending.fault)
        elif ending.raised:  # An exception of the learner's own, such as a loss's, would only come again.
            raise RunFailed(f"{name} {ending.fault}")
        elif not self._is_stopping():
            self._restarts.allow(watched.node, ending.fault, watched.timer.seconds)
            self._return_to_checkpoint()
        elif state.learner_started and not state.learner_done:
            if watched.node.role == "learner":
                raise self._failure or RunFailed(f"{name} {ending.fault}\nSo there is no last checkpoint.")
            for other in self._running:  # Only replay is lost, so the learner may yet save its own state.
                other.stop(_WITHOUT_REPLAY_SECONDS)

    def _restart_stateless(self, watched: Watched, fault: str) -> None:
        try:
            self._restarts.allow(watched.node, fault, watched.timer.seconds)
        except RunFailed as failure:
            self._failure = failure
        else:
            self._spawn([watched.command])

    def _return_to_checkpoint(self) -> None:
        """Restarts the learner and replay together. The other nodes keep running, and connect again."""
        for watched in [each for each in self._running if each.holds_state]:
            self._remove(watched)
        try:
            saved = run_folder.latest_checkpoint(self._job.out)
        except UsageError as error:
            raise RunFailed(str(error)) from error
        self._start = rewind(saved, self._job, self._launch.experiment, self._state)
        self._outlived_a_learner = list(self._running)
        present = [*self._postponed, *(each.command for each in self._running)]
        self._spawn(command for command in self._commands if command not in present)

    def _check_for_deadlock(self, elapsed: float) -> None:
        """No node has stalled when each is waiting for another, so that needs a check of its own."""
        run, idle_before = self._job.run, self._all_idle_seconds
        all_idle = all(
            each.timer.activity in (Activity.IDLE, Activity.STUCK) and each.timer.seconds < 1
            for each in self._running
        )
        self._all_idle_seconds = idle = idle_before + min(elapsed, 1.0) if all_idle else 0.0
        if run.port:  # Other hosts may stay away for any time. Say so after 10 s, and then once a minute.
            if (idle_before + 50) // 60 < (idle + 50) // 60:
                lacks_replay = run.replay_host and not self._state.learner_started
                awaited = f"replay at {run.replay_host}" if lacks_replay else "actors to join"
                say(f"Waiting for {awaited}, on port {run.port}.")
        elif run.stall_timeout is not None and idle > 2 * run.stall_timeout + 10:
            learner = next(each for each in self._running if each.node.role == "learner")
            self._all_idle_seconds = 0.0
            self._remove(learner)
            self._after_ending(learner, Ending(f"and every other node had nothing to do for {idle:.0f} s."))

    def _list_nodes(self) -> None:
        """Rewrites `nodes.json` if a process has started since it was last written."""
        locations = {
            (role, each.node.number): each.child.location
            for each in self._running
            for role in each.command.roles
            if each.child.location
        }
        latest = {**self._locations, **locations}
        listing = ((*node, *location) for node, location in latest.items())
        if latest != self._locations and self._state.writer.list_nodes(listing):
            self._locations = latest
