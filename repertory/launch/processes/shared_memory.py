"""Connects a run's processes to the learner's replay: messages in shared memory, wake-ups on a socket.

The two sides take strict turns, and a wake-up is sent only after its message is complete. So there is no
lock, and a process that is killed half-way through a message has sent nothing. The memory has no name, so
it takes no room in `/dev/shm`, and the system frees it once both processes have let go, however they end.

Messages are pickled. The socket is in a folder that only the run's own user can enter.
"""

import contextlib
import functools
import mmap
import os
import pickle
import socket
import struct
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.data.replay.service import ReplayRestarted
from repertory.launch.nodes import entry
from repertory.runtime.nodes import Activity, doing

_WAKE_UP = struct.Struct("<QQ")  # Where a message's table of contents starts and ends.
_ALIGNMENT = 64
# The request with which an actor turns its connection over to the inference server.
JOIN_INFERENCE = "join_inference"


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def new_memory(size: int) -> int:
    """A file descriptor for shared memory. Without Linux's `memfd_create`, it is a deleted temporary file."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("repertory")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def map_memory(descriptor: int) -> memoryview:
    """Maps shared memory and closes its descriptor. The mapping lasts as long as any view of it."""
    try:
        return memoryview(mmap.mmap(descriptor, 0))
    finally:
        os.close(descriptor)


class Channel:
    """One end of a connection. Every method raises ConnectionError once the other end has gone."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._outgoing = self._incoming = memoryview(b"")

    @classmethod
    def to_learner(cls, path: str) -> "Channel":
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path)
        except (FileNotFoundError, ConnectionError) as error:
            connection.close()
            raise ReplayRestarted("The learner is not listening.") from error
        return cls(connection)

    def send(self, message: Any) -> None:
        """Sends a message. Its NumPy arrays are copied straight into the shared memory."""
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
        parts, places, start = [memoryview(pickled), *(each.raw() for each in arrays)], [], 0
        for part in parts:
            places.append((start, start + len(part)))
            start += aligned(len(part))
        contents = pickle.dumps(places)
        end, descriptors = start + len(contents), []
        if end > len(self._outgoing):
            descriptors.append(new_memory(2 * end))
        try:
            if descriptors:
                self._outgoing = map_memory(os.dup(descriptors[0]))
            for part, (first, last) in zip(parts, places, strict=True):
                self._outgoing[first:last] = part
            self._outgoing[start:end] = contents
            if descriptors:
                socket.send_fds(self.socket, [_WAKE_UP.pack(start, end)], descriptors)
            else:
                self.socket.sendall(_WAKE_UP.pack(start, end))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self, copy: bool = True) -> Any:
        """Waits for a message. Without `copy`, its arrays are only valid until the next `send`."""
        wake_up, descriptors, _, _ = socket.recv_fds(self.socket, _WAKE_UP.size, 1)
        if len(wake_up) < _WAKE_UP.size:
            raise ConnectionResetError("The other process has gone.")
        if descriptors:
            self._incoming = map_memory(descriptors[0])
        start, end = _WAKE_UP.unpack(wake_up)
        pickled, *arrays = (
            self._incoming[first:last] for first, last in pickle.loads(self._incoming[start:end])
        )
        return pickle.loads(pickled, buffers=list(map(bytearray, arrays)) if copy else arrays)

    def close(self) -> None:
        self.socket.close()


class ReplayListener:
    """Answers calls of a MemoryServer's methods, with a thread for each connection.

    Args:
        path: where to put the socket. That of an earlier learner is replaced.
        in_thread: runs a function in a new thread, and reports its failure.
        admit: takes over a connection that asks for JOIN_INFERENCE, with that request's arguments.
    """

    def __init__(
        self,
        path: str,
        server: MemoryServer,
        in_thread: Callable[[Callable[[], None]], None],
        admit: Callable[..., None] | None = None,
    ) -> None:
        self._server, self._in_thread, self._admit = server, in_thread, admit
        entry.allow_many_open_files()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._socket = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        in_thread(self._accept)

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                self._in_thread(functools.partial(self._answer, Channel(self._socket.accept()[0])))

    def _answer(self, channel: Channel) -> None:
        try:
            while (request := channel.receive(copy=False))[0] != JOIN_INFERENCE:
                channel.send(self._call(*request))
            assert self._admit is not None
            self._admit(channel, *request[1])
        except ConnectionError:
            channel.close()

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self._server, method)(*arguments)
        except ValueError as error:  # The caller's mistake, such as a priority of NaN.
            return error


@contextlib.contextmanager
def awaiting_learner() -> Iterator[None]:
    """Declares a wait for the learner's process, and raises ReplayRestarted if that process has gone."""
    try:
        with doing(Activity.WAITING_FOR_REPLAY):
            yield
    except ConnectionError as error:
        raise ReplayRestarted("The learner's process has gone.") from error


class _RemoteServer:
    """Stands for one learner's MemoryServer, in another process."""

    def __init__(self, path: str) -> None:
        self.channel = Channel.to_learner(path)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        with awaiting_learner():
            self.channel.send((method, arguments))
            answer = self.channel.receive()
        if isinstance(answer, ValueError):
            raise answer
        return answer


class SocketClient(MemoryClient):
    """A client, for one thread, of the ReplayListener at `path`. It raises Unavailable if there is none."""

    def __init__(self, path: str) -> None:
        remote: Any = _RemoteServer(path)
        super().__init__(remote)
        self._channel = remote.channel

    def close(self) -> None:
        super().close()
        self._channel.close()
