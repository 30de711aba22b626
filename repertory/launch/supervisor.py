"""Starts nodes as processes, hears them through pipes, and leaves none behind."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe, connection
from pathlib import Path

from repertory.core import messages
from repertory.launch.interrupts import Interrupts
from repertory.launch.outcome import RunFailed
from repertory.launch.recorder import Recorder
from repertory.launch.roles import node_name

_STOP_SECONDS = 3.0
_LAST_ROUND_SECONDS = 20.0
_SAVE_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Command:
    """How to start one node. `roles` are what its process hosts, and the first one names it."""

    roles: Sequence[str]
    index: int
    arguments: Sequence[str]
    environment: Mapping[str, str]


class _Child:
    def __init__(self, command: Command, logs: Path) -> None:
        self.roles, self.index = command.roles, command.index
        self.name = node_name(self.roles[0], self.index)
        self.log = logs / f"{self.roles[0]}-{self.index}.log"
        self.deadline = math.inf
        self.pipe, theirs = Pipe()
        ours = {"REPERTORY_PIPE": str(theirs.fileno()), "REPERTORY_LAUNCHER_PID": str(os.getpid())}
        with theirs, open(self.log, "ab") as log:
            # A session of its own keeps the terminal's Ctrl-C away, and gathers whatever the node starts.
            self.process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("node_entry.py")), *command.arguments],
                env={
                    **os.environ,
                    **command.environment,
                    **ours,
                    "REPERTORY_PATH": json.dumps(_import_path()),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def stop(self, seconds: float) -> None:
        """Asks the node to end, once, and gives it so long to do so."""
        if self.deadline == math.inf:
            with contextlib.suppress(OSError):
                self.pipe.send_bytes(b"stop")
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def kill(self) -> None:
        if self.pipe.closed:
            return  # Its process id may be another's by now.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.pipe.close()

    def death(self) -> RunFailed:
        status = self.process.returncode
        how = (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-10:])
        return RunFailed(f"{self.name} {how}. The end of {self.log}:\n{tail}")


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def supervise(commands: Sequence[Command], logs: Path, recorder: Recorder, interrupts: Interrupts) -> None:
    """Returns when the run has finished or has been stopped, and raises RunFailed if a node fails.

    A child dies with the thread that started it, so this one call both starts and outlives them all.
    """
    with contextlib.ExitStack() as stack:
        children = []
        for command in commands:
            children.append(_Child(command, logs))
            stack.callback(children[-1].kill)
        recorder.nodes((role, child.index, child.process.pid) for child in children for role in child.roles)
        # Replay's host has to outlive the others, and has nothing to tidy: the stack ends it.
        while not recorder.learner_done or any("replay" not in child.roles for child in children):
            stopping = bool(interrupts.received) or recorder.goal_met
            if stopping and not recorder.learner_started:
                return
            for child in children:
                if stopping:
                    child.stop(_SAVE_SECONDS if "learner" in child.roles else _STOP_SECONDS)
                elif recorder.learner_done and "actor" in child.roles:
                    child.stop(_LAST_ROUND_SECONDS)
            connection.wait([child.pipe for child in children], timeout=0.1)
            children = [child for child in children if _attend(child, recorder, stopping)]


def _attend(child: _Child, recorder: Recorder, stopping: bool) -> bool:
    """Passes on what a child has said, and tells whether it is still running."""
    ended, done = child.process.poll() is not None, False
    while not done and child.pipe.poll():
        try:
            header, payload = messages.decode(child.pipe.recv_bytes())
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(0.1)
            break
        if header["kind"] == "failed":
            raise RunFailed(f"{child.name} failed:\n{header['fields']['traceback']}")
        done = header["kind"] == "done"
        recorder.hear(header["kind"], header["fields"], payload)
    late = time.monotonic() > child.deadline
    if child.roles[0] == "learner" and not recorder.learner_done:
        if late:
            raise RunFailed(f"learner did not stop within {_SAVE_SECONDS:.0f} s. See {child.log}.")
    elif "replay" not in child.roles and (done or late or (ended and stopping)):
        child.kill()
        return False
    if ended:
        raise child.death()
    return True
