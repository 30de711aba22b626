"""The ray launcher. Ray places the nodes, restarts their processes and carries their calls.

The supervisor is the launchpad launcher's: it says where a restarted node goes on from, and when to give
up. Only the modules whose names start with `ray_` import Ray.
"""

import contextlib
import dataclasses
import math
import os
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from gymnasium.envs.registration import EnvSpec, load_env_creator
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import repertory
from repertory.core.errors import one_line
from repertory.core.run.experiment import Experiment, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.base import threads
from repertory.launch.job.job import Job
from repertory.launch.launchers.ray import session as ray_session
from repertory.launch.launchers.ray.ray_actor import Host, Order
from repertory.launch.lookup import agent_names as lookup
from repertory.launch.nodes import workers as roles
from repertory.launch.records.run_writer import Recorder
from repertory.launch.supervision.child import Child, Command, Message
from repertory.launch.supervision.signals import Interrupts
from repertory.launch.supervision.supervisor import Supervisor

_FROZEN_SECONDS = 10.0
_KILL_SECONDS = 5.0


class _Actor(Child):
    """One life of a Ray actor. One call to it is always under way."""

    def begin(self, handle: Any, order: Order) -> None:
        self.handle, self._order, self._life = handle, order, secrets.token_hex(8)
        self._stopping, self._died, self._killed = False, "", -math.inf
        self.call: Any = None
        self._due, self._refusals = 0.0, 0

    def receive(self) -> Iterator[Message]:
        if self.call is not None and ray.wait([self.call], timeout=0)[0]:
            call, self.call = self.call, None
            yield from self._take(call)
        if self.call is None and not self._died and time.monotonic() >= self._due:
            self.call = self.handle.exchange.remote(
                self._life, None if self.place else self._order, self._stopping
            )

    def _take(self, call: Any) -> Iterator[Message]:
        try:
            answer, cause = ray.get(call), "lost its process, which Ray has started again"
        except ray.exceptions.RayError as error:
            answer, cause = error, f"lost its process or its Ray node ({one_line(error).rstrip('.')})"
        if isinstance(answer, tuple):
            host, pid, said, output = answer
            self.place, self.heard = (host, pid), time.monotonic()
            with contextlib.suppress(OSError), open(self._log, "ab") as log:
                log.write(output)
            yield from said
            self.heard = time.monotonic()  # The time that we took over those was no silence of its.
            return
        # Before its first answer, Ray is still starting the process, or the life before still has it.
        self._due, self._refusals = (
            time.monotonic() + 0.1,
            self._refusals + isinstance(answer, ray.exceptions.ActorDiedError),
        )
        if self.place or self._refusals > 50:
            self._died = cause if self.place else f"could not be started by Ray: {answer}"
        elif answer is None:
            self._restart()

    def _restart(self) -> None:
        if time.monotonic() - self._killed > _KILL_SECONDS:
            self._killed = time.monotonic()
            ray.kill(self.handle, no_restart=False)

    def stop(self, seconds: float = math.inf) -> None:
        self._stopping = True
        super().stop(seconds)

    def has_ended(self) -> bool:
        return bool(self._died)

    def is_frozen(self) -> bool:
        return self.place is not None and time.monotonic() - self.heard > (
            2 if self._stopping else _FROZEN_SECONDS
        )

    def kill(self) -> None:
        """The next life clears the process, and the end of the run does. A stuck one could not tell it to."""
        self.call = None

    def death(self) -> str:
        return self._with_last_words(self._died)

    def stall(self) -> str:
        fault = (
            super().stall() if self.place else "was not started by Ray in ten minutes. Has the cluster room?"
        )
        self._restart()
        return fault

    def _stack(self) -> list[str]:
        with contextlib.suppress(ray.exceptions.RayError):
            return ray.get(self.handle.stack.remote(), timeout=1)
        return []


class _Cluster:
    """A Spawner. The nodes reserve next to no CPU, so that they still fit once a machine is lost."""

    def __init__(self, job: Job, code: bytes, commands: list[Command]) -> None:
        self._code, host = code, ray.remote(max_restarts=-1)(Host)
        gpus = {each["NodeID"]: int(each["Resources"].get("GPU", 0)) for each in ray.nodes() if each["Alive"]}
        most, here = max(gpus.values()), ray.get_runtime_context().get_node_id()
        learner: dict[str, Any] = {"num_cpus": 0, "num_gpus": min(most, job.run.devices or most)}
        if gpus[here] or not most:  # Where the run folder is, unless the GPUs are elsewhere.
            learner["num_gpus"] = min(gpus[here], learner["num_gpus"])
            learner["scheduling_strategy"] = NodeAffinitySchedulingStrategy(here, soft=False)
        others = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
        self._handles: dict[tuple[str, int], Any] = {}
        for each in commands:
            options = (
                {**learner, "max_concurrency": len(commands) + 3}
                if "learner" in each.roles
                else {**others, "max_concurrency": 3}
            )
            self._handles[each.roles[0], each.number] = host.options(**options).remote()
        self._children: dict[tuple[str, int], _Actor] = {}

    def spawn(self, command: Command, node: Node, start: Start, log: Path, timeout: float | None) -> Child:
        path, learner = [os.path.abspath(entry) for entry in sys.path], self._handles["learner", 0]
        order = Order(
            node[:],
            str(log),
            self._code,
            dataclasses.asdict(start),
            command.environment,
            path,
            repertory.__version__,
            learner,
        )
        child = self._children[node[:2]] = _Actor(command, node, log, timeout)
        child.begin(self._handles[node[:2]], order)
        return child

    def wait(self) -> None:
        if calls := [child.call for child in self._children.values() if child.call is not None]:
            ray.wait(calls, timeout=0.1)
        time.sleep(0.005)

    def close(self) -> None:
        for handle in self._handles.values():
            ray.kill(handle)


def _with_own_modules(job: Job) -> bytes:
    """Another machine may lack the files of a user's agent and environment, so those go along."""
    make_env = job.env.make_env
    source: Any = make_env and make_env.source
    if make_env and isinstance(source, EnvSpec):
        spec, entry = source, source.entry_point
        source = load_env_creator(entry) if isinstance(entry, str) else entry
        if lookup.import_folder(lookup.defining_module(source) or ""):
            make_env = dataclasses.replace(make_env, source=dataclasses.replace(spec, entry_point=source))
            job = dataclasses.replace(job, env=dataclasses.replace(job.env, make_env=make_env))
    modules = {name for each in (job.factory, source) if (name := lookup.defining_module(each))}
    modules = set(filter(lookup.import_folder, modules))
    modules -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with contextlib.ExitStack() as stack:
        for name in modules:
            if not name.startswith("repertory."):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return job.serialise()


def run(job: Job, experiment: Experiment, recorder: Recorder, interrupts: Interrupts, start: Start) -> None:
    """Returns when the run has finished or has been stopped, and raises RunFailed if it cannot go on."""
    experiment.windows, address = None, job.run.ray_address  # The learner loads its own.
    local = address is None and not ray.is_initialized()
    ours = {"HOME": str(Path.home())} if local else {}
    commands = [
        Command(
            [role, "replay"] if role == "learner" else [role],
            number,
            [],
            {**ours, **threads.environment(role, experiment, local)},
        )
        for role, number, _ in roles.nodes(job, "")
        if role != "replay"
    ]
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(
                ray_session.joined(address) if address else ray_session.local(job.out / "logs/ray.log")
            )
        cluster = _Cluster(job, job.serialise() if local else _with_own_modules(job), commands)
        stack.callback(cluster.close)
        Supervisor(job, experiment, recorder, interrupts, cluster).run(commands, start)
