"""The script of every node: `node_main.py FOLDER ROLE NUMBER`. FOLDER holds what the launcher has pickled."""

import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.data.replay.service import Client
from repertory.launch.nodes import main_loop, messages
from repertory.launch.nodes.link import SupervisorLink
from repertory.launch.nodes.main_loop import Work
from repertory.launch.processes.shared_memory import ReplayListener, SocketClient
from repertory.loops.actor import Actor
from repertory.runtime import seeds
from repertory.runtime.nodes import Activity, Node, doing

# An actor under `--inference learner` runs this script too, and must not import JAX.
if TYPE_CHECKING:
    from repertory.job.experiment import Experiment
    from repertory.job.job import Job
    from repertory.launch.processes.inference_server import InferenceServer
    from repertory.store.checkpoint import StartPoint

JOB, ACTOR_SETUP, SOCKET = "job", "actor", "socket"


class _SocketAccess:
    """A `workers.ReplayAccess`. The learner's process serves replay, and inference if it acts."""

    def __init__(self, path: str, link: SupervisorLink) -> None:
        self._path, self._link = path, link
        self._server: MemoryServer | None = None
        self._inference: InferenceServer | None = None

    def open(self, node: Node, job: "Job", experiment: "Experiment", start: "StartPoint") -> None:
        from repertory.launch.nodes import workers
        from repertory.launch.processes import inference_server

        if node.role != "learner":
            return
        in_thread = functools.partial(self._in_thread, node)
        self._server = workers.replay_in_memory(node, experiment, start)
        if job.run.acts_in_learner:
            self._inference = inference_server.InferenceServer(experiment, job.splits, self._server)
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


def _set_up_without_policy(folder: Path, node: Node, link: SupervisorLink) -> Work:
    """An actor under `--inference learner` never loads the job, since the agent in it would import JAX."""
    with doing(Activity.LOADING), seeds.importing():
        setup = cloudpickle.loads((folder / ACTOR_SETUP).read_bytes())
    actor = Actor(setup, node)
    connect = functools.partial(SocketClient, str(folder / SOCKET))
    return Work(actor, connect, lambda: link.send(messages.ActorDone(actor.count)))


def _set_up(folder: Path, node: Node, link: SupervisorLink) -> Work | None:
    if node.role == "actor" and (folder / ACTOR_SETUP).exists():
        return _set_up_without_policy(folder, node, link)
    from repertory.launch.nodes import workers

    access = _SocketAccess(str(folder / SOCKET), link)
    return workers.set_up((folder / JOB).read_bytes(), main_loop.start_fields(), access, node, link)


if __name__ == "__main__":
    main_loop.run_in_child(sys.argv[2], int(sys.argv[3]), functools.partial(_set_up, Path(sys.argv[1])))
