"""The one service that nodes talk to. It moves opaque bytes: experience, parameters and events."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

MAX_EVENTS = 4096


class Status(NamedTuple):
    """Running totals of items, and of published messages, and the events now waiting."""

    inserted: int
    sampled: int
    published: int
    events: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The experience table. Its limiter is Reverb's, on `inserted * samples_per_insert - sampled`.

    Attributes:
        item_bytes: the size of every item.
        size: items kept. The oldest give way.
        queue: items leave in order, once each. Otherwise they are drawn at random and stay.
        exponent: draw in proportion to priority to this power. None draws uniformly.
        min_size: items needed before any is drawn.
        samples_per_insert: draws that each item pays for.
        min_diff: drawing waits rather than take the difference below this.
        max_diff: inserting waits rather than take it above this.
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
        """With room for items from a checkpoint. They count as a warm-up, and pay for no draws."""
        paid = self.samples_per_insert * max(0, items - self.min_size)
        return dataclasses.replace(self, min_diff=self.min_diff + paid, max_diff=self.max_diff + paid)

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


class Replaced(Unavailable):
    """The service has started again, and has none of what it held. Connect afresh."""


class Client(Protocol):
    """One node's connection to one start of the service. Nothing that it sends reaches a later start.

    Only the learner samples and drains, so what `status` promises it stays true.
    """

    def status(self) -> Status:
        """Raises Unavailable rather than wait for long."""

    def insert(self, items: np.ndarray, priority: np.ndarray | float) -> None:
        """Starts writing [n, item_bytes] items, and never waits. Flush before inserting more."""

    def flush(self, timeout: float) -> bool:
        """Whether the limiter has let in all that this client inserted, waiting at most so many seconds."""

    def sample(self, count: int) -> Sample:
        """Draws exactly `count` items. Call it only when `Table.can_sample` says so."""

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Keys of items that have since been evicted are ignored."""

    def publish(self, message: bytes) -> None:
        """Replaces the one published message."""

    def latest(self) -> bytes:
        """The published message. Call it only once there is one."""

    def post(self, event: bytes) -> None:
        """Adds an event. Beyond MAX_EVENTS the oldest gives way, so a writer never waits for the reader."""

    def drain(self) -> list[bytes]:
        """Takes the waiting events, oldest first."""

    def save(self, folder: Path) -> None:
        """Writes the experience into a new folder, for `saved_replay`. Any thread may call it."""

    def close(self) -> None:
        """Drops whatever has not been flushed."""


def check_priorities(priorities: np.ndarray | float) -> None:
    """One NaN would hang a prioritised Reverb table for good, and an item of priority zero is never drawn."""
    if not np.all(np.isfinite(priorities) & (np.asarray(priorities) > 0)):
        raise ValueError("Priorities must be finite and above zero.")
