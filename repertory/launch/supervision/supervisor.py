"""The one loop that watches processes, replaces those that fail, and leaves none behind.

`RunSupervisor` adds the rules for a whole run, `launchpad/joining.py` those for actors on another host, and
`workflows/sweeps/pool.py` those for the runs of a sweep.
"""

import abc
import contextlib
import dataclasses
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import psutil

from repertory.core.errors import UsageError
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS
from repertory.launch.supervision.run_state import RunWriter
from repertory.launch.supervision.spawner import Child, Command, Spawner
from repertory.launch.supervision.stalls import StallTimer
from repertory.runtime.console import say
from repertory.runtime.files import live_location
from repertory.runtime.nodes import Activity, Node
from repertory.store import checkpoint
from repertory.store.checkpoint import StartPoint
from repertory.store.result import RunFailed

Clock = Callable[[], float]
# The time that an actor or the evaluator has to close its environments, once asked to stop.
STOP_SECONDS = 2.5
# A node that has run well for this long is forgiven its earlier faults.
_HEALTHY_SECONDS = 600.0


def _local_processes(children: Iterable[Child]) -> list[psutil.Process]:
    """The nodes that descend from this process, and whatever those have started. Any others go on."""
    pids, found = {child.location[1] for child in children if child.location}, []
    for process in psutil.Process().children(recursive=True):
        if process.pid in pids:
            with contextlib.suppress(psutil.Error):
                found += [process, *process.children(recursive=True)]
    return found


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


@contextlib.contextmanager
def pausing_together_with(children: Callable[[], Iterable[Child]]) -> Iterator[None]:
    """While it lasts, the processes that `children` gives stop when this one does, and continue with it."""

    def pause(number: int, frame: object) -> None:
        paused = _local_processes(children())
        _send(paused, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)  # This returns when the shell continues the job.
        _send(paused, signal.SIGCONT)

    in_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if in_main_thread and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, pause))
        yield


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
    clock: Clock
    deadline: float = math.inf

    @property
    def holds_state(self) -> bool:
        """Whether it has something that a checkpoint saves. Actors and the evaluator have nothing."""
        return self.node.role in ("learner", "replay")

    def stop(self, seconds: float) -> None:
        """Asks the node to finish, and gives it that long."""
        self.child.ask_to_stop()
        self.deadline = min(self.deadline, self.clock() + seconds)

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


class Restarts:
    """Allows each node `max_restarts` restarts in a row.

    A node's count starts again once it has run well for ten minutes, and a checkpoint has been saved since
    its last fault. A joined host has no run folder, so there the time alone counts.
    """

    def __init__(self, job: Job, writer: RunWriter | None, clock: Clock = time.monotonic) -> None:
        self._job, self._writer, self._clock = job, writer, clock
        self._faults: dict[str, list[str]] = {}
        self._at_last_fault: dict[str, tuple[float, list[Path]]] = {}

    def allow(self, node: Node, fault: str, stalled_seconds: float, log: Path | None = None) -> None:
        """Reports a restart, or raises RunFailed with the first fault, which is the likeliest cause."""
        now, checkpoints = self._clock(), checkpoint.folders(self._job.out / "checkpoints")
        then, checkpoints_then = self._at_last_fault.get(node.name, (now, checkpoints))
        has_progressed = checkpoints != checkpoints_then or not (self._job.out / "run.json").exists()
        if now - then - stalled_seconds > _HEALTHY_SECONDS and has_progressed:
            del self._faults[node.name]
        self._at_last_fault[node.name] = now, checkpoints
        faults, limit = self._faults.setdefault(node.name, []), self._job.run.max_restarts
        faults.append(f"{node.name} {fault}")
        if len(faults) > limit:
            count = f"{node.name} failed {len(faults)} times in a row (see --max-restarts)."
            raise RunFailed(f"{faults[0]}\n{count} The fault above was the first." if limit else faults[0])
        lines = faults[-1].splitlines()
        summary = lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1].strip()}"
        log = live_location(log or self._job.log_file(node))
        say(f"{summary}\nRestarting {node.name} ({len(faults)} of {limit}). See {log}")
        if self._writer is not None:
            self._writer.add_to_history("restart", node=node.name, cause=faults[-1])


class Supervisor(abc.ABC):
    """Starts processes, reads their messages, and finds those that have died or stalled."""

    def __init__(self, spawner: Spawner, clock: Clock = time.monotonic) -> None:
        self._spawner, self._clock = spawner, clock
        self._running: list[Watched] = []

    def supervise(self, begin: Callable[[], None] = lambda: None) -> None:
        """Calls `begin` to start the first processes, and returns when the work is over.

        However it ends, every process that it started is gone.
        """
        try:
            with pausing_together_with(lambda: [watched.child for watched in self._running]):
                begin()
                self._watch()
            self._before_killing()
        finally:
            for watched in self._running:
                watched.child.kill()

    def _watch(self) -> None:
        then = self._clock()
        while not self._is_over():
            if self._is_stopping():
                for watched in self._running:
                    watched.stop(math.inf if watched.holds_state else STOP_SECONDS)
            self._spawner.wait()
            elapsed, then = self._clock() - then, self._clock()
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
        child = self._spawner.spawn(command, node, start, live_location(log))
        self._running.append(Watched(command, node, child, StallTimer(stall_timeout), self._clock))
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
        silence = self._clock() - child.last_heard
        is_frozen = silence > 2 * HEARTBEAT_SECONDS and child.is_frozen()
        if is_frozen:
            timer.hear(Activity.STUCK)
        if timer.is_overdue(elapsed) or (is_frozen and silence > STOP_SECONDS and self._is_stopping()):
            return Ending(watched.describe_stall())
        if self._clock() < watched.deadline:
            return None
        return Ending("could not save in time, as when replay has gone." if watched.holds_state else None)


class NodeSupervisor(Supervisor):
    """Supervises nodes of one job."""

    def __init__(self, job: Job, spawner: Spawner, start: StartPoint, clock: Clock) -> None:
        super().__init__(spawner, clock)
        self._job, self._start = job, start

    def run(self, commands: Sequence[Command]) -> None:
        """Starts a node for each command, and returns when the work is over."""
        self.supervise(lambda: self._spawn(commands))

    @abc.abstractmethod
    def _incarnation(self) -> str:
        """The incarnation of a node that starts now, which gives it seeds of its own."""

    def _spawn(self, commands: Iterable[Command]) -> None:
        saved = self._start.checkpoint and str(live_location(Path(self._start.checkpoint)))
        start = dataclasses.replace(
            self._start, checkpoint=saved, run_folder=str(live_location(self._job.out))
        )
        for command in commands:
            node = Node(command.roles[0], command.number, self._incarnation())
            self._add(command, node, start, self._job.log_file(node), self._job.run.stall_timeout)
