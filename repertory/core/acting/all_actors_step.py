"""The policy's step for one split of every actor's environments, as one call on the learner's device."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from repertory.acting.policy_runner import CompiledStep
from repertory.core.agent import Context
from repertory.core.chunk import Array, Tree
from repertory.core.selection import where_rows
from repertory.runtime.xla import BackgroundCompile


class AllActorsStep:
    """An actor's own step, mapped over all actors. It starts compiling at once, in the background.

    A call always has room for every actor, and each has its own key and Context. So an actor's result does
    not depend on which others were served with it, and a run in rounds stays reproducible.

    Attributes:
        arguments: the shapes of the arrays that a call reads: for each actor, its Context as
            `[steps, progress, *rank]`, and then its row of each of `step.inputs`' buffers.
        results: the shapes of the arrays that a call returns, which are `step.outputs`' buffers.
    """

    def __init__(self, step: CompiledStep, params: Tree, actors: int, count: int, device: Any) -> None:
        """`step` is for `count` environments, and `params` gives the parameters' shapes."""
        self.step = step
        self.arguments = [np.zeros((actors, 2 + count), np.float32), *step.inputs.buffers(actors)]
        self.results = step.outputs.buffers(actors)

        def act(params: Tree, carry: list[Array], asking: Array, *arguments: Array) -> Any:
            def one(carry: list[Array], numbers: Array, *buffers: Array) -> Any:
                context = Context(steps=numbers[0], progress=numbers[1], rank=numbers[2:])
                return step.trace(params, context, carry, buffers)

            results, after = jax.vmap(one)(carry, *arguments)
            return results, where_rows(asking, after, carry)

        shapes = params, self.blank_carry(), np.zeros(actors, bool), *self.arguments
        where = jax.sharding.SingleDeviceSharding(device)
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where), shapes
        )
        self._compiled = BackgroundCompile(
            jax.jit(act), *shapes, small=2 if device.platform == "cpu" else None
        )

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
        return jax.device_get(results), carry
