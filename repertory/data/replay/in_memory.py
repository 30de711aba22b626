"""The replay service in this process's memory. Its sampling is seeded, so runs are reproducible."""

import collections
import threading
import time
from pathlib import Path

import numpy as np

from repertory.data.replay import saved_replay
from repertory.data.replay.service import (
    MAX_EVENTS,
    HeldParams,
    Sample,
    Status,
    Table,
    check_priorities,
    without_payload,
)


class SumTree:
    """Draws indices in proportion to their weights, a whole batch at a time, in O(log n)."""

    def __init__(self, size: int) -> None:
        self._depth = (size - 1).bit_length()
        self._sums = np.zeros(2 << self._depth)

    def set(self, indices: np.ndarray, weights: np.ndarray) -> None:
        nodes = indices + (1 << self._depth)
        self._sums[nodes] = weights
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._sums[nodes] = self._sums[2 * nodes] + self._sums[2 * nodes + 1]

    def draw(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Maps uniform numbers in [0, 1) to indices, and returns those with their probabilities."""
        mass, nodes = uniform * self._sums[1], np.ones(len(uniform), np.int64)
        for _ in range(self._depth):
            left = self._sums[2 * nodes]
            # Rounding must never lead into an empty branch.
            right = (mass >= left) & (self._sums[2 * nodes + 1] > 0)
            mass, nodes = mass - left * right, 2 * nodes + right
        return nodes - (1 << self._depth), self._sums[nodes] / self._sums[1]


class MemoryServer:
    """A ring buffer of items, whose keys count up from zero.

    Any thread may call it. A writer that the rate limiter blocks waits for at most `wait_seconds` seconds.
    """

    def __init__(self, table: Table, seed: int, wait_seconds: float = 0.0) -> None:
        self._table, self._wait_seconds = table, wait_seconds
        self._items = np.empty((table.size, table.item_bytes), np.uint8)
        self._priorities = np.ones(table.size)
        self._writing = threading.Condition()
        self._count_changed = {name: threading.Condition() for name in ("inserted", "published")}
        self._tree = None if table.exponent is None else SumTree(table.size)
        self._random = np.random.default_rng(seed)
        self._inserted = self._sampled = self._published = 0
        self._message: tuple[bytes, HeldParams | None] = b"", None
        self._events: collections.deque[bytes] = collections.deque(maxlen=MAX_EVENTS)

    def status(self) -> Status:
        return Status(self._inserted, self._sampled, self._published, len(self._events))

    def wait_for_change(self, count: str, seen: int, timeout: float) -> None:
        """Waits until the status's count, "inserted" or "published", is no longer `seen`."""
        with self._count_changed[count]:
            self._count_changed[count].wait_for(lambda: getattr(self.status(), count) != seen, timeout)

    def offer(self, items: np.ndarray, priorities: np.ndarray) -> int:
        """Inserts as many of the items as the rate limiter allows, and returns how many that was."""
        table, deadline, taken = self._table, time.monotonic() + self._wait_seconds, 0
        with self._writing:
            while taken < len(items) and self._writing.wait_for(
                lambda: table.can_insert(self.status()), deadline - time.monotonic()
            ):
                count = table.inserts_allowed(self.status(), min(len(items) - taken, table.size))
                keys = np.arange(self._inserted, self._inserted + count)
                self._items[keys % table.size] = items[taken : taken + count]
                self._inserted, taken = self._inserted + count, taken + count
                self.update_priorities(keys, priorities[taken - count : taken])
                self._announce("inserted")
        return taken

    def _announce(self, count: str) -> None:
        with self._count_changed[count]:
            self._count_changed[count].notify_all()

    def sample(self, count: int) -> Sample:
        with self._writing:
            self._writing.notify_all()
            return self._sample(count)

    def _sample(self, count: int) -> Sample:
        table = self._table
        if not table.can_sample(self.status(), count):
            raise RuntimeError(f"The limiter does not allow {count} samples now.")
        held = min(self._inserted, table.size)
        oldest, probabilities = self._inserted - held, np.full(count, 1 / held)
        if table.queue:
            keys, probabilities = np.arange(self._sampled, self._sampled + count), np.ones(count)
        elif self._tree is None:
            keys = self._random.integers(oldest, self._inserted, count)
        else:
            places, probabilities = self._tree.draw(self._random.random(count))
            keys = oldest + (places - oldest) % table.size
        self._sampled += count
        return Sample(keys.astype(np.uint64), self._items[keys % table.size], probabilities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        check_priorities(priorities)
        if self._tree is not None:
            with self._writing:
                keys = keys.astype(np.int64)
                held = keys >= self._inserted - self._table.size
                self._priorities[keys[held] % self._table.size] = priorities[held]
                self._tree.set(keys[held] % self._table.size, priorities[held] ** self._table.exponent)

    def publish(self, message: bytes, held: HeldParams | None = None) -> None:
        """With `held` parameters, the message is only their header."""
        self._message = message, held
        self._published += 1
        self._announce("published")

    def latest(self) -> bytes:
        message, held = self._message
        return message + held.as_bytes() if held else message

    def latest_header(self) -> bytes:
        return without_payload(self._message[0])

    def held_params(self) -> HeldParams | None:
        return self._message[1]

    def post(self, event: bytes) -> None:
        self._events.append(event)

    def drain(self) -> list[bytes]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def save(self, folder: Path) -> None:
        """Saves the items a block at a time, while writers go on.

        If an item is evicted during the save, the item that replaced it is saved instead.
        """

        def read(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            with self._writing:
                return self._items[block], self._priorities[block]

        table, inserted = self._table, self._inserted
        places = np.arange(max(0, inserted - table.size), inserted) % table.size
        saved_replay.write(folder, places, table.item_bytes, read)


class MemoryClient:
    """A `service.Client` of a MemoryServer. It holds the items that the rate limiter has not admitted yet."""

    def __init__(self, server: MemoryServer) -> None:
        self._server, self._seen = server, Status(0, 0, 0, 0)
        self._pending: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque()
        self.sample, self.update_priorities, self.save = server.sample, server.update_priorities, server.save
        self.publish, self.latest, self.latest_header = server.publish, server.latest, server.latest_header
        self.post, self.drain = server.post, server.drain

    def status(self) -> Status:
        self._seen = self._server.status()
        return self._seen

    def wait_for_change(self, count: str, timeout: float) -> None:
        """Waits until "inserted" or "published" differs from the latest `status`, which saves polling it."""
        if not self._pending:  # Otherwise it is `flush` that has to wait.
            self._server.wait_for_change(count, getattr(self._seen, count), timeout)

    def insert(self, items: np.ndarray, priority: np.ndarray | float) -> None:
        check_priorities(priority)
        self._pending.append((items.copy(), np.full(len(items), priority)))
        self.flush(0)

    def close(self) -> None:
        self._pending.clear()

    def flush(self, timeout: float) -> bool:
        while self._pending:
            items, priorities = self._pending.popleft()
            taken = self._server.offer(items, priorities)
            if taken < len(items):
                self._pending.appendleft((items[taken:], priorities[taken:]))
                return False
        return True
