"""`repertory join`: runs actors on this host, for a run that `repertory serve` has started on another.

The description comes over the network, so it is treated as data: it never chooses code to import.
"""

import contextlib
import dataclasses
import json
import math
import secrets
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.errors import UsageError, one_line
from repertory.data.replay.service import Unavailable
from repertory.envs import maker
from repertory.envs.wrappers import short_name
from repertory.job import agent_lookup
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.job.resolve import resolve
from repertory.launch.launchpad import connection, forwarding, tls
from repertory.launch.launchpad.connection import Poller
from repertory.launch.launchpad.forwarding import Tunnel
from repertory.launch.launchpad.serving import SHARED_SETTINGS
from repertory.launch.supervision.signals import StopSignals
from repertory.launch.supervision.spawner import Spawner
from repertory.launch.supervision.supervisor import Clock, Ending, NodeSupervisor, Restarts, Watched
from repertory.runtime import cleanup, machine
from repertory.runtime.console import say
from repertory.runtime.nodes import JOINED_PREFIX, Activity
from repertory.runtime.user_code import as_usage_error
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import named_code, run_folder
from repertory.store.checkpoint import StartPoint
from repertory.store.result import RunFailed

_FROM_SERVER = "The server's "
_AWAY_SECONDS = 5.0
_ATTEMPT_SECONDS = 30.0
# If the server answers the monitor, but an actor's call has waited this long, that connection is dead.
_DEAD_CALL_SECONDS = 30.0


def _servers_agent(name: Any) -> str:
    if not agent_lookup.is_built_in(name):
        raise UsageError("The run has a custom agent. Give it here too, with --agent file.py:factory.")
    return str(name)


def _servers_env(name: Any) -> Registration:
    if not (isinstance(name, str) and named_code.is_plain_id(name)):
        raise UsageError("The run has a custom environment. Give it here too, with --env file.py:factory.")
    try:
        return maker.registered_spec(name)
    except UsageError as error:
        raise UsageError(f"{error} If the run's environment is your own, give it with --env.") from error


def _check_env_kwargs(sent: Any) -> None:
    kwargs = fields.override(RunSettings(), {"env_kwargs": sent}, where=_FROM_SERVER).env_kwargs
    if not named_code.is_harmless(kwargs):
        raise UsageError(
            f"The run's env_kwargs may name files or code: {json.dumps(kwargs)}. Give them with --env-kwargs."
        )


def joined_job(
    description: Mapping[str, Any], out: Path, agent: str | None, env: str | None, own: Mapping[str, Any]
) -> tuple[Job, Experiment]:
    """`agent`, `env` and the settings in `own` are this host's choices, which replace the server's."""
    try:
        names = agent or _servers_agent(description["agent"]), env or _servers_env(description["env"])
        shared = {name: description["settings"][name] for name in SHARED_SETTINGS}
        digests, wrappers = dict(description["shapes"]), list(description["wrappers"])
        facts: Any = {
            name: bool(description[name]) for name in ("has_dataset", "has_curriculum", "skips_warmup")
        }
    except (LookupError, TypeError) as error:
        raise UsageError(f"The server's description of its run is incomplete. {one_line(error)}") from error
    if "env_kwargs" not in own:
        _check_env_kwargs(shared["env_kwargs"])
    if not isinstance(shared["randomise"], bool) and "randomise" not in own:
        raise UsageError(
            "The run has a randomising function. Give it here too, with --randomise file.py:name."
        )
    if wrappers != [short_name(each) for each in own.get("wrapper", ())]:
        raise UsageError(f"The run's wrappers are {wrappers}. Give the same here, each with --wrapper.")
    actors_only = {**own, "eval_episodes": 0, "launcher": "launchpad"}
    job = resolve(*names, out, [(shared, _FROM_SERVER), (actors_only, "")])
    # An actor reads no dataset, but its agent must be built as the learner's is.
    with as_usage_error("Cannot build the agent"):
        job, built = dataclasses.replace(job, **facts).with_agent()
        experiment = job.experiment(built)
    if job.env.why_only_one and job.run.envs_per_actor != 1:
        raise UsageError(
            f"A process here can hold one copy of the environment: {job.env.why_only_one}. "
            "Give the server --envs-per-actor 1."
        )
    for part, digest in connection.shape_digests(job, experiment).items():
        if digests.get(part) != digest:
            raise UsageError(
                f"This host and the server disagree on {part}. Give both the same AGENT and ENV."
            )
    return job, experiment


class ServerMonitor:
    """Reads the run's description again and again.

    Attributes:
        is_away: whether the server has been silent for a few seconds.
    """

    def __init__(self, tunnel: Tunnel, patience: float) -> None:
        self._poller, self._address = Poller(tunnel), tunnel.address
        self._patience, self.is_away = patience, False
        self._description: dict[str, Any] | None = None
        self._last_seen, self._count = time.monotonic(), None
        self._problem = f"Nothing answers at {self._address}."  # Why the last attempt failed.
        self._refusal = ""  # Why no attempt can ever succeed.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="server monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(connection.LAST_CALL_SECONDS)

    @property
    def run_has_ended(self) -> bool:
        return bool(self._description and self._description.get("ended"))

    def description(self) -> dict[str, Any] | None:
        """The latest one. It says when the server goes and returns, and raises once `patience` runs out."""
        if self._refusal:
            raise UsageError(self._refusal)
        silence = time.monotonic() - self._last_seen
        if silence > self._patience and not self.run_has_ended:
            raise RunFailed(f"{self._problem} Gave up after {silence:.0f} s (see --patience).")
        if self.is_away != (silence > _AWAY_SECONDS):
            self.is_away = not self.is_away
            say(f"{self._problem} Waiting for it." if self.is_away else f"{self._address} answers.")
        return self._description

    def _watch(self) -> None:
        while not self.run_has_ended:
            attempt = threading.Thread(target=self._read, daemon=True)
            attempt.start()
            attempt.join(_ATTEMPT_SECONDS)  # An attempt that hangs is abandoned.
            if self._closed.wait(connection.POLL_SECONDS):
                return

    def _read(self) -> None:
        try:
            with self._poller.client() as client:
                connection.check_version(client, self._address)
                message = client.read_board(connection.DESCRIPTION)
            if message is None:
                raise Unavailable(f"{self._address} has no learner yet.")
            if not isinstance(description := json.loads(message), dict):
                raise ValueError("It is not a JSON object.")
            count_before, self._count = self._count, description.pop("count", None)
            self._description = description
            if self._count == count_before:
                raise Unavailable(f"The learner behind {self._address} is silent.")
            self._last_seen = time.monotonic()
        except UsageError as error:
            self._refusal = str(error)
        except ValueError as error:
            self._refusal = f"{self._address} describes its run in a form that cannot be read. {error}"
        except (OSError, RuntimeError) as error:
            self._problem = str(error)


class JoinedSupervisor(NodeSupervisor):
    """Keeps this host's actors running until the run ends, or goes on with another description."""

    def __init__(
        self,
        job: Job,
        spawner: Spawner,
        server: ServerMonitor,
        description: Mapping[str, Any],
        signals: StopSignals,
        clock: Clock = time.monotonic,
    ) -> None:
        super().__init__(job, spawner, StartPoint(), clock)
        self._server, self._description, self._signals = server, description, signals
        self._restarts, self._is_outdated = Restarts(job, None, clock), False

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
    fields.split_address(address)
    tunnel = forwarding.Tunnel(address, tls.load_key(key))
    for name, find in ((agent, agent_lookup.find_agent), (env, maker.find_env)):
        if name is not None:  # A mistyped name is reported at once, and not only when the server appears.
            find(name)
    own.setdefault("actors", machine.usable_cores())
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
            job, experiment = joined_job(description, out, agent, env, own)
            say(f"Joining {job.title} at {address} with {job.run.actors} x {job.run.envs_per_actor} envs.")
            with program.spawner_and_commands(job, experiment, tunnel.path, "actor") as (spawner, commands):
                JoinedSupervisor(job, spawner, server, description, signals).run(commands)
    if signals.received:
        raise signals.exception()
    say("The run has ended.")
