"""A served run's description, kept on replay's board for `repertory join` to read."""

import contextlib
import itertools
import json
import os
import signal
import threading
import time
from typing import Any

import tomlkit
from gymnasium.envs.registration import EnvSpec

from repertory.core.run.experiment import Experiment
from repertory.launch.job.job import Job
from repertory.launch.launchers.launchpad import connection as wire
from repertory.launch.lookup import agent_names as lookup
from repertory.launch.settings import overrides as settings
from repertory.launch.supervision.signals import Interrupts

SHARED = ("seed", "steps", "envs_per_actor", "env_kwargs", "stall_timeout", "max_restarts")


def describe(job: Job, experiment: Experiment) -> dict[str, Any]:
    """Custom code has no name here, since a joining host would not use one."""
    stored = tomlkit.parse(settings.to_toml(job.run, job.config)).unwrap()
    source = job.env.make_env and job.env.make_env.source
    return {
        "agent": job.agent_name if lookup.is_built_in(job.agent_name) else None,
        "env": source.id if isinstance(source, EnvSpec) and source.id == job.env_name else None,
        "settings": {name: stored[name] for name in (*SHARED, "agent")},
        "has_dataset": job.run.dataset is not None,
        "shapes": wire.shapes(job, experiment),
        "ended": False,
    }


class Announcer:
    """A thread does the writing, since Reverb's calls can block. With no address, it does nothing."""

    def __init__(self, job: Job, experiment: Experiment, address: str | None, interrupts: Interrupts) -> None:
        self._address, self._interrupts = address, interrupts
        self._closed, self._ended = threading.Event(), threading.Event()
        if address:
            if job.run.replay_host:
                os.environ.update(wire.direct(address))
            self._description = describe(job, experiment)
            self._layout = wire.new_tag(self._description["shapes"])[:2]
            threading.Thread(target=self._run, args=(address,), name="announcer", daemon=True).start()

    def farewell(self) -> None:
        """SIGTERM is how a learner is preempted, so after it the actors stay for its return."""
        if self._address and self._interrupts.received != signal.SIGTERM:
            self._description = {**self._description, "ended": True}
            if self._ended.wait(3 * wire.POLL_SECONDS):
                time.sleep(wire.LINGER_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def _run(self, address: str) -> None:
        """The count tells a living launcher's description from one that a replay host has been left with."""
        for count in itertools.count():
            if self._closed.wait(wire.POLL_SECONDS):
                return
            description = {**self._description, "count": count}
            with (
                contextlib.suppress(OSError, RuntimeError),
                contextlib.closing(wire.connect(address)) as client,
            ):
                if client.tag[:2] == self._layout:
                    client.pin(wire.DESCRIPTION, json.dumps(description).encode())
                    if description["ended"]:
                        self._ended.set()
