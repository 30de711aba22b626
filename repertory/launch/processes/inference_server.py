"""`--inference learner`: the server in the learner's process, which acts for all actors in one call."""

import collections
import contextlib
import functools
import os
import selectors
import socket
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from repertory.acting.policy_runner import flat_rows
from repertory.core.agent import Context
from repertory.core.chunk import Array, Tree
from repertory.data.replay.in_memory import MemoryServer
from repertory.job.experiment import Experiment
from repertory.launch.processes import shared_memory
from repertory.launch.processes.remote_runner import ANSWER, LAST_REQUEST, Place
from repertory.runtime import xla
from repertory.runtime.trees import where_rows
from repertory.runtime.xla import BackgroundCompile

_IDLE_SECONDS = 0.02  # How soon an idle server notices a new actor.


class AllActorsStep:
    """An actor's own step, mapped over all actors. It starts compiling at once, in the background.

    A call always has room for every actor, and each has its own key and Context. So an actor's result does
    not depend on which others were served with it, and a run in rounds stays reproducible.

    Attributes:
        arguments: the shapes of the arrays that a call reads: for each actor, its Context as
            `[steps, progress, *rank]`, and then its row of each of `step.inputs`' buffers.
        results: the shapes of the arrays that a call returns, which are `step.outputs`' buffers.
    """

    def __init__(self, experiment: Experiment, count: int, device: Any) -> None:
        """Each actor asks for `count` environments at a time."""
        actors, params = experiment.plan.actors, experiment.params.shapes
        self.step = step = experiment.compiled_step(count, False, keeps_frames=experiment.env.stacked)
        self.arguments = [np.zeros((actors, 2 + count), np.float32), *step.inputs.buffers(actors)]
        self.results = step.outputs.buffers(actors)

        def act(params: Tree, carry: list[Array], asking: Array, *arguments: Array) -> Any:
            def one(carry: list[Array], numbers: Array, *buffers: Array) -> Any:
                context = Context(steps=numbers[0], progress=numbers[1], rank=numbers[2:])
                return step.trace(params, context, carry, buffers)

            results, after = jax.vmap(one)(carry, *arguments)
            return results, where_rows(asking, after, carry)

        shapes = params, self.blank_carry(), np.zeros(actors, bool), *self.arguments
        where = jax.device_put(0, device).sharding
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where), shapes
        )
        jitted = jax.jit(act, compiler_options=xla.repeatable(experiment.deterministic))
        self._compiled = BackgroundCompile(jitted, *shapes, small=2 if device.platform == "cpu" else None)

    def blank_carry(self) -> list[Array]:
        actors = len(self.arguments[0])
        return [np.zeros((actors, *leaf.shape), leaf.dtype) for leaf in self.step.blank_carry]

    def wait_until_compiled(self) -> None:
        self._compiled.ready()

    def __call__(
        self, params: Tree, carry: list[Array], asking: np.ndarray, arguments: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[Array]]:
        """The results on the host, and the new carry, which stays on the device.

        Actors that are not `asking` keep their carry, and their results mean nothing.
        """
        results, carry = self._compiled.ready()(params, carry, asking, *arguments)
        return list(map(np.asarray, results)), carry


class _Batch:
    """The requests for one split of every actor's environments. Their arrays are in shared memory.

    A batch is served once every actor that is in the middle of a rollout has asked. It waits for a slow actor
    only as long as its previous call took, since a second call would then have been cheaper.

    Attributes:
        connections: each actor's socket, by its number.
    """

    def __init__(self, step: AllActorsStep) -> None:
        self._step, shapes = step, [*step.arguments, *step.results]
        *starts, size = np.cumsum([0, *(shared_memory.aligned(each.nbytes) for each in shapes)]).tolist()
        self.descriptor = shared_memory.new_memory(size)
        self._memory = np.frombuffer(shared_memory.map_memory(os.dup(self.descriptor)), np.uint8)
        arrays = [
            Place(each.shape, each.dtype, start).view(self._memory)
            for each, start in zip(shapes, starts, strict=True)
        ]
        self._arguments, self._results = arrays[: len(step.arguments)], arrays[len(step.arguments) :]
        self._carry = step.blank_carry()
        self.connections: dict[int, socket.socket] = {}
        self._asking: set[int] = set()
        self._in_rollout: set[int] = set()
        self._due = self._call_seconds = 0.0

    def places(self, actor: int) -> list[Place]:
        """Where an actor's arrays lie in the shared memory, in the order that `RemoteRunner` expects."""
        contexts, *buffers = self._arguments
        inputs, outputs = self._step.step.inputs.split(buffers), self._step.step.outputs.split(self._results)
        rows = flat_rows(inputs, outputs)
        arrays = [each[actor] for each in (contexts, inputs.key, rows.step_type, *rows.obs, *rows.outputs)]
        base = self._memory.ctypes.data
        return [Place(each.shape, each.dtype, each.ctypes.data - base if each.size else 0) for each in arrays]

    def hear(self, actor: int, is_last: bool) -> None:
        if not self._asking:
            self._due = time.monotonic() + self._call_seconds
        self._asking.add(actor)
        (self._in_rollout.discard if is_last else self._in_rollout.add)(actor)

    def forget(self, actor: int) -> None:
        self._asking.discard(actor)
        self._in_rollout.discard(actor)
        self.connections.pop(actor).close()

    def seconds_until_due(self) -> float:
        if not self._asking:
            return _IDLE_SECONDS
        return 0.0 if self._in_rollout <= self._asking else max(0.0, self._due - time.monotonic())

    def serve(self, params: Tree) -> None:
        began, asking = time.monotonic(), np.zeros(len(self._arguments[0]), bool)
        asking[list(self._asking)] = True
        results, self._carry = self._step(params, self._carry, asking, self._arguments)
        for shared, result in zip(self._results, results, strict=True):
            shared[asking] = result[asking]  # The other actors may still be reading their previous answers.
        while self._asking:
            with contextlib.suppress(ConnectionError):  # Its end shows when its socket is next read.
                self.connections[self._asking.pop()].send(ANSWER)
        self._call_seconds = time.monotonic() - began


class InferenceServer:
    """Acts with the latest published parameters. Those, and every environment's memory, stay on the device.

    It takes the machine's last device. With `--devices` below their number, that is one that the updates
    leave free.
    """

    def __init__(self, experiment: Experiment, splits: Sequence[int], replay: MemoryServer) -> None:
        self._device, self._replay = jax.local_devices()[-1], replay
        self._structure = jax.tree.structure(experiment.params.shapes)
        self._steps = {count: AllActorsStep(experiment, count, self._device) for count in set(splits)}
        self._batches = [_Batch(self._steps[count]) for count in splits]
        self._arrivals: collections.deque[Any] = collections.deque()
        self._selector = selectors.DefaultSelector()

    def wait_until_compiled(self) -> None:
        for step in self._steps.values():
            step.wait_until_compiled()

    def admit(self, connection: shared_memory.Channel, actor: int, split: int) -> None:
        """Gives an actor its places in the shared memory. Any thread may call it."""
        batch = self._batches[split]
        connection.send(batch.places(actor))
        socket.send_fds(connection.socket, [ANSWER], [batch.descriptor])
        self._arrivals.append(functools.partial(self._register, batch, actor, connection.socket))

    def run(self) -> None:
        """Serves for as long as the process lives."""
        while self._replay.held_params() is None:
            time.sleep(_IDLE_SECONDS)
        held = params = None
        while True:
            while self._arrivals:
                self._arrivals.popleft()()
            self._read_requests(min(batch.seconds_until_due() for batch in self._batches))
            for batch in self._batches:
                if batch.seconds_until_due() == 0:
                    if (latest := self._replay.held_params()) and latest is not held:
                        held, params = latest, self._own_params(latest.tree)
                    batch.serve(params)

    def _own_params(self, tree: Tree) -> Tree:
        """The learner's tree is from another trace, and its structure may hold objects that `init` made."""
        return jax.tree.unflatten(self._structure, jax.device_put(jax.tree.leaves(tree), self._device))

    def _register(self, batch: _Batch, actor: int, connection: socket.socket) -> None:
        if actor in batch.connections:  # The actor has been restarted, and its old end has not been read yet.
            self._drop(batch, actor)
        batch.connections[actor] = connection
        self._selector.register(connection, selectors.EVENT_READ, (batch, actor))

    def _drop(self, batch: _Batch, actor: int) -> None:
        self._selector.unregister(batch.connections[actor])
        batch.forget(actor)

    def _read_requests(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            (batch, actor), request = key.data, b""
            with contextlib.suppress(ConnectionError):
                request = batch.connections[actor].recv(1)
            if request:
                batch.hear(actor, request == LAST_REQUEST)
            else:
                self._drop(batch, actor)
