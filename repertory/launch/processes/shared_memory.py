"""Serves the learner's in-memory replay to the run's other processes, and connects them to it."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

from repertory.core.replay import messages
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.data.replay.service import ReplayRestarted
from repertory.launch.launchers.processes.channel import Channel
from repertory.launch.nodes import entry
from repertory.runtime.nodes import Activity, doing

# The request with which an actor turns its connection over to the inference server.
JOIN_INFERENCE = "join_inference"
_LATEST_HEADER = "latest_header"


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
        if method == _LATEST_HEADER:
            return messages.without_payload(self._server.latest())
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

    def __init__(self, path: str, with_params: bool) -> None:
        self.channel = Channel.to_learner(path)
        self.latest = functools.partial(self._call, "latest" if with_params else _LATEST_HEADER)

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
    """A client, for one thread, of the ReplayListener at `path`. It raises Unavailable if there is none.

    Without `with_params`, `latest` gives only the header of the published message.
    """

    def __init__(self, path: str, with_params: bool = True) -> None:
        remote: Any = _RemoteServer(path, with_params)
        super().__init__(remote)
        self._channel = remote.channel

    def close(self) -> None:
        super().close()
        self._channel.close()
