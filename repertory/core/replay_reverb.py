"""The replay service on Reverb. No other module imports Reverb or TensorFlow.

Writing and sampling go through `reverb.pybind`, which the exact pin on Reverb makes safe. Its Python
wrappers cost twice as much to write, and fetch one item for each round trip.
"""

import socket
from typing import Any

import numpy as np

from repertory.core import libpython
from repertory.core.replay import MAX_EVENTS, Sample, Status, Table, Unavailable, check_priorities

libpython.preload()

import reverb  # noqa: E402
import tensorflow as tf  # noqa: E402
from reverb import pybind, rate_limiters, selectors  # noqa: E402

_EXPERIENCE, _PARAMETERS, _EVENTS = "experience", "parameters", "events"
_STATUS_SECONDS = 1
_SEND_SECONDS = 60.0


def serve(table: Table, port: int, scratch: str) -> Any:
    """Starts a server, which lives until its `stop()`. `scratch` is an empty folder for Reverb alone."""
    with socket.socket() as probe:
        # Reverb would share a busy port without a word, and clients would split between the two servers.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise OSError(f"Port {port} is in use, so replay cannot listen on it.") from error
    if table.queue:
        sampler = selectors.Fifo()
    else:
        sampler = selectors.Uniform() if table.exponent is None else selectors.Prioritized(table.exponent)
    limiter = rate_limiters.RateLimiter(
        table.samples_per_insert, table.min_size, table.min_diff, table.max_diff
    )
    signature = tf.TensorSpec((table.item_bytes,), tf.uint8)
    oldest = selectors.Fifo
    tables = [
        reverb.Table(
            _EXPERIENCE, sampler, oldest(), table.size, limiter, int(table.queue), signature=signature
        ),
        reverb.Table(_PARAMETERS, selectors.Lifo(), oldest(), 1, rate_limiters.MinSize(1)),
        reverb.Table(_EVENTS, oldest(), oldest(), MAX_EVENTS, rate_limiters.MinSize(1), max_times_sampled=1),
    ]
    return reverb.Server(tables, port, reverb.checkpointers.DefaultCheckpointer(scratch))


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
        self._raw = pybind.Client(address)
        self._writer: Any = None

    def status(self) -> Status:
        try:
            tables = self._client.server_info(_STATUS_SECONDS)
        except reverb.errors.DeadlineExceededError as error:
            raise Unavailable(f"Replay at {self._address} does not answer.") from error
        experience = tables[_EXPERIENCE].rate_limiter_info
        return Status(
            inserted=experience.insert_stats.completed,
            sampled=experience.sample_stats.completed,
            published=tables[_PARAMETERS].rate_limiter_info.insert_stats.completed,
            events=tables[_EVENTS].current_size,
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
        self._client.mutate_priorities(
            _EXPERIENCE, dict(zip(keys.tolist(), priorities.tolist(), strict=True))
        )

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
        return self._raw.NewTrajectoryWriter(pybind.ConstantChunkerOptions(1, 1), False)

    def _take(self, table: str, count: int) -> list[Any]:
        sampler = self._raw.NewSampler(table, count, count)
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
