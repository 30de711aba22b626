"""The one loop that watches processes, replaces those that fail, and leaves none behind.

`RunSupervisor` adds the rules for a whole run, `multihost.joining` those for actors on another host, and
`sweeps.pool` those for the runs of a sweep.
"""

import abc
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from repertory.core.errors import UsageError
from repertory.core.run.node import Node
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS
from repertory.launch.records.live_folder import location
from repertory.launch.supervision import pausing
from repertory.launch.supervision.child import Child, Command, Spawner
from repertory.launch.supervision.stall_timer import StallTimer
from repertory.runtime.nodes import Activity
from repertory.store.checkpoint import StartPoint

# The time that an actor or the evaluator has to close its environments, once asked to stop.
STOP_SECONDS = 2.5


@dataclasses.dataclass(eq=False)
class Watched:
    """A running process, with the supervisor's own notes on it.

    Attributes:
        deadline: when it will be killed, if it has been asked to stop.
    """

    command: Command
    node: Node
    child: Child
    timer: StallTimer
    deadline: float = math.inf

    @property
    def holds_state(self) -> bool:
        """Whether it has something that a checkpoint saves. Actors and the evaluator have nothing."""
        return self.node.role in ("learner", "replay")

    def stop(self, seconds: float) -> None:
        """Asks the node to finish, and gives it that long."""
        self.child.ask_to_stop()
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def describe_stall(self) -> str:
        stall, frames = self.timer.describe(self.child.is_frozen()), self.child.stack()[-12:]
        if self.child.location is None:
            return f"{stall}, and never got a process. Does the cluster have room for it?"
        return "\n".join([f"{stall}, at:", *frames]) if frames else f"{stall}."


@dataclasses.dataclass(frozen=True)
class Ending:
    """Why a process is to be removed.

    Attributes:
        fault: what went wrong, as a phrase to follow the node's name, or None if nothing did.
        raised: whether the fault is an exception in the node's own code.
    """

    fault: str | None = None
    raised: bool = False


class Supervisor(abc.ABC):
    """Starts processes, reads their messages, and finds those that have died or stalled."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._running: list[Watched] = []

    def supervise(self, begin: Callable[[], None] = lambda: None) -> None:
        """Calls `begin` to start the first processes, and returns when the work is over.

        However it ends, every process that it started is gone.
        """
        try:
            with pausing.together_with(lambda: [watched.child for watched in self._running]):
                begin()
                self._watch()
            self._before_killing()
        finally:
            for watched in self._running:
                watched.child.kill()

    def _watch(self) -> None:
        then = time.monotonic()
        while not self._is_over():
            if self._is_stopping():
                for watched in self._running:
                    watched.stop(math.inf if watched.holds_state else STOP_SECONDS)
            self._spawner.wait()
            elapsed, then = time.monotonic() - then, time.monotonic()
            for watched in list(self._running):
                if watched in self._running and (ending := self._poll(watched, elapsed)):
                    self._remove(watched)
                    self._after_ending(watched, ending)
            self._after_polling(elapsed)

    @abc.abstractmethod
    def _is_stopping(self) -> bool:
        """Whether every node should be asked to finish."""

    @abc.abstractmethod
    def _is_over(self) -> bool:
        """Whether nothing is left to wait for."""

    @abc.abstractmethod
    def _after_ending(self, watched: Watched, ending: Ending) -> None:
        """Replaces a process that has been removed, leaves it out, or raises RunFailed."""

    @abc.abstractmethod
    def _after_polling(self, elapsed: float) -> None:
        """Makes any checks of its own, after each pass over the processes."""

    def _activity_while_replay_is_away(self) -> Activity | None:
        """What a wait for replay should count as, while replay is known to be away for a good reason."""
        return None

    def _hear(self, watched: Watched, message: messages.Message) -> None:  # noqa: B027
        """Takes a message that is about the run, and not about the node's health."""

    def _before_killing(self) -> None:  # noqa: B027
        """Is called at an orderly end, while the remaining processes still run."""

    def _add(
        self, command: Command, node: Node, start: StartPoint, log: Path, stall_timeout: float | None
    ) -> Watched:
        child = self._spawner.spawn(command, node, start, location(log))
        self._running.append(Watched(command, node, child, StallTimer(stall_timeout)))
        return self._running[-1]

    def _remove(self, watched: Watched) -> None:
        watched.child.kill()
        self._running.remove(watched)

    def _poll(self, watched: Watched, elapsed: float) -> Ending | None:
        """Reads a process's messages, and says why it should be removed, if it should."""
        child, timer = watched.child, watched.timer
        has_exited = child.has_exited()  # Asked first, so that its last messages are read before its end.
        for message in child.receive():
            match message:
                case messages.Heartbeat(Activity.WAITING_FOR_REPLAY):
                    timer.hear(self._activity_while_replay_is_away() or message.activity)
                case messages.Heartbeat(activity):
                    timer.hear(activity)
                case messages.Done():
                    return Ending()
                case messages.Failed(report):
                    return Ending(f"failed:\n{report}", raised=True)
                case messages.ReplayLost():
                    return Ending("lost its replay, which has started again.")
                case messages.Refused(reason):
                    raise UsageError(reason)
                case _:
                    self._hear(watched, message)
        if has_exited:
            return Ending(child.describe_exit())
        silence = time.monotonic() - child.last_heard
        is_frozen = silence > 2 * HEARTBEAT_SECONDS and child.is_frozen()
        if is_frozen:
            timer.hear(Activity.STUCK)
        if timer.is_overdue(elapsed) or (is_frozen and silence > STOP_SECONDS and self._is_stopping()):
            return Ending(watched.describe_stall())
        if time.monotonic() < watched.deadline:
            return None
        return Ending("could not save in time, as when replay has gone." if watched.holds_state else None)


class NodeSupervisor(Supervisor):
    """Supervises nodes of one job."""

    def __init__(self, job: Job, spawner: Spawner, start: StartPoint) -> None:
        super().__init__(spawner)
        self._job, self._start = job, start

    def run(self, commands: Sequence[Command]) -> None:
        """Starts a node for each command, and returns when the work is over."""
        self.supervise(lambda: self._spawn(commands))

    @abc.abstractmethod
    def _incarnation(self) -> str:
        """The incarnation of a node that starts now, which gives it seeds of its own."""

    def _spawn(self, commands: Iterable[Command]) -> None:
        saved = self._start.checkpoint and str(location(Path(self._start.checkpoint)))
        start = dataclasses.replace(self._start, checkpoint=saved, run_folder=str(location(self._job.out)))
        for command in commands:
            node = Node(command.roles[0], command.number, self._incarnation())
            self._add(command, node, start, self._job.log_file(node), self._job.run.stall_timeout)
