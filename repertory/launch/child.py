"""A node's process, as its supervisor sees it."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from repertory.core import messages
from repertory.core.checkpoint import Start
from repertory.core.experiment import Node
from repertory.launch import health

LENGTH = struct.Struct("<Q")
_DUMP_SECONDS = 0.3
_FRAMES = 12


@dataclasses.dataclass(frozen=True)
class Command:
    """How to start one node. `roles` are what its process hosts, and the first one names it."""

    roles: Sequence[str]
    number: int
    arguments: Sequence[str]
    environment: dict[str, str]


class Child:
    """Nothing here waits for the node, so one that freezes in mid-message holds up no other."""

    def __init__(self, command: Command, node: Node, start: Start, log: Path, timeout: float | None) -> None:
        self.command, self.node, self._log = command, node, log
        self.watch, self.heard, self.deadline = health.Watch(timeout), time.monotonic(), math.inf
        self.pipe, theirs = socket.socketpair()
        self.pipe.setblocking(False)
        self._received = bytearray()
        self.outlived_a_learner = False
        ours = {
            "REPERTORY_PIPE": str(theirs.fileno()),
            "REPERTORY_LAUNCHER_PID": str(os.getpid()),
            "REPERTORY_PATH": json.dumps([os.path.abspath(entry) for entry in sys.path]),
            "REPERTORY_LIFE": node.life,
            "REPERTORY_START": json.dumps(dataclasses.asdict(start)),
        }
        with theirs, open(log, "ab") as output:
            self._log_start = output.tell()
            # A session of its own keeps the terminal's Ctrl-C away, and gathers whatever the node starts.
            self.process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("node_entry.py")), *command.arguments],
                env={**os.environ, **command.environment, **ours},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def receive(self) -> Iterator[tuple[str, dict[str, Any], bytes]]:
        """The whole messages that have arrived."""
        with contextlib.suppress(OSError):
            while data := self.pipe.recv(2**20):
                self._received += data
        while len(self._received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            header, payload = messages.decode(bytes(self._received[LENGTH.size : end]))
            del self._received[:end]
            self.heard = time.monotonic()
            yield header["kind"], header["fields"], payload

    def stop(self, seconds: float = math.inf) -> None:
        """Asks the node to end, and gives it so long to do so."""
        with contextlib.suppress(OSError):
            self.pipe.send(b"!")
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self.process.pid).status() in (
                psutil.STATUS_STOPPED,
                psutil.STATUS_TRACING_STOP,
            )
        except psutil.Error:
            return False

    def kill(self) -> None:
        if self.pipe.fileno() < 0:
            return  # Its process id may be another's by now.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.pipe.close()

    def death(self) -> str:
        """How it ended, with its last words."""
        status = self.process.returncode
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, which a lack of memory can cause."
        how = f"exited with status {status}"
        if status < 0:
            how = (
                f"was killed by {signal.Signals(-status).name if -status in set(signal.Signals) else -status}"
            )
        lines = [
            line for line in self._read_log(self._log_start).splitlines() if not line.startswith("[reverb")
        ]
        return "\n".join([f"{how}. Its last output:", *lines[-10:]]) if lines else f"{how}."

    def stall(self) -> str:
        """Says where it is stuck, by having it write its stacks to its log. That needs no Python to run."""
        complaint = (
            self.watch.complaint.replace(health.STUCK, "frozen") if self.is_frozen() else self.watch.complaint
        )
        before = self._log.stat().st_size if self._log.exists() else 0
        self.process.send_signal(signal.SIGUSR1)
        self.process.send_signal(signal.SIGCONT)
        time.sleep(_DUMP_SECONDS)
        main = self._read_log(before).rpartition("(most recent call first):\n")[2]
        frames = [line for line in main.splitlines() if line.startswith("  File ")][:_FRAMES]
        return "\n".join([f"{complaint}, at:", *reversed(frames)]) if frames else f"{complaint}."

    def _read_log(self, start: int) -> str:
        with contextlib.suppress(OSError), open(self._log, "rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - 2**16))
            return file.read().decode(errors="replace")
        return ""
