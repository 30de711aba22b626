"""The script of every node: `node_main.py FOLDER ROLE NUMBER`. FOLDER holds what the launcher has pickled."""

import functools
import sys
from pathlib import Path

import cloudpickle

from repertory.launch.nodes import main_loop, messages
from repertory.launch.nodes.main_loop import SupervisorLink, Work
from repertory.launch.processes.shared_memory import SocketClient
from repertory.loops.actor import Actor
from repertory.runtime import seeds
from repertory.runtime.nodes import Activity, Node, doing

JOB, ACTOR_SETUP, SOCKET = "job", "actor", "socket"


def _set_up_without_policy(folder: Path, node: Node, link: SupervisorLink) -> Work:
    """An actor under `--inference learner` never loads the job, since the agent in it would import JAX."""
    with doing(Activity.LOADING), seeds.importing():
        setup = cloudpickle.loads((folder / ACTOR_SETUP).read_bytes())
    actor = Actor(setup, node)
    connect = functools.partial(SocketClient, str(folder / SOCKET), with_params=False)
    return Work(actor, connect, lambda: link.send(messages.ActorDone(actor.count)))


def _set_up(folder: Path, node: Node, link: SupervisorLink) -> Work | None:
    if node.role == "actor" and (folder / ACTOR_SETUP).exists():
        return _set_up_without_policy(folder, node, link)
    from repertory.launch.nodes import workers
    from repertory.launch.processes.inference_server import SocketAccess

    access = SocketAccess(str(folder / SOCKET), link)
    return workers.set_up((folder / JOB).read_bytes(), main_loop.start_fields(), access, node, link)


if __name__ == "__main__":
    main_loop.run_in_child(sys.argv[2], int(sys.argv[3]), functools.partial(_set_up, Path(sys.argv[1])))
