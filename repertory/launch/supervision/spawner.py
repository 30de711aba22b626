"""How a supervisor starts processes: the interface, and its implementation for child processes."""

import abc
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any, Protocol

import psutil

from repertory.launch.nodes import entry, messages
from repertory.launch.nodes.link import MESSAGE_LENGTH, STOP
from repertory.launch.supervision import fork_server
from repertory.runtime.nodes import Node
from repertory.store.checkpoint import StartPoint

_STACK_DUMP_SECONDS = 0.3


@dataclasses.dataclass(frozen=True)
class Command:
    """How to start one process of a run, however many times it has to be started.

    Attributes:
        roles: the nodes that it hosts, as in `["learner", "replay"]`. The first one names the process.
        number: its index among those of its role.
        arguments: its command line, for a launcher that needs one.
        environment: environment variables to set in it.
        needs_jax: whether it will import JAX, so that it may as well start with JAX imported.
    """

    roles: Sequence[str]
    number: int
    arguments: Sequence[str]
    environment: Mapping[str, str]
    needs_jax: bool = True


class Child(abc.ABC):
    """One start of one process. No method waits long for it, so a frozen child holds up no other.

    Attributes:
        location: its host and its process id, once they are known.
        last_heard: when its last message arrived, by its supervisor's clock.
    """

    def __init__(self, log: Path) -> None:
        self.location: tuple[str, int] | None = None
        self.last_heard = time.monotonic()
        self._log = log
        self._log_start = self._log_size()

    @abc.abstractmethod
    def receive(self) -> Iterator[messages.Message]:
        """The messages that have arrived in full."""

    @abc.abstractmethod
    def ask_to_stop(self) -> None:
        """Asks the node to finish. It may be called many times."""

    @abc.abstractmethod
    def has_exited(self) -> bool: ...

    @abc.abstractmethod
    def is_frozen(self) -> bool:
        """Whether the whole process has stopped running, as after SIGSTOP."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Ends the process, if it has not ended, and frees what it held."""

    @abc.abstractmethod
    def describe_exit(self) -> str:
        """How the process ended, as a phrase to follow the node's name."""

    @abc.abstractmethod
    def stack(self) -> list[str]:
        """Where the node's working thread is: one line for each frame, the innermost last."""

    def _with_last_output(self, how: str) -> str:
        lines = [
            line for line in self._read_log(self._log_start).splitlines() if not line.startswith("[reverb")
        ]
        return "\n".join([f"{how}. Its last output:", *lines[-10:]]) if lines else f"{how}."

    def _log_size(self) -> int:
        return self._log.stat().st_size if self._log.exists() else 0

    def _read_log(self, start: int) -> str:
        with contextlib.suppress(OSError), open(self._log, "rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - 2**16))
            return file.read().decode(errors="replace")
        return ""


class Spawner(Protocol):
    """A launcher's way of starting processes. It never restarts one: that is for the supervisor to decide."""

    def spawn(self, command: Command, node: Node, start: StartPoint, log: Path) -> Child:
        """Starts a process that calls `main_loop.run_node`, and whose output goes to `log`."""

    def wait(self) -> None:
        """Sleeps until one of the children has sent a message, and for a tenth of a second at most."""


def _is_closed(readable: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return not readable.recv(1, socket.MSG_PEEK)
    return True


class SubprocessSpawner:
    """A Spawner. Use it from a thread that lasts as long as the run, since a child dies with that thread.

    `register_groups` is told the process groups that must be ended if this process is killed.
    """

    def __init__(self, register_groups: Callable[[Iterable[int]], None]) -> None:
        self._register_groups = register_groups
        self._pipes: dict[int, socket.socket] = {}

    def spawn(self, command: Command, node: Node, start: StartPoint, log: Path) -> Child:
        child = Subprocess(command, node, start, log, self._forget)
        self._pipes[child.process.pid] = child.pipe
        self._register_groups(self._pipes)
        return child

    def wait(self) -> None:
        fork_server.close()  # The first nodes have all been started.
        readable: Any = connection.wait(list(self._pipes.values()), timeout=0.1)
        if any(map(_is_closed, readable)):
            time.sleep(0.005)  # The pipe of a dying process is always readable, which would be a busy loop.

    def _forget(self, pid: int) -> None:
        del self._pipes[pid]
        self._register_groups(self._pipes)


class Subprocess(Child):
    """A child in a session of its own, which sends its messages through a socket pair."""

    def __init__(
        self, command: Command, node: Node, start: StartPoint, log: Path, on_killed: Callable[[int], None]
    ) -> None:
        super().__init__(log)
        self.pipe, childs_end = socket.socketpair()
        self.pipe.setblocking(False)
        self._received, self._on_killed, self._was_asked_to_stop = bytearray(), on_killed, False
        variables = {
            "REPERTORY_PIPE": str(childs_end.fileno()),
            "REPERTORY_LAUNCHER_PID": str(os.getpid()),
            "REPERTORY_PATH": json.dumps([os.path.abspath(folder) for folder in sys.path]),
            "REPERTORY_INCARNATION": node.incarnation,
            "REPERTORY_START": json.dumps(dataclasses.asdict(start)),
        }
        with childs_end, open(log, "ab") as output:
            environment = {**os.environ, **command.environment, **variables}
            forked = command.needs_jax and fork_server.fork(
                command.arguments, environment, output.fileno(), childs_end.fileno()
            )
            # In a session of its own, the node does not get the terminal's Ctrl-C, and whatever it starts
            # can be killed along with it.
            self.process = forked or subprocess.Popen(
                [sys.executable, entry.__file__, *command.arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[childs_end.fileno()],
                start_new_session=True,
            )
        self.location = socket.gethostname(), self.process.pid

    def receive(self) -> Iterator[messages.Message]:
        with contextlib.suppress(OSError):
            while data := self.pipe.recv(2**20):
                self._received += data
        while len(self._received) >= MESSAGE_LENGTH.size:
            end = MESSAGE_LENGTH.size + MESSAGE_LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            message = messages.decode(bytes(self._received[MESSAGE_LENGTH.size : end]))
            del self._received[:end]
            self.last_heard = time.monotonic()
            yield message

    def ask_to_stop(self) -> None:
        if not self._was_asked_to_stop:
            self._was_asked_to_stop = True
            self.send(STOP)

    def send(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(word)

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            status = psutil.Process(self.process.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def kill(self) -> None:
        if self.pipe.fileno() < 0:
            return  # It has been killed already, and its id may belong to another process by now.
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.pipe.close()
        self._on_killed(self.process.pid)

    def describe_exit(self) -> str:
        status = self.process.returncode
        assert status is not None
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, which a lack of memory can cause."
        if status >= 0:
            return self._with_last_output(f"exited with status {status}")
        name = signal.Signals(-status).name if -status in set(signal.Signals) else -status
        return self._with_last_output(f"was killed by {name}")

    def stack(self) -> list[str]:
        """On SIGUSR2 `faulthandler` writes the stacks to the log, even while C code holds Python's lock."""
        before = self._log_size()
        self.process.send_signal(signal.SIGUSR2)
        self.process.send_signal(signal.SIGCONT)
        time.sleep(_STACK_DUMP_SECONDS)
        main_thread = self._read_log(before).rpartition("(most recent call first):\n")[2]
        return [line for line in reversed(main_thread.splitlines()) if line.startswith("  File ")]
