"""What a launcher must provide for its processes to be supervised: a Spawner, which starts Children."""

import abc
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from repertory.core.run.node import Node
from repertory.launch.nodes.messages import Message
from repertory.store.checkpoint import StartPoint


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
        last_heard: when its last message arrived.
    """

    def __init__(self, log: Path) -> None:
        self.location: tuple[str, int] | None = None
        self.last_heard = time.monotonic()
        self._log = log
        self._log_start = self._log_size()

    @abc.abstractmethod
    def receive(self) -> Iterator[Message]:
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
