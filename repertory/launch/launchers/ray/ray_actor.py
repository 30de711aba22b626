"""The class of every Ray actor: a process that Ray places and restarts, and that lives one node's life.

It imports little, since JAX must not load before the node's environment is set.
"""

import collections
import contextlib
import dataclasses
import os
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from typing import Any

import repertory
from repertory.launch.base import compile_cache
from repertory.launch.nodes import heartbeat as health


@dataclasses.dataclass(frozen=True)
class Order:
    """What a node needs in order to start, as plain data, the job's code and the learner's handle."""

    node: tuple[str, int, str]
    log: str
    code: bytes
    start: Mapping[str, Any]
    environment: Mapping[str, str]
    path: list[str]
    version: str
    learner: Any


class Host:
    """Ray calls its methods from several threads, and the node runs in one more."""

    def __init__(self) -> None:
        self._life: str | None = None
        self._claiming, self.stop, self._news = threading.Lock(), threading.Event(), threading.Event()
        self._outbox: collections.deque[Any] = collections.deque()
        self.server: Any = None

    def exchange(
        self, life: str, order: Order | None, stop: bool
    ) -> tuple[str, int, list[Any], bytes] | None:
        """Its host, its process id, and its new messages and output. None if it does not have that life."""
        with self._claiming:
            if self._life is None and order is not None:
                self._life = life
                self._begin(order)
        if self._life != life:
            return None
        if stop:
            self.stop.set()
        self._news.wait(health.BEAT_SECONDS * (order is None))
        self._news.clear()
        said = [self._outbox.popleft() for _ in range(len(self._outbox))]
        output = os.pread(self._output.fileno(), 2**20, self._sent)
        self._sent += len(output)
        return socket.gethostname(), os.getpid(), said, output

    def stack(self) -> list[str]:
        frames = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
        return [f'  File "{each.filename}", line {each.lineno} in {each.name}' for each in frames]

    def replay(self, life: str | None, method: str, *arguments: Any) -> tuple[str | None, Any]:
        """The life of the replay that is here, and its answer if that is the one that was asked."""
        if self.server is None:
            return None, None
        return self._life, getattr(self.server, method)(*arguments) if life == self._life else None

    def tell(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None:
        self._outbox.append((kind, fields, payload))
        self._news.set()

    def _begin(self, order: Order) -> None:
        self._output, self._sent = tempfile.TemporaryFile(), 0  # noqa: SIM115 (as long as the process)
        output = self._output.fileno()
        with contextlib.suppress(
            OSError
        ):  # Where it can write its log itself, a crash's last words get there.
            output = os.open(order.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        os.environ.update({**compile_cache.environment(), **order.environment})
        sys.path += [folder for folder in order.path if folder not in sys.path]
        self._thread = threading.Thread(target=self._live, args=(order,), name="node", daemon=True)
        self._thread.start()

    def _live(self, order: Order) -> None:
        if order.version != repertory.__version__:
            has = f"{socket.gethostname()} has Repertory {repertory.__version__}"
            return self.tell("refused", {"fault": f"Ray's node {has}, and this host has {order.version}."})
        try:
            from repertory.core.run.experiment import Node
            from repertory.core.storage.checkpoint import Start
            from repertory.launch.launchers.ray import replay_access as ray_node
            from repertory.launch.nodes import main_loop as node
        except Exception:
            return self.tell("failed", {"fault": f"failed:\n{traceback.format_exc().rstrip()}"})
        service, line = ray_node.MemoryService(self, order.learner), ray_node.HostLine(self)
        node.live(Node(*order.node), order.code, Start(**order.start), service, line)
