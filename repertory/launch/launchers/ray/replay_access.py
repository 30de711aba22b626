"""A Ray node's side of its line and of replay, which is in the learner's memory."""

import functools
import socket
from typing import Any

import ray

from repertory.core.compute import seeds
from repertory.core.errors import UsageError
from repertory.core.replay.in_memory import MemoryClient, MemoryServer
from repertory.core.replay.service import Client, Replaced, Unavailable
from repertory.core.run.experiment import Experiment, Node
from repertory.core.storage.checkpoint import Start
from repertory.launch.job.job import Job
from repertory.launch.launchers.ray.ray_actor import Host
from repertory.launch.nodes import main_loop as node


class HostLine(node.Line):
    def __init__(self, host: Host) -> None:
        self._host = host
        super().__init__()

    def tell(self, *message: Any) -> None:  # type: ignore[override]
        self._host.tell(*message)

    def stopping(self, wait: float = 0) -> bool:
        return self._host.stop.wait(wait)


class _Remote:
    """One life of the learner's MemoryServer, from another process."""

    def __init__(self, learner: Any) -> None:
        self._learner, self._life = learner, None
        self._life, _ = self._ask("status")
        if self._life is None:
            raise Unavailable("The learner has no replay yet.")

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _ask(self, *request: Any) -> Any:
        try:
            return ray.get(self._learner.replay.remote(self._life, *request))
        except ray.exceptions.RayActorError as error:
            raise Replaced("The learner's process has gone.") from error

    def _call(self, *request: Any) -> Any:
        life, answer = self._ask(*request)
        if life != self._life:
            raise Replaced("The learner has started again.")
        return answer


class MemoryService:
    def __init__(self, host: Host, learner: Any) -> None:
        self._host, self._learner = host, learner

    def open(self, node: Node, job: Job, experiment: Experiment, start: Start) -> None:
        if node.role != "learner":
            return
        if not (job.out / "run.json").exists():
            where = f"Ray placed the learner on {socket.gethostname()}, which cannot see {job.out}"
            raise UsageError(f"{where}. Put --out on a shared disk, or start the run on that node.")
        seed = seeds.derive(job.run.seed, "replay", node.life)
        self._host.server = MemoryServer(experiment.table.restoring(start.items), seed, patience=0.1)

    def connect(self) -> Client:
        server: Any = self._host.server or _Remote(self._learner)
        return MemoryClient(server)
