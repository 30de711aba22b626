"""A node in a process of its own, as its supervisor sees it."""

import abc
import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from repertory.core.run.experiment import Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.nodes import heartbeat as health

Message = tuple[str, dict[str, Any], bytes]


@dataclasses.dataclass(frozen=True)
class Command:
    """How to start one node. `roles` are what its process hosts, and the first one names it."""

    roles: Sequence[str]
    number: int
    arguments: Sequence[str]
    environment: Mapping[str, str]


class Child(abc.ABC):
    """Nothing here waits for the node, so one that freezes in mid-message holds up no other.

    Attributes:
        place: its host and its process id, once they are known.
    """

    def __init__(self, command: Command, node: Node, log: Path, timeout: float | None) -> None:
        self.command, self.node, self._log = command, node, log
        self.watch, self.heard, self.deadline = health.Watch(timeout), time.monotonic(), math.inf
        self.outlived_a_learner = False
        self.place: tuple[str, int] | None = None
        self._log_start = self._log_size()

    @abc.abstractmethod
    def receive(self) -> Iterator[Message]:
        """The whole messages that have arrived."""

    def stop(self, seconds: float = math.inf) -> None:
        """Asks the node to end, and gives it so long to do so."""
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    @abc.abstractmethod
    def has_ended(self) -> bool: ...

    @abc.abstractmethod
    def is_frozen(self) -> bool: ...

    @abc.abstractmethod
    def kill(self) -> None: ...

    @abc.abstractmethod
    def death(self) -> str:
        """How it ended."""

    def stall(self) -> str:
        """Says where it is stuck."""
        complaint = self.watch.complaint.replace(health.STUCK, "frozen" if self.is_frozen() else health.STUCK)
        frames = self._stack()[-12:]
        return "\n".join([f"{complaint}, at:", *frames]) if frames else f"{complaint}."

    @abc.abstractmethod
    def _stack(self) -> list[str]:
        """A line a frame, the innermost last."""

    def _with_last_words(self, how: str) -> str:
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
    """A launcher's way of starting nodes."""

    def spawn(
        self, command: Command, node: Node, start: Start, log: Path, timeout: float | None
    ) -> Child: ...

    def wait(self) -> None:
        """Until one of its children has something to say, and at most a tenth of a second."""
