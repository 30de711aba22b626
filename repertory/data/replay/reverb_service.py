"""The replay service on Reverb, which listens only on Unix sockets."""

import functools
import os
import secrets
import shutil
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from repertory.data.replay import reverb_extension
from repertory.data.replay.reverb_extension import reverb
from repertory.data.replay.saved_replay import EXPERIENCE, ITEMS_PER_WRITER, TableInfo
from repertory.data.replay.service import (
    MAX_EVENTS,
    ReplayRestarted,
    Sample,
    Status,
    Table,
    Unavailable,
    check_priorities,
    without_payload,
)
from repertory.runtime.nodes import Activity, doing

_Method = TypeVar("_Method", bound=Callable[..., Any])
_NO_LIMITS = 1.0, 1, -sys.float_info.max, sys.float_info.max
_STATUS_SECONDS = 1
_CONNECT_SECONDS = 3  # The first call also waits for the handshakes with a distant host.
_PARAMETERS, _EVENTS = "parameters", "events"
_LENGTH = struct.Struct("<Q")
# The tables that this process serves. Their counts can be read without gRPC.
_SERVED: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Tag(NamedTuple):
    """Identifies one start of a server, and is part of the name of each of its tables.

    Reverb's clients reconnect automatically. Without a tag, they could not tell that a server had restarted.

    Attributes:
        version: the version of Repertory.
        layout: a digest of the shapes of the items and the parameters.
        start: a random string that differs at each start.
    """

    version: str = ""
    layout: str = ""
    start: str = ""

    def name(self, table: str) -> str:
        return f"{table}@{'/'.join(self)}"


class Server:
    """A Reverb server, which runs until `stop` is called."""

    def __init__(self, tables: list[Any], folder: str, scratch: str) -> None:
        self._tables = tables
        checkpointer = reverb.create_default_checkpointer(os.path.abspath(scratch), "", None)
        reverb_extension.allow_direct_sampling(True)
        with reverb_extension.listening_in(folder):
            # Reverb has one address for each server, so two of them share the tables.
            ports = reverb_extension.OWN, reverb_extension.SHARED
            self._servers = [reverb.Server(tables, port, checkpointer) for port in ports]
        _SERVED.update({table.name(): table for table in tables})

    def stop(self) -> None:
        for table in self._tables:
            _SERVED.pop(table.name(), None)
        for server in self._servers:
            server.Stop()
        reverb_extension.allow_direct_sampling(bool(_SERVED))


def serve(
    table: Table, folder: str, scratch: str, tag: Tag | None = None, boards: Sequence[str] = ()
) -> Server:
    """Starts a server that admits whoever can enter `folder`. `scratch` is a folder for Reverb's own use.

    Each name in `boards` gets a board: an extra table that holds only its latest message.
    """
    if table.queue:
        sampler = reverb.FifoSelector()
    elif table.exponent is None:
        sampler = reverb.UniformSelector()
    else:
        sampler = reverb.PrioritizedSelector(table.exponent)
    limits = table.samples_per_insert, table.min_size, table.min_diff, table.max_diff
    tag = tag or Tag(start=secrets.token_hex(4))
    tables = [
        _table(tag.name(EXPERIENCE), sampler, table.size, limits, once=table.queue),
        _table(tag.name(_EVENTS), reverb.FifoSelector(), MAX_EVENTS, _NO_LIMITS, once=True),
    ]
    for board in (_PARAMETERS, *boards):
        tables.append(_table(tag.name(board), reverb.LifoSelector(), 1, _NO_LIMITS, once=False))
    return Server(tables, folder, scratch)


def _table(name: str, sampler: Any, size: int, limits: tuple[float, ...], once: bool) -> Any:
    return reverb.Table(
        name=name,
        sampler=sampler,
        remover=reverb.FifoSelector(),
        max_size=size,
        max_times_sampled=int(once),
        rate_limiter=reverb.RateLimiter(*limits),
        extensions=[],
        signature=None,
    )


def _append(writer: Any, table: str, item: np.ndarray, priority: float) -> None:
    writer.CreateItem(table, priority, [writer.Append([item])], [True])


def _padded(message: bytes) -> np.ndarray:
    """Prefixes a message with its length, and pads it to one of a few sizes.

    A Reverb writer accepts only one shape, and creating a writer is slow.
    """
    size = _LENGTH.size + len(message)
    step = max(1024, 1 << size.bit_length() >> 4)
    return np.frombuffer(b"".join([_LENGTH.pack(len(message)), message, bytes(-size % step)]), np.uint8)


def _unpadded(array: np.ndarray) -> bytes:
    return array[_LENGTH.size :][: _LENGTH.unpack_from(array.data)[0]].tobytes()


def _flush(writer: Any, timeout: float) -> bool:
    try:
        writer.Flush(0, max(1, round(1000 * timeout)))
    except RuntimeError as error:
        if "Timeout exceeded" not in str(error):
            raise
        return False
    return True


def _connected(method: _Method) -> _Method:
    """Decorates a client method so that it raises Unavailable when the server has gone or restarted.

    Reverb raises RuntimeError for everything, including a table that the server no longer has.
    """

    @functools.wraps(method)
    def guarded(self: "ReverbClient", *args: Any) -> Any:
        try:
            with doing(Activity.WAITING_FOR_REPLAY):
                return method(self, *args)
        except RuntimeError:
            self.status()  # Raises Unavailable if that is the cause.
            raise

    return cast(_Method, guarded)


class ReverbClient:
    """A `service.Client` of a Reverb server. In the server's own process, sampling bypasses gRPC."""

    def __init__(self, path: str) -> None:
        """Raises Unavailable unless a server answers at that Unix socket."""
        self._client = reverb.Client(f"unix:{path}")
        self._writers: dict[tuple[str, int], Any] = {}
        self._own: list[str] = []
        self._own = list(self._tables(_CONNECT_SECONDS))
        self.tag = Tag(*self._own[0].partition("@")[2].split("/"))
        own_socket = reverb_extension.path_in(os.path.dirname(path), reverb_extension.OWN)
        if self._own[0] in _SERVED and os.path.exists(own_socket):
            self._client = reverb.Client(f"unix:{own_socket}")
        self._experience, self._parameters, self._events = map(
            self.tag.name, (EXPERIENCE, _PARAMETERS, _EVENTS)
        )

    def has_board(self, board: str) -> bool:
        return self.tag.name(board) in self._own

    def write_board(self, board: str, message: bytes) -> None:
        """Replaces the message on a board."""
        self._send(self.tag.name(board), message, self.status)

    @_connected
    def read_board(self, board: str) -> bytes | None:
        """Returns the message on a board, or None if there is none."""
        info = self._tables().get(self.tag.name(board))
        return _unpadded(self._take(info.name, 1)[0][-1]) if info and info.size else None

    def status(self) -> Status:
        tables = self._tables()
        if self._experience not in tables:
            raise ReplayRestarted("Replay has started again.")
        return Status(
            inserted=tables[self._experience].limiter.inserts.completed,
            sampled=tables[self._experience].limiter.samples.completed,
            published=tables[self._parameters].limiter.inserts.completed,
            events=tables[self._events].size,
        )

    @_connected
    def insert(self, items: np.ndarray, priority: np.ndarray | float) -> None:
        check_priorities(priority)
        for index, each in enumerate(np.full(len(items), priority).tolist()):
            writer = self._writer(self._experience, index // ITEMS_PER_WRITER)
            _append(writer, self._experience, items[index], each)

    @_connected
    def flush(self, timeout: float) -> bool:
        return all(
            _flush(writer, timeout)
            for (table, _), writer in self._writers.items()
            if table == self._experience
        )

    @_connected
    def sample(self, count: int) -> Sample:
        keys, probabilities, _, _, _, items = zip(*self._take(self._experience, count), strict=True)
        return Sample(np.array(keys, np.uint64), np.array(items), np.array(probabilities))

    @_connected
    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        check_priorities(priorities)
        updates = list(zip(keys.tolist(), priorities.tolist(), strict=True))
        self._client.MutatePriorities(self._experience, updates, [])

    def publish(self, message: bytes) -> None:
        """Raises Unavailable instead of waiting long, because a learner must stay able to save and stop."""
        self._send(self._parameters, message, self.status)

    @_connected
    def latest(self) -> bytes:
        return _unpadded(self._take(self._parameters, 1)[0][-1])

    def latest_header(self) -> bytes:
        return without_payload(self.latest())

    def post(self, event: bytes) -> None:
        self._send(self._events, event, lambda: None)

    @_connected
    def drain(self) -> list[bytes]:
        waiting = self.status().events
        return [_unpadded(sample[-1]) for sample in self._take(self._events, waiting)] if waiting else []

    def save(self, folder: Path) -> None:
        try:
            shutil.move(self._client.Checkpoint(), folder)
        except RuntimeError as error:
            raise OSError(f"Reverb could not save: {error}") from error

    @doing(Activity.WAITING_FOR_REPLAY)
    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].Close()

    @doing(Activity.WAITING_FOR_REPLAY)
    def _tables(self, seconds: int = _STATUS_SECONDS) -> dict[str, Any]:
        try:
            answer = [_SERVED[name].info() for name in self._own if name in _SERVED]
            answer = answer or self._client.ServerInfo(seconds)
        except RuntimeError as error:
            raise Unavailable("Replay does not answer.") from error
        return {info.name: info for info in map(TableInfo.FromString, answer)}

    def _writer(self, table: str, number: int) -> Any:
        """One of a table's writers. Messages have one for each size, and items one for each few dozen."""
        if (table, number) not in self._writers:
            options = reverb.ConstantChunkerOptions(1, 1)
            # Validation would block for as long as the server is down.
            self._writers[table, number] = self._client.NewTrajectoryWriter(options, False)
        return self._writers[table, number]

    def _take(self, table: str, count: int) -> list[Any]:
        sampler = self._client.NewSampler(table, count, count)
        return [sampler.GetNextTrajectory() for _ in range(count)]

    @_connected
    def _send(self, table: str, message: bytes, while_waiting: Callable[[], Any]) -> None:
        padded = _padded(message)
        writer = self._writer(table, len(padded))
        _append(writer, table, padded, 1.0)
        while not _flush(writer, _STATUS_SECONDS):
            # A slow server will accept the message in the end, and a restarted one will refuse it.
            while_waiting()
