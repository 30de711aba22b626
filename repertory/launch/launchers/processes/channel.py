"""A connection between two processes: messages cross in shared memory, and wake-ups over a Unix socket.

The two sides take strict turns, and a wake-up is sent only after its message is complete. So there is no
lock, and a process that is killed half-way through a message has sent nothing. The memory has no name, so
it takes no room in `/dev/shm`, and the system frees it once both processes have let go, however they end.

Messages are pickled. The socket is in a folder that only the run's own user can enter.
"""

import mmap
import os
import pickle
import socket
import struct
import tempfile
from typing import Any

from repertory.data.replay.service import ReplayRestarted

_WAKE_UP = struct.Struct("<QQ")  # Where a message's table of contents starts and ends.
_ALIGNMENT = 64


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
