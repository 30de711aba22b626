"""The replay service on Reverb."""

import socket
import sys
from typing import Any

import numpy as np

from repertory.core.replay import MAX_EVENTS, Sample, Status, Table, Unavailable, check_priorities
from repertory.core.reverb_native import TableInfo, reverb

_EXPERIENCE, _PARAMETERS, _EVENTS = "experience", "parameters", "events"
_NO_LIMITS = 1.0, 1, -sys.float_info.max, sys.float_info.max
_STATUS_SECONDS = 1
_SEND_SECONDS = 60.0


def serve(table: Table, port: int, scratch: str) -> Any:
    """Starts a server, which lives until its `Stop()`. `scratch` is an empty folder for Reverb alone."""
    with socket.socket() as probe:
        # Reverb would share a busy port without a word, and clients would split between the two servers.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise OSError(f"Port {port} is in use, so replay cannot listen on it.") from error
    if table.queue:
        sampler = reverb.FifoSelector()
    elif table.exponent is None:
        sampler = reverb.UniformSelector()
    else:
        sampler = reverb.PrioritizedSelector(table.exponent)
    limits = table.samples_per_insert, table.min_size, table.min_diff, table.max_diff
    tables = [
        _table(_EXPERIENCE, sampler, table.size, limits, once=table.queue),
        _table(_PARAMETERS, reverb.LifoSelector(), 1, _NO_LIMITS, once=False),
        _table(_EVENTS, reverb.FifoSelector(), MAX_EVENTS, _NO_LIMITS, once=True),
    ]
    return reverb.Server(tables, port, reverb.create_default_checkpointer(scratch, "", None))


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


def _flush(writer: Any, timeout: float) -> bool:
    try:
        writer.Flush(0, max(1, round(1000 * timeout)))
    except RuntimeError as error:
        if "Timeout exceeded" not in str(error):
            raise
        return False
    return True


class ReverbClient:
    """A `replay.Client`. In the server's own process, sampling skips gRPC."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._client = reverb.Client(address)
        self._writer: Any = None

    def status(self) -> Status:
        try:
            answer = self._client.ServerInfo(_STATUS_SECONDS)
        except RuntimeError as error:
            raise Unavailable(f"Replay at {self._address} does not answer.") from error
        tables = {info.name: info for info in map(TableInfo.FromString, answer)}
        return Status(
            inserted=tables[_EXPERIENCE].limiter.inserts.completed,
            sampled=tables[_EXPERIENCE].limiter.samples.completed,
            published=tables[_PARAMETERS].limiter.inserts.completed,
            events=tables[_EVENTS].size,
        )

    def insert(self, items: np.ndarray, priority: float) -> None:
        check_priorities(priority)
        self._writer = self._writer or self._new_writer()
        for item in items:
            _append(self._writer, _EXPERIENCE, item, priority)

    def flush(self, timeout: float) -> bool:
        return self._writer is None or _flush(self._writer, timeout)

    def sample(self, count: int) -> Sample:
        keys, probabilities, _, _, _, items = zip(*self._take(_EXPERIENCE, count), strict=True)
        return Sample(np.array(keys, np.uint64), np.array(items), np.array(probabilities))

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        check_priorities(priorities)
        updates = list(zip(keys.tolist(), priorities.tolist(), strict=True))
        self._client.MutatePriorities(_EXPERIENCE, updates, [])

    def publish(self, message: bytes) -> None:
        self._send(_PARAMETERS, message)

    def latest(self) -> bytes:
        return self._take(_PARAMETERS, 1)[0][-1].tobytes()

    def post(self, event: bytes) -> None:
        self._send(_EVENTS, event)

    def drain(self) -> list[bytes]:
        waiting = self.status().events
        return [sample[-1].tobytes() for sample in self._take(_EVENTS, waiting)] if waiting else []

    def close(self) -> None:
        """Drops whatever has not been flushed."""
        if self._writer is not None:
            self._writer.Close()
            self._writer = None

    def _new_writer(self) -> Any:
        # Validation would block for as long as the server is down.
        return self._client.NewTrajectoryWriter(reverb.ConstantChunkerOptions(1, 1), False)

    def _take(self, table: str, count: int) -> list[Any]:
        sampler = self._client.NewSampler(table, count, count)
        return [sampler.GetNextTrajectory() for _ in range(count)]

    def _send(self, table: str, message: bytes) -> None:
        # A writer takes one shape only, and Reverb strips trailing zeros from `bytes`.
        writer = self._new_writer()
        try:
            _append(writer, table, np.frombuffer(message, np.uint8), 1.0)
            if not _flush(writer, _SEND_SECONDS):
                raise Unavailable(f"Replay at {self._address} took nothing for {_SEND_SECONDS:.0f} s.")
        finally:
            writer.Close()
