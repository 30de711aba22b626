"""`repertory join`: the program's group of actors, alone, at a server's address."""

import contextlib
import math
import os
import secrets
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.run.experiment import GUEST, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.base import cores
from repertory.launch.job.job import Job
from repertory.launch.launchers.launchpad import connection as wire
from repertory.launch.lookup import agent_names as lookup
from repertory.launch.multihost import joined_job as guest_job
from repertory.launch.multihost.server_monitor import Lookout
from repertory.launch.nodes import heartbeat as health
from repertory.launch.records import run_folder
from repertory.launch.records.display import say
from repertory.launch.records.result import RunFailed
from repertory.launch.runs import defaults
from repertory.launch.supervision import recovery
from repertory.launch.supervision.child import Child, Command, Spawner
from repertory.launch.supervision.signals import Interrupts

_AWAY_SECONDS = 5.0
_DEAD_CALL_SECONDS = 30.0


class _Server:
    """Says when the server goes and comes, and gives up on it after `patience`."""

    def __init__(self, lookout: Lookout, address: str, patience: float, interrupts: Interrupts) -> None:
        self._lookout, self._patience, self._interrupts = lookout, patience, interrupts
        self.address, self.away = address, False

    def describe(self) -> dict[str, Any] | None:
        lookout = self._lookout
        if lookout.refusal:
            raise UsageError(lookout.refusal)
        silent = time.monotonic() - lookout.seen
        if silent > self._patience and not lookout.has_ended:
            raise RunFailed(f"{lookout.problem} Gave up after {silent:.0f} s (see --patience).")
        if self.away != (silent > _AWAY_SECONDS):
            self.away = not self.away
            say(f"{lookout.problem} Waiting for it." if self.away else f"{self.address} answers.")
        return lookout.description

    def is_over(self) -> bool:
        return bool(self._interrupts.received or self._lookout.has_ended)


class _Actors:
    def __init__(self, job: Job, spawner: Spawner, server: _Server) -> None:
        self._job, self._spawner, self._server = job, spawner, server
        self._children: dict[int, Child] = {}
        self._restarts = recovery.Restarts(job, None)

    def run(self, commands: Sequence[Command], description: Mapping[str, Any]) -> None:
        """Until the run ends, or goes on with other settings."""
        try:
            for command in commands:
                self._spawn(command)
            then = time.monotonic()
            while self._server.describe() == description and not self._server.is_over():
                self._spawner.wait()
                passed, then = time.monotonic() - then, time.monotonic()
                for child in list(self._children.values()):
                    if (fault := self._attend(child, passed)) is not None and not self._server.is_over():
                        child.kill()
                        if fault:
                            self._restarts.allow(child.node, fault, child.watch.seconds)
                        self._spawn(child.command)
            self._let_close()
        finally:
            for child in self._children.values():
                child.kill()

    def _spawn(self, command: Command) -> None:
        # No other host knows of this one, so chance is what gives every actor seeds of its own.
        node = Node("actor", command.number, GUEST + secrets.token_hex(8))
        log, timeout = recovery.log_file(self._job, node), self._job.run.stall_timeout
        self._children[command.number] = self._spawner.spawn(command, node, Start(), log, timeout)

    def _attend(self, child: Child, passed: float) -> str | None:
        """What is wrong with it. That is nothing of its own if it waits on a connection that has died."""
        ended = child.has_ended()
        for kind, fields, _ in child.receive():
            if kind == "failed":
                return fields["fault"]
            if kind == "beat":
                excused = fields["state"] == health.CALLING and self._server.away
                child.watch.hear(health.IDLE if excused else fields["state"])
        if ended:
            return child.death()
        if child.watch.state == health.CALLING and child.watch.seconds > _DEAD_CALL_SECONDS:
            return ""
        return child.stall() if child.watch.is_overdue(passed) else None

    def _let_close(self) -> None:
        """Gives the actors a moment to close their environments."""
        waiting, deadline = list(self._children.values()), time.monotonic() + 2
        for child in waiting:
            child.stop()
        while waiting and time.monotonic() < deadline:
            self._spawner.wait()
            waiting = [each for each in waiting if all(kind != "done" for kind, _, _ in each.receive())]


def join(
    address: str, agent: str | None, env: str | None, patience: float | None, out: Path | None, **own: Any
) -> None:
    """Returns when the run has ended."""
    if not defaults.has_launchpad():
        raise UsageError(f"`join` {defaults.LAUNCHPAD_NEEDS}.")
    os.environ.update(wire.direct(address))
    for name, find in ((agent, lookup.find_agent), (env, lookup.find_env)):
        if name is not None:  # A mistake should not wait for the server to show itself.
            find(name)
    own.setdefault("actors", cores.usable())
    from repertory.launch.launchers.launchpad import program

    with (
        Interrupts() as interrupts,
        tempfile.TemporaryDirectory(prefix="repertory-") as scratch,
        contextlib.closing(Lookout(address)) as lookout,
    ):
        server, out = _Server(lookout, address, patience or math.inf, interrupts), out or Path(scratch)
        with run_folder.writing(out):
            (out / "logs").mkdir(parents=True, exist_ok=True)
        while not server.is_over():
            if (description := server.describe()) is None or server.is_over():
                time.sleep(0.1)
                continue
            job, experiment = guest_job.build(description, out, agent, env, own)
            say(f"Joining {job.title} at {address} with {job.run.actors} x {job.run.envs_per_actor} envs.")
            with program.launching(job, experiment, address, only="actor") as (processes, commands):
                _Actors(job, processes, server).run(commands, description)
    if interrupts.received:
        raise interrupts.exception()
    say("The run has ended.")
