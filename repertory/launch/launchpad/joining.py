"""`repertory join`: runs actors on this host, for a run that `repertory serve` has started on another."""

import contextlib
import math
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.run.node import JOINED_PREFIX
from repertory.envs import names
from repertory.job.job import Job
from repertory.launch.base import addresses, cores
from repertory.launch.launchpad import forwarding, tls
from repertory.launch.lookup import agent_names
from repertory.launch.multihost import joined_job
from repertory.launch.multihost.server_monitor import ServerMonitor
from repertory.launch.registry import LAUNCHERS
from repertory.launch.supervision.child import Spawner
from repertory.launch.supervision.restarts import Restarts
from repertory.launch.supervision.signals import StopSignals
from repertory.launch.supervision.supervisor import Ending, NodeSupervisor, Watched
from repertory.runtime import cleanup
from repertory.runtime.console import say
from repertory.runtime.nodes import Activity
from repertory.store import run_folder
from repertory.store.checkpoint import StartPoint

# If the server answers the monitor, but an actor's call has waited this long, that connection is dead.
_DEAD_CALL_SECONDS = 30.0


class _JoinedSupervisor(NodeSupervisor):
    """Keeps this host's actors running until the run ends, or goes on with another description."""

    def __init__(
        self,
        job: Job,
        spawner: Spawner,
        server: ServerMonitor,
        description: Mapping[str, Any],
        signals: StopSignals,
    ) -> None:
        super().__init__(job, spawner, StartPoint())
        self._server, self._description, self._signals = server, description, signals
        self._restarts, self._is_outdated = Restarts(job, None), False

    def _incarnation(self) -> str:
        # Hosts know nothing of each other, so only chance can give every actor seeds of its own.
        return JOINED_PREFIX + secrets.token_hex(8)

    def _is_stopping(self) -> bool:
        return self._is_outdated or self._server.run_has_ended or bool(self._signals.received)

    def _is_over(self) -> bool:
        return not self._running

    def _activity_while_replay_is_away(self) -> Activity | None:
        return Activity.IDLE if self._server.is_away else None

    def _after_ending(self, watched: Watched, ending: Ending) -> None:
        if not self._is_stopping():
            if ending.fault is not None:
                self._restarts.allow(watched.node, ending.fault, watched.timer.seconds)
            self._spawn([watched.command])

    def _after_polling(self, elapsed: float) -> None:
        if not self._is_stopping():
            self._is_outdated = self._server.description() != self._description
        for watched in self._running:
            if (
                watched.timer.activity == Activity.WAITING_FOR_REPLAY
                and watched.timer.seconds > _DEAD_CALL_SECONDS
            ):
                watched.stop(0)  # It is replaced, but this does not count as a fault of its own.


def join(
    address: str,
    agent: str | None,
    env: str | None,
    patience: float | None,
    out: Path | None,
    key: str | None,
    **own: Any,
) -> None:
    """Returns when the run has ended. `own` are the settings that this host chooses for itself."""
    if not LAUNCHERS["launchpad"].is_installed():
        raise UsageError(f"`join` {LAUNCHERS['launchpad'].requirement}.")
    addresses.split(address)
    tunnel = forwarding.Tunnel(address, tls.load(key))
    for name, find in ((agent, agent_names.find_agent), (env, names.find_env)):
        if name is not None:  # A mistyped name is reported at once, and not only when the server appears.
            find(name)
    own.setdefault("actors", cores.usable())
    from repertory.launch.launchpad import program

    with (
        StopSignals() as signals,
        cleanup.private_folder() as scratch,
        tunnel,
        contextlib.closing(ServerMonitor(tunnel, patience or math.inf)) as server,
    ):
        out = out or Path(scratch)
        with run_folder.writing(out):
            (out / "logs").mkdir(parents=True, exist_ok=True)
        while not (signals.received or server.run_has_ended):
            if (description := server.description()) is None or server.run_has_ended:
                time.sleep(0.1)
                continue
            job, experiment = joined_job.build(description, out, agent, env, own)
            say(f"Joining {job.title} at {address} with {job.run.actors} x {job.run.envs_per_actor} envs.")
            with program.spawner_and_commands(job, experiment, tunnel.path, only_role="actor") as (
                spawner,
                commands,
            ):
                _JoinedSupervisor(job, spawner, server, description, signals).run(commands)
    if signals.received:
        raise signals.exception()
    say("The run has ended.")
