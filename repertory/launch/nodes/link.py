"""A node's link to its supervisor, and the heartbeats that say what the node is doing. It needs no JAX."""

import abc
import contextlib
import functools
import importlib
import os
import select
import socket
import struct
import sys
import threading
import time
import traceback
from typing import Any

from repertory.launch.nodes import messages
from repertory.launch.nodes.messages import HEARTBEAT_SECONDS, Message
from repertory.runtime import nodes
from repertory.runtime.nodes import Activity

MESSAGE_LENGTH = struct.Struct("<Q")  # Precedes each message.
STOP = b"!"  # The supervisor's request to stop.
# JAX reports the start and the end of all tracing, lowering and compiling under names that begin so.
_JAX_COMPILE_EVENTS = "/jax/core/compile/"


def follow_jax_if_imported() -> None:
    """Declares JAX's compilations as an activity, wherever they happen: an environment may call `jit` too."""
    if "jax" in sys.modules:
        _follow_jax()


@functools.cache
def _follow_jax() -> None:
    import jax.monitoring

    def on_start(event: str, value: float, **_: Any) -> None:
        if event.startswith(_JAX_COMPILE_EVENTS):
            nodes.declared().append(Activity.COMPILING)

    def on_end(event: str, duration_secs: float, **_: Any) -> None:
        if event.startswith(_JAX_COMPILE_EVENTS) and nodes.declared()[-1:] == [Activity.COMPILING]:
            nodes.declared().pop()
            if not nodes.declared():
                nodes.slow_work_has_ended.set()

    jax.monitoring.register_scalar_listener(on_start)
    jax.monitoring.register_event_duration_secs_listener(on_end)


class ProgressMonitor:
    """Follows the thread that creates it. That thread calls `count_step`, and another one calls `read`.

    Attributes:
        worker: the worker that the thread runs. Steps of its environments count as progress, so that a
            long rollout is not taken for a stall.
    """

    def __init__(self) -> None:
        follow_jax_if_imported()
        self._thread_id, self._declared = threading.get_ident(), nodes.declared()
        self._milestones = nodes.milestones()
        self._steps = self._useful_steps = 0
        self._last_progress = 0, self._milestones[0]
        self.worker: Any = None

    def count_step(self, did_work: bool) -> None:
        """Notes one pass of the thread's loop."""
        self._steps, self._useful_steps = self._steps + 1, self._useful_steps + did_work

    def read(self) -> Activity:
        """What the thread has been doing since the previous reading."""
        env_steps = getattr(self.worker, "env_steps", 0)
        progress = self._steps, self._useful_steps + self._milestones[0] + env_steps
        before, self._last_progress = self._last_progress, progress
        if progress != before:
            return Activity.IDLE if progress[1] == before[1] else Activity.WORKING
        if innermost := self._declared[-1:]:
            return innermost[0]
        return Activity.LOADING if self._is_importing() else Activity.STUCK

    def _is_importing(self) -> bool:
        """An environment may import a slow library at any time, and cannot declare that."""
        frames = traceback.walk_stack(sys._current_frames()[self._thread_id])
        return any(frame.f_globals is importlib.__import__.__globals__ for frame, _ in frames)


class SupervisorLink(abc.ABC):
    """A node's connection to its supervisor. Create it in the thread that will do the node's work."""

    def __init__(self) -> None:
        self.progress = ProgressMonitor()
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    @abc.abstractmethod
    def send(self, message: Message) -> None:
        """Sends a message. Any thread may call it."""

    @abc.abstractmethod
    def should_stop(self, wait: float = 0) -> bool:
        """Whether the supervisor has asked the node to stop, waiting up to `wait` seconds for it to ask."""

    def _activity(self) -> Activity:
        return self.progress.read()

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                nodes.slow_work_has_ended.wait(HEARTBEAT_SECONDS)
                nodes.slow_work_has_ended.clear()
                self.send(messages.Heartbeat(self._activity()))


class PipeLink(SupervisorLink):
    """The link of a child process, over a socket pair."""

    def __init__(self) -> None:
        self._pipe = socket.socket(fileno=int(os.environ.pop("REPERTORY_PIPE")))
        self._pipe.set_inheritable(False)
        self._send_lock = threading.Lock()
        super().__init__()

    def send(self, message: Message) -> None:
        data = messages.encode(message)
        with self._send_lock:
            self._pipe.sendall(MESSAGE_LENGTH.pack(len(data)) + data)

    def should_stop(self, wait: float = 0) -> bool:
        if 0 < wait < 0.01:  # poll() would round the wait up to a whole millisecond.
            time.sleep(wait)
            wait = 0
        # A signal's handler calls this too, perhaps in mid-wait, and one poll object cannot serve both.
        stop_requests = select.poll()
        stop_requests.register(self._pipe, select.POLLIN)
        return bool(stop_requests.poll(1000 * wait))  # The request is never read, so it stays.
