"""The replay service's interface, and the parameters and events that it carries beside experience."""

import bisect
import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from repertory.core.chunk import Array, Tree


def encode_message(header: Mapping[str, Any], payload: bytes = b"") -> bytes:
    return json.dumps(header).encode() + b"\n" + payload


def decode_message(message: bytes) -> tuple[dict[str, Any], bytes]:
    header, _, payload = message.partition(b"\n")
    return json.loads(header), payload


def without_payload(message: bytes) -> bytes:
    return message[: message.index(b"\n") + 1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParameterHeader:
    """The header that the learner publishes in front of its parameters. The field names are JSON keys.

    Attributes:
        updates: the number of updates that produced these parameters, which is their version.
        env_steps: the environment steps that actors have reported.
        inserted: a count of inserted items whose steps are all included in `env_steps`.
        priority: the priority that actors give to new items.
        leases: in a synchronous round, the id of the actor assigned to each group of slots.
        finished: whether these are the run's final parameters.
        env_changes: a curriculum's changes to the actors' environments so far, from `changes.encode`.
    """

    updates: int
    env_steps: int
    inserted: int
    priority: float
    leases: list[str]
    finished: bool
    env_changes: str = ""

    def steps_at_most(self, inserted: int, rows_per_item: int) -> int:
        """An upper bound on the run's steps at the time when the table has received `inserted` items."""
        return self.env_steps + max(0, inserted - self.inserted) * rows_per_item


class HeldParams(NamedTuple):
    """Published parameters that stay on the learner's device, and become bytes only if a node asks."""

    tree: Tree
    as_bytes: Callable[[], bytes]


_FLOOR = 1e-4
_DECAY = 0.9


def importance_weights(probabilities: Array, exponent: float, progress: Array) -> Array:
    """(N P)^-beta, divided by the batch's largest. Beta rises from `exponent` to 1 over the run."""
    return (probabilities / probabilities.min()) ** -(exponent + (1 - exponent) * progress)


class PriorityScale(NamedTuple):
    """Keeps new items' priorities on the same scale as the others', however large the task's errors are.

    Warm-up items are inserted with priority 1, before any error is known. So errors are measured in units of
    the first batch's largest error. Later items are inserted with the largest recent priority.
    """

    unit: Array = 0.0
    for_new_items: Array = 1.0

    def after(self, errors: Array) -> tuple[Array, "PriorityScale"]:
        """Turns a batch's errors into priorities, and gives the scale that follows from them."""
        xp = np if isinstance(errors, np.ndarray) else errors.__array_namespace__()
        unit = xp.where(self.unit > 0, self.unit, errors.max())
        priorities = errors / xp.where(unit > 0, unit, 1) + _FLOOR
        return priorities, PriorityScale(unit, xp.maximum(_DECAY * self.for_new_items, priorities.max()))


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

    def batches_allowed(self, status: Status, count: int) -> int:
        """How often in a row `can_sample` would be true."""
        room = status.inserted * self.samples_per_insert - status.sampled - self.min_diff
        return max(1, int(room // count)) if self.can_sample(status, count) else 0

    def can_insert(self, status: Status) -> bool:
        return (status.inserted + 1) * self.samples_per_insert - status.sampled <= self.max_diff

    def inserts_allowed(self, status: Status, most: int) -> int:
        """How often in a row, up to `most`, `can_insert` would be true."""

        def is_refused(more: int) -> bool:
            return not self.can_insert(status._replace(inserted=status.inserted + more))

        return bisect.bisect_left(range(most), True, key=is_refused) if is_refused(most - 1) else most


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

    def latest_header(self) -> bytes:
        """The same message, without its parameters."""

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


class Subscriber:
    """Holds the learner's latest header and parameters. `header` is None until the learner has published."""

    def __init__(self, client: Client, decode: Callable[[bytes], Tree] | None) -> None:
        """With no way to `decode` them, it fetches no parameters."""
        self._client, self._decode = client, decode
        self._published = 0
        self._params: Tree = None
        self.header: ParameterHeader | None = None
        self.payload = b""

    def refresh(self) -> Status:
        """Fetches the published message if it has changed, and returns the service's status."""
        status = self._client.status()
        if status.published != self._published:
            message = self._client.latest() if self._decode else self._client.latest_header()
            fields, self.payload = decode_message(message)
            self.header, self._params = ParameterHeader(**fields), None
            self._published = status.published  # This comes last, so that a failed fetch is tried again.
        return status

    @property
    def params(self) -> Tree:
        """The latest parameters as a tree, decoded on first use."""
        if self._params is None and self._decode:
            self._params = self._decode(self.payload)
        return self._params
