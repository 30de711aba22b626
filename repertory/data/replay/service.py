"""The interface of the replay service. It carries experience, parameters and events, all as opaque bytes."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

MAX_EVENTS = 4096


class Status(NamedTuple):
    """How many items have been inserted and sampled, messages published, and events are now waiting."""

    inserted: int
    sampled: int
    published: int
    events: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The settings of the experience table.

    Its rate limiter works as Reverb's does: it bounds the difference `inserted * samples_per_insert -
    sampled`.

    Attributes:
        item_bytes: the size of every item.
        size: how many items are kept. The oldest are evicted first.
        queue: whether items are sampled in order, once each. Otherwise they are sampled at random, and stay.
        exponent: items are sampled in proportion to their priority to this power. None samples uniformly.
        min_size: how many items are needed before sampling starts.
        samples_per_insert: how many samples each inserted item allows.
        min_diff: sampling waits if it would take the difference below this.
        max_diff: inserting waits if it would take the difference above this.
    """

    item_bytes: int
    size: int
    queue: bool = False
    exponent: float | None = None
    min_size: int = 1
    samples_per_insert: float = 1.0
    min_diff: float
    max_diff: float

    def restoring(self, items: int) -> "Table":
        """Shifts the limits for `items` from a checkpoint, which count as warm-up and allow no samples."""
        shift = self.samples_per_insert * max(0, items - self.min_size)
        return dataclasses.replace(self, min_diff=self.min_diff + shift, max_diff=self.max_diff + shift)

    def can_sample(self, status: Status, count: int) -> bool:
        diff = status.inserted * self.samples_per_insert - status.sampled - count
        return status.inserted >= self.min_size and diff >= self.min_diff

    def can_insert(self, status: Status) -> bool:
        return (status.inserted + 1) * self.samples_per_insert - status.sampled <= self.max_diff


class Sample(NamedTuple):
    """[n] uint64 keys, [n, item_bytes] uint8 items, and the [n] probabilities of drawing them."""

    keys: np.ndarray
    items: np.ndarray
    probabilities: np.ndarray


class Unavailable(ConnectionError):
    """The service did not answer in time. Try again."""


class ReplayRestarted(Unavailable):
    """The service has restarted and lost its contents. Make a new client."""


class Client(Protocol):
    """One node's connection to the replay service. Nothing that it sends reaches a restarted service.

    Only the learner samples items and drains events. So whatever `status` shows as available stays available
    to the learner.
    """

    def status(self) -> Status:
        """Returns the service's counts. Raises Unavailable instead of waiting long."""

    def insert(self, items: np.ndarray, priority: np.ndarray | float) -> None:
        """Starts writing [n, item_bytes] items, and never waits. Flush before inserting more."""

    def flush(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds. Returns whether all of this client's items have been admitted."""

    def sample(self, count: int) -> Sample:
        """Draws exactly `count` items. Call it only when `Table.can_sample` says so."""

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Sets items' priorities. Keys of items that have been evicted are ignored."""

    def publish(self, message: bytes) -> None:
        """Replaces the one published message."""

    def latest(self) -> bytes:
        """The published message. Call it only once there is one."""

    def post(self, event: bytes) -> None:
        """Adds an event. Beyond MAX_EVENTS the oldest is dropped, so a writer never waits for the reader."""

    def drain(self) -> list[bytes]:
        """Takes the waiting events, oldest first."""

    def save(self, folder: Path) -> None:
        """Writes the experience into a new folder, for `saved_replay`. Any thread may call it."""

    def close(self) -> None:
        """Drops whatever has not been flushed."""


def check_priorities(priorities: np.ndarray | float) -> None:
    """Refuses NaN, which hangs a prioritised Reverb table permanently, and zero, which is never sampled."""
    if not np.all(np.isfinite(priorities) & (np.asarray(priorities) > 0)):
        raise ValueError("Priorities must be finite and above zero.")
