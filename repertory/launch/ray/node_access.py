"""How a node inside a Ray actor reaches its supervisor, and replay, which is in the learner's memory."""

import functools
import socket
import threading
from typing import Any, Protocol

import ray

from repertory.core.errors import UsageError
from repertory.data.replay.in_memory import MemoryClient
from repertory.data.replay.service import Client, ReplayRestarted, Unavailable
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import main_loop, workers
from repertory.launch.nodes.messages import Message
from repertory.runtime.nodes import Activity, Node, doing
from repertory.store.checkpoint import StartPoint


class _RayActor(Protocol):
    """The part of `ray_actor.NodeActor` that its node uses."""

    stop_requested: threading.Event
    learner: Any
    server: Any

    def send(self, message: Message) -> None: ...


class ActorLink(main_loop.SupervisorLink):
    def __init__(self, actor: _RayActor) -> None:
        self._actor = actor
        super().__init__()

    def send(self, message: Message) -> None:
        self._actor.send(message)

    def should_stop(self, wait: float = 0) -> bool:
        return self._actor.stop_requested.wait(wait)


@doing(Activity.WAITING_FOR_REPLAY)
def _call(method: Any, *arguments: Any) -> Any:
    try:
        return ray.get(method.remote(*arguments))
    except ray.exceptions.RayActorError as error:
        raise ReplayRestarted("The learner's process has gone.") from error


class _RemoteServer:
    """Stands for one learner's MemoryServer, in another process."""

    def __init__(self, learner: Any) -> None:
        if not _call(learner.has_replay):
            raise Unavailable("The learner has no replay yet.")
        self._learner = learner

    def __getattr__(self, method: str) -> Any:
        return functools.partial(_call, self._learner.call_replay, method)


class LearnerReplay:
    """The ray launcher's `ReplayAccess`."""

    def __init__(self, actor: _RayActor) -> None:
        self._actor = actor

    def open(self, node: Node, job: Job, experiment: Experiment, start: StartPoint) -> None:
        if node.role != "learner":
            return
        if not (job.out / "run.json").exists():
            where = f"Ray placed the learner on {socket.gethostname()}, which cannot see {job.out}"
            raise UsageError(f"{where}. Put --out on a shared disk, or start the run on that node.")
        self._actor.server = workers.replay_in_memory(node, experiment, start)

    def connect(self) -> Client:
        server: Any = self._actor.server or _RemoteServer(self._actor.learner)
        return MemoryClient(server)
