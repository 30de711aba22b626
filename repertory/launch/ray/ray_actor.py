"""The Ray actor that runs one node, once, and how that node reaches its supervisor and replay.

Importing this module must not import JAX, which has to load after the node's environment variables are set.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from repertory.core.errors import UsageError
from repertory.data.replay.in_memory import MemoryClient
from repertory.data.replay.service import Client, ReplayRestarted, Unavailable
from repertory.launch.nodes import main_loop, messages
from repertory.launch.nodes.link import SupervisorLink
from repertory.runtime import process_setup
from repertory.runtime.nodes import Activity, Node, doing
from repertory.version import VERSION

if TYPE_CHECKING:
    from repertory.job.experiment import Experiment
    from repertory.job.job import Job
    from repertory.store.checkpoint import StartPoint


@dataclasses.dataclass(frozen=True)
class NodeSpec:
    """What a node needs in order to start.

    Attributes:
        start: the fields of its StartPoint, whose class cannot be imported without JAX.
        import_path: the launcher's `sys.path`.
        version: the launcher's version of Repertory.
    """

    node: Node
    log: str
    pickled_job: bytes
    start: Mapping[str, Any]
    environment: Mapping[str, str]
    import_path: list[str]
    version: str


class Reply(NamedTuple):
    """An actor's host and process id, and its messages and output since its last reply."""

    location: tuple[str, int]
    messages: list[messages.Message]
    output: bytes


class NodeActor:
    """Ray calls its methods from several threads, and the node runs in one more.

    Attributes:
        stop_requested: is set once the supervisor asks the node to stop.
        learner: the handle of the present learner's Ray actor, which holds replay.
        server: the replay service, if this is the learner and it has started one.
    """

    def __init__(self) -> None:
        self.stop_requested, self._has_messages = threading.Event(), threading.Event()
        self._outbox: collections.deque[messages.Message] = collections.deque()
        self.learner: Any = None
        self.server: Any = None

    def exchange(self, spec: NodeSpec | None, learner: Any, stop: bool) -> Reply:
        """The supervisor's one call. It passes `spec` the first time, and `learner` whenever that changes."""
        self.learner = learner or self.learner
        if stop:
            self.stop_requested.set()
        if spec is None:
            self._has_messages.wait(messages.HEARTBEAT_SECONDS)
        else:
            self._start(spec)
        self._has_messages.clear()
        sent = [self._outbox.popleft() for _ in range(len(self._outbox))]
        output = os.pread(self._output.fileno(), 2**20, self._output_sent)
        self._output_sent += len(output)
        return Reply((socket.gethostname(), os.getpid()), sent, output)

    def stack(self) -> list[str]:
        frames = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
        return [f'  File "{each.filename}", line {each.lineno} in {each.name}' for each in frames]

    def has_replay(self) -> bool:
        return self.server is not None

    def call_replay(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the replay service, for a node in another process."""
        return getattr(self.server, method)(*arguments)

    def send(self, message: messages.Message) -> None:
        self._outbox.append(message)
        self._has_messages.set()

    def _start(self, spec: NodeSpec) -> None:
        # The node writes its log itself if it can, so that the last output before a crash gets there.
        # Otherwise its output goes to a temporary file, which stays open, and from there into the replies.
        self._output, self._output_sent = tempfile.TemporaryFile(), 0  # noqa: SIM115
        output = self._output.fileno()
        with contextlib.suppress(OSError):
            output = os.open(spec.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        os.environ.update({**process_setup.compile_cache_environment(), **spec.environment})
        sys.path += [folder for folder in spec.import_path if folder not in sys.path]
        self._thread = threading.Thread(target=self._run, args=(spec,), name="node", daemon=True)
        self._thread.start()

    def _run(self, spec: NodeSpec) -> None:
        if spec.version != VERSION:
            has = f"{socket.gethostname()} has Repertory {VERSION}"
            return self.send(messages.Refused(f"Ray's node {has}, and this host has {spec.version}."))
        try:
            from repertory.launch.nodes import workers
        except Exception:
            return self.send(messages.Failed(traceback.format_exc().rstrip()))
        set_up = functools.partial(workers.set_up, spec.pickled_job, spec.start, _LearnerReplay(self))
        main_loop.run_node(spec.node, set_up, _Link(self))


class _Link(SupervisorLink):
    def __init__(self, actor: NodeActor) -> None:
        self._actor = actor
        super().__init__()

    def send(self, message: messages.Message) -> None:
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


class _LearnerReplay:
    """A `workers.ReplayAccess`. Replay is in the learner's memory, and Ray carries the calls to it."""

    def __init__(self, actor: NodeActor) -> None:
        self._actor = actor

    def open(self, node: Node, job: "Job", experiment: "Experiment", start: "StartPoint") -> None:
        from repertory.launch.nodes import workers

        if node.role != "learner":
            return
        if not (job.out / "run.json").exists():
            where = f"Ray placed the learner on {socket.gethostname()}, which cannot see {job.out}"
            raise UsageError(f"{where}. Put --out on a shared disk, or start the run on that node.")
        self._actor.server = workers.replay_in_memory(node, experiment, start)

    def connect(self) -> Client:
        server: Any = self._actor.server or _RemoteServer(self._actor.learner)
        return MemoryClient(server)
