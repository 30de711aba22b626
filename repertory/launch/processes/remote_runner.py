"""`--inference learner`: an actor's side, which asks the learner's process for actions and needs no JAX."""

import dataclasses
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.core.chunk import Tree
from repertory.data.items import StepRows
from repertory.data.replay.service import ReplayRestarted
from repertory.launch.processes import shared_memory
from repertory.runtime import seeds
from repertory.runtime.nodes import Node

# After the handshake, a request and its answer are one byte each. The arrays are in shared memory.
REQUEST, LAST_REQUEST, ANSWER = b"?", b".", b"!"


class Place(NamedTuple):
    """Where an array lies in shared memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    def view(self, memory: Any) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


class RemoteRunner:
    """A `Runner` for one split of an actor's environments. It connects at the start of its first rollout.

    Of `stacked` frames it sends only the newest, since the server has the others.
    """

    def __init__(self, path: str, actor: int, split: int, rows: StepRows, seed: int, stacked: bool) -> None:
        self._path, self._identity, self.rows = path, (actor, split), rows
        self._keys, self._random = np.zeros((len(rows.step_type), 2), np.uint32), np.random.default_rng(seed)
        self._inputs = [
            self._keys,
            rows.step_type,
            *(each[:, :, -1] if stacked else each for each in rows.obs),
        ]
        self._channel: Any = None
        self._row = 0

    def begin_rollout(self, params: Tree, steps: float, progress: float, rank: np.ndarray) -> None:
        if self._channel is None:
            self._connect()
        self._context[:] = steps, progress, *rank
        self.draw_keys()

    def draw_keys(self) -> None:
        self._keys[...] = self._random.integers(2**32, size=self._keys.shape, dtype=np.uint32)

    def start(self, row: int, is_last: bool = False) -> None:
        self._row = row
        for shared, own in self._to_server:
            shared[...] = own[row]
        try:
            self._channel.socket.send(LAST_REQUEST if is_last else REQUEST)
        except ConnectionError as error:
            raise ReplayRestarted("The learner's process has gone.") from error

    def wait(self) -> None:
        with shared_memory.awaiting_learner():
            if not self._channel.socket.recv(1):
                raise ConnectionResetError
        for shared, own in self._from_server:
            own[self._row] = shared

    def disconnect(self) -> bool:
        connection, self._channel = self._channel, None
        if connection is not None:
            connection.close()
        return connection is not None

    def _connect(self) -> None:
        self._channel = shared_memory.Channel.to_learner(self._path)
        with shared_memory.awaiting_learner():
            self._channel.send((shared_memory.JOIN_INFERENCE, self._identity))
            places: list[Place] = self._channel.receive()
            _, descriptors, _, _ = socket.recv_fds(self._channel.socket, 1, 1)
            if not descriptors:
                raise ConnectionResetError
        memory = shared_memory.map_memory(descriptors[0])
        self._context, *shared = (place.view(memory) for place in places)
        pairs = list(zip(shared, [*self._inputs, *self.rows.outputs], strict=True))
        self._to_server, self._from_server = pairs[: len(self._inputs)], pairs[len(self._inputs) :]


@dataclasses.dataclass(frozen=True)
class RemoteRunners:
    """An `ActorSetup.make_runner` that can be sent to an actor.

    Attributes:
        path: the learner's socket.
        shapes: for each split, its StepRows with no rows in them.
        stacked: whether the observations are stacked frames.
    """

    path: str
    seed: int
    shapes: Sequence[StepRows]
    stacked: bool

    def __call__(self, node: Node, split: int, rows: int) -> RemoteRunner:
        seed = seeds.derive(self.seed, *node.seed_names, "split", split)
        own = self.shapes[split].with_room_for(rows)
        return RemoteRunner(self.path, node.number, split, own, seed, self.stacked)
