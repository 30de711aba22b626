"""Nodes as child processes of this one, each heard through a pipe."""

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
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection
from pathlib import Path

import psutil

from repertory.core.replay import messages
from repertory.core.run.experiment import Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.supervision.child import Child, Command, Message

LENGTH = struct.Struct("<Q")
_DUMP_SECONDS = 0.3


class Processes:
    """A Spawner. A child dies with the thread that started it, so one thread starts and outlives them all."""

    def __init__(self, list_groups: Callable[[Iterable[int]], None]) -> None:
        self._list_groups = list_groups
        self._pipes: dict[int, socket.socket] = {}

    def spawn(self, command: Command, node: Node, start: Start, log: Path, timeout: float | None) -> Child:
        child = _Process(command, node, log, timeout)
        child.begin(start, self._forget)
        self._pipes[child.process.pid] = child.pipe
        self._list_groups(self._pipes)
        return child

    def wait(self) -> None:
        if connection.wait(list(self._pipes.values()), timeout=0.1):
            time.sleep(0.005)  # A pipe whose node is dying is always ready.

    def _forget(self, pid: int) -> None:
        del self._pipes[pid]
        self._list_groups(self._pipes)


class _Process(Child):
    def begin(self, start: Start, forget: Callable[[int], None]) -> None:
        self.pipe, theirs = socket.socketpair()
        self.pipe.setblocking(False)
        self._received, self._forget = bytearray(), forget
        ours = {
            "REPERTORY_PIPE": str(theirs.fileno()),
            "REPERTORY_LAUNCHER_PID": str(os.getpid()),
            "REPERTORY_PATH": json.dumps([os.path.abspath(entry) for entry in sys.path]),
            "REPERTORY_LIFE": self.node.life,
            "REPERTORY_START": json.dumps(dataclasses.asdict(start)),
        }
        with theirs, open(self._log, "ab") as output:
            # A session of its own keeps the terminal's Ctrl-C away, and gathers whatever the node starts.
            self.process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("entry.py")), *self.command.arguments],
                env={**os.environ, **self.command.environment, **ours},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.place = socket.gethostname(), self.process.pid

    def receive(self) -> Iterator[Message]:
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
        with contextlib.suppress(OSError):
            self.pipe.send(b"!")
        super().stop(seconds)

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            status = psutil.Process(self.process.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def kill(self) -> None:
        if self.pipe.fileno() < 0:
            return  # Its process id may be another's by now.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.pipe.close()
        self._forget(self.process.pid)

    def death(self) -> str:
        status = self.process.returncode
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, which a lack of memory can cause."
        if status >= 0:
            return self._with_last_words(f"exited with status {status}")
        name = signal.Signals(-status).name if -status in set(signal.Signals) else -status
        return self._with_last_words(f"was killed by {name}")

    def _stack(self) -> list[str]:
        """It writes its stacks to its log, which needs no Python to run."""
        before = self._log_size()
        self.process.send_signal(signal.SIGUSR1)
        self.process.send_signal(signal.SIGCONT)
        time.sleep(_DUMP_SECONDS)
        main = self._read_log(before).rpartition("(most recent call first):\n")[2]
        return [line for line in reversed(main.splitlines()) if line.startswith("  File ")]
