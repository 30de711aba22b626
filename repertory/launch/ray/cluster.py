"""The ray launcher: each node is a new Ray actor. Ray's restarts are off, since the supervisor does them."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repertory.core.errors import one_line
from repertory.job import origins
from repertory.job.job import Job
from repertory.launch.nodes.messages import Message
from repertory.launch.ray import session
from repertory.launch.ray.ray_actor import NodeActor, NodeSpec
from repertory.launch.supervision import fork_server
from repertory.launch.supervision.run_supervisor import Launch, RunSupervisor, commands_for
from repertory.launch.supervision.spawner import Child, Command
from repertory.runtime.nodes import Node
from repertory.store.checkpoint import StartPoint
from repertory.version import VERSION

# Ray cannot say whether a process is frozen, so a silence this long is taken for that.
_FROZEN_SECONDS, _FROZEN_SECONDS_WHEN_STOPPING = 10.0, 2.0
# Ray takes some seconds to notice that a machine has gone, and may place a new actor there in that time.
# The node has not run yet, so it is placed again, and that does not count as a restart.
_MOST_PLACEMENTS = 3


class _RayChild(Child):
    """One call of the actor's `exchange` is always under way, and its reply brings the node's messages."""

    def __init__(self, create: Callable[[], Any], spec: NodeSpec, present_learner: Callable[[], Any]) -> None:
        super().__init__(Path(spec.log))
        self._create, self._spec, self._present_learner = create, spec, present_learner
        self.handle, self._placements = create(), 1
        self._known_learner: Any = None
        self._stopping, self._exit = False, ""
        self.call: Any = None

    def receive(self) -> Iterator[Message]:
        if self.call is not None and ray.wait([self.call], timeout=0)[0]:
            call, self.call = self.call, None
            yield from self._read_reply(call)
        if self.call is None and not self._exit:
            learner = self._present_learner()
            changed, self._known_learner = learner is not self._known_learner, learner
            spec = None if self.location else self._spec
            self.call = self.handle.exchange.remote(spec, learner if changed else None, self._stopping)

    def _read_reply(self, call: Any) -> Iterator[Message]:
        try:
            reply = ray.get(call)
        except ray.exceptions.RayError as error:
            if self.location:
                self._exit = f"lost its process or its Ray node ({one_line(error).rstrip('.')})"
            elif self._placements < _MOST_PLACEMENTS:
                self.kill()
                self.handle, self._known_learner = self._create(), None
                self._placements += 1
            else:
                self._exit = f"could not be started by Ray: {error}"
            return
        self.location, self.last_heard = reply.location, time.monotonic()
        with contextlib.suppress(OSError), open(self._log, "ab") as log:
            log.write(reply.output)
        yield from reply.messages
        self.last_heard = time.monotonic()  # The time spent on its messages must not count as its silence.

    def ask_to_stop(self) -> None:
        self._stopping = True

    def has_exited(self) -> bool:
        return bool(self._exit)

    def is_frozen(self) -> bool:
        limit = _FROZEN_SECONDS_WHEN_STOPPING if self._stopping else _FROZEN_SECONDS
        return self.location is not None and time.monotonic() - self.last_heard > limit

    def kill(self) -> None:
        """Ray asks the process to exit, and kills it five seconds later if it is frozen."""
        self.call = None
        ray.kill(self.handle)

    def describe_exit(self) -> str:
        return self._with_last_output(self._exit)

    def stack(self) -> list[str]:
        with contextlib.suppress(ray.exceptions.RayError):
            return ray.get(self.handle.stack.remote(), timeout=1)
        return []


def _learner_placement(devices: int | None) -> dict[str, Any]:
    """The learner runs on this machine, where the run folder is, unless only other machines have GPUs."""
    gpus = {each["NodeID"]: int(each["Resources"].get("GPU", 0)) for each in ray.nodes() if each["Alive"]}
    most, here = max(gpus.values()), ray.get_runtime_context().get_node_id()
    wanted = min(most, devices or most)
    if most and not gpus[here]:
        return {"num_cpus": 0, "num_gpus": wanted}
    strategy = NodeAffinitySchedulingStrategy(here, soft=False)
    return {"num_cpus": 0, "num_gpus": min(gpus[here], wanted), "scheduling_strategy": strategy}


class RaySpawner:
    """A Spawner. Nodes reserve almost no CPU, so that they all still fit after a machine is lost."""

    def __init__(self, pickled_job: bytes, devices: int | None, processes: int) -> None:
        self._pickled_job, self._actor_class = pickled_job, ray.remote(NodeActor)
        # The learner serves replay, so it needs a thread for each other node's call.
        self._learner_options = {**_learner_placement(devices), "max_concurrency": processes + 3}
        self._other_options = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD", "max_concurrency": 3}
        self._children: dict[str, _RayChild] = {}

    def spawn(self, command: Command, node: Node, start: StartPoint, log: Path) -> Child:
        options = self._learner_options if node.role == "learner" else self._other_options
        spec = NodeSpec(
            node=node,
            log=str(log),
            pickled_job=self._pickled_job,
            start=dataclasses.asdict(start),
            environment=command.environment,
            import_path=[os.path.abspath(folder) for folder in sys.path],
            version=VERSION,
        )
        child = self._children[node.name] = _RayChild(
            self._actor_class.options(**options).remote, spec, lambda: self._children["learner"].handle
        )
        return child

    def wait(self) -> None:
        if calls := [child.call for child in self._children.values() if child.call is not None]:
            ray.wait(calls, timeout=0.1)
        time.sleep(0.005)


def _serialise_with_user_modules(job: Job) -> bytes:
    """Another machine may lack the files of the user's agent and environment, so their code goes along."""
    make_env = job.env.make_env
    source: Any = make_env and make_env.source
    if make_env and isinstance(source, Registration):
        spec, entry_point = source, source.entry_point
        source = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        if any(map(origins.import_folder, origins.defining_modules(source))):
            make_env = dataclasses.replace(make_env, source=dataclasses.replace(spec, entry_point=source))
            job = dataclasses.replace(job, env=dataclasses.replace(job.env, make_env=make_env))
    modules = set(
        filter(
            origins.import_folder, origins.defining_modules(job.factory) | origins.defining_modules(source)
        )
    )
    modules -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with contextlib.ExitStack() as stack:
        for name in modules:
            if not name.startswith("repertory."):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return job.serialise()


def check(job: Job) -> None:
    """Refuses a job that cannot be sent to other processes, or whose cluster does not answer."""
    job.serialise()
    if job.run.ray_address:
        session.check_cluster(job.run.ray_address)


def run(launch: Launch) -> None:
    """Runs each node in a Ray actor, with replay in the learner's memory."""
    fork_server.close()
    job, address = launch.job, launch.job.run.ray_address
    is_local = address is None and not ray.is_initialized()
    # A local Ray starts with a temporary HOME, and the nodes should have the user's.
    home = {"HOME": str(Path.home())} if is_local else {}
    commands = [
        dataclasses.replace(each, environment={**home, **each.environment})
        for each in commands_for(job, launch.experiment, is_local)
    ]
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(
                session.connected_to(address) if address else session.local_ray(job.out / "logs/ray.log")
            )
        pickled_job = job.serialise() if is_local else _serialise_with_user_modules(job)
        RunSupervisor(launch, RaySpawner(pickled_job, job.run.devices, len(commands))).run(commands)
