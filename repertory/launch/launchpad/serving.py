"""The server's side of `repertory serve`: a description of the run, kept on replay for `join` to read."""

import contextlib
import itertools
import json
import signal
import threading
import time
from typing import Any

import tomlkit
from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.errors import UsageError
from repertory.envs import wrappers
from repertory.envs.roster import GameSettings
from repertory.envs.spec import EnvRules
from repertory.job import agent_lookup
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.launchpad import connection
from repertory.launch.launchpad.connection import Poller
from repertory.launch.supervision.signals import StopSignals
from repertory.settings import settings_file

# The settings that a joined host takes from the server. `agent` is the table of the agent's own.
SHARED_SETTINGS: tuple[str, ...] = (
    "seed",
    "steps",
    "envs_per_actor",
    "env_kwargs",
    "stall_timeout",
    "max_restarts",
    "add_normaliser",
    "keep_info",
    "randomise",
    "agent",
)
SHARED_SETTINGS += (*EnvRules._fields, *GameSettings._fields)


def describe(job: Job, experiment: Experiment) -> dict[str, Any]:
    """The run as plain data. Custom code is left unnamed, since a joining host would not import it."""
    stored = tomlkit.parse(settings_file.to_toml(job.run, job.config)).unwrap()
    if isinstance(stored["randomise"], str):
        stored["randomise"] = "custom"
    source = job.env.make_env and job.env.make_env.source
    return {
        "agent": job.agent_name if agent_lookup.is_built_in(job.agent_name) else None,
        "env": source.id if isinstance(source, Registration) and source.id == job.env_name else None,
        "settings": {name: stored[name] for name in SHARED_SETTINGS},
        "skips_warmup": job.skips_warmup,
        "has_dataset": job.has_dataset,
        "has_curriculum": job.has_curriculum,
        "wrappers": [wrappers.short_name(str(each)) for each in job.run.wrapper],
        "shapes": connection.shape_digests(job, experiment),
        "ended": False,
    }


class Announcer:
    """Posts the description again and again, from a thread, since Reverb's calls can block.

    For a run that has no port for others to join, it does nothing.
    """

    def __init__(self, job: Job, experiment: Experiment, signals: StopSignals) -> None:
        self._address, self._signals = connection.fixed_address(job), signals
        self._closed, self._end_is_posted = threading.Event(), threading.Event()
        self._stack = contextlib.ExitStack()
        if self._address:
            self._key_file = job.run.key
            self._description = describe(job, experiment)
            self._version_and_layout = connection.new_tag(self._description["shapes"])[:2]

    def __enter__(self) -> "Announcer":
        if self._address:
            from repertory.launch.launchpad import forwarding, tls

            # It reaches replay as a joined host does, so it works the same wherever replay is.
            tunnel = self._stack.enter_context(forwarding.Tunnel(self._address, tls.load_key(self._key_file)))
            thread = threading.Thread(
                target=self._post, args=(Poller(tunnel),), name="announcer", daemon=True
            )
            thread.start()
            self._stack.callback(thread.join, connection.LAST_CALL_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._stack.close()

    def announce_end(self) -> None:
        """Tells joined hosts to exit, except after SIGTERM or SIGHUP, when the run is expected back."""
        if self._address and self._signals.received in (0, signal.SIGINT):
            self._description = {**self._description, "ended": True}
            if self._end_is_posted.wait(3 * connection.POLL_SECONDS):
                time.sleep(connection.END_NOTICE_SECONDS)

    def _post(self, poller: Poller) -> None:
        # A rising count tells a live run from a description that a dead one left on a replay host.
        for count in itertools.count():
            if self._closed.wait(connection.POLL_SECONDS):
                return
            description = {**self._description, "count": count}
            with contextlib.suppress(OSError, RuntimeError, UsageError), poller.client() as client:
                if client.tag[:2] == self._version_and_layout:
                    client.write_board(connection.DESCRIPTION, json.dumps(description).encode())
                    if description["ended"]:
                        self._end_is_posted.set()
