"""How the nodes start and reach the services that are in the learner's process: replay, and inference."""

import functools
import threading
from collections.abc import Callable

from repertory.core.run.node import Node
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.data.replay.service import Client
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import from_job, main_loop
from repertory.launch.processes.inference_server import InferenceServer
from repertory.launch.processes.shared_memory import ReplayListener, SocketClient
from repertory.store.checkpoint import StartPoint


class SocketAccess:
    """The processes launcher's `ReplayAccess`."""

    def __init__(self, path: str, link: main_loop.SupervisorLink) -> None:
        self._path, self._link = path, link
        self._server: MemoryServer | None = None
        self._inference: InferenceServer | None = None

    def open(self, node: Node, job: Job, experiment: Experiment, start: StartPoint) -> None:
        if node.role != "learner":
            return
        in_thread = functools.partial(self._in_thread, node)
        self._server = from_job.replay_in_memory(node, experiment, start)
        if job.acts_in_learner:
            self._inference = InferenceServer(experiment, job.splits, MemoryClient(self._server))
            in_thread(self._inference.run)
        ReplayListener(
            self._path, self._server, in_thread, self._inference.admit if self._inference else None
        )

    def connect(self) -> Client:
        if self._inference:  # Otherwise actors would be waiting for a learner that seems to be at work.
            self._inference.wait_until_compiled()
        return MemoryClient(self._server) if self._server else SocketClient(self._path)

    def _in_thread(self, node: Node, serve: Callable[[], None]) -> None:
        """A service that fails counts as a failure of the learner, whose process it is in."""

        def reporting() -> None:
            try:
                serve()
            except Exception as error:
                main_loop.report_failure(node, error, self._link)

        threading.Thread(target=reporting, name="service", daemon=True).start()
