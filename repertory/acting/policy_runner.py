"""Runs a policy on a batch of environments, with as little overhead for each step as possible.

For a small network, dispatching the jitted call takes longer than computing it. So the call's arguments are a
few flat, preallocated buffers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.acting import policy_step
from repertory.core.agent import Context, Policy
from repertory.core.chunk import Array, Chunk, Tree
from repertory.data.items import StepRows
from repertory.envs.batch import FIRST, PAUSED
from repertory.runtime import devices
from repertory.runtime.trees import where_rows
from repertory.runtime.xla import BackgroundCompile


class TreeBuffers:
    """The first buffer holds all 32-bit leaves. Any other leaf, such as an image, has its own buffer."""

    def __init__(self, shapes: Tree) -> None:
        self._leaves, self._structure = jax.tree.flatten(shapes)
        self._places: list[slice | int] = []
        self._words, self._apart = 0, []
        for leaf in self._leaves:
            if leaf.dtype.itemsize == 4:
                self._places.append(slice(self._words, self._words + math.prod(leaf.shape)))
                self._words += math.prod(leaf.shape)
            else:
                self._apart.append(leaf)
                self._places.append(len(self._apart))

    def buffers(self, rows: int) -> list[np.ndarray]:
        """Allocates buffers that hold one tree in each of `rows` rows."""
        words = np.zeros((rows, self._words), np.uint32)
        return [words, *(np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self._apart)]

    def split(self, buffers: Sequence[Array]) -> Tree:
        """Rebuilds the tree from one row of each buffer, or from all rows. NumPy buffers give views."""
        words = buffers[0]
        leaves = [
            words[..., place].view(leaf.dtype).reshape(words.shape[:-1] + leaf.shape)
            if isinstance(place, slice)
            else buffers[place]
            for leaf, place in zip(self._leaves, self._places, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def join(self, tree: Tree) -> list[Array]:
        """The inverse of `split`, for one row and under jit."""
        words, apart = [jnp.zeros(0, jnp.uint32)], []
        for value, leaf in zip(jax.tree.leaves(tree), self._leaves, strict=True):
            value = jnp.broadcast_to(value, leaf.shape).astype(leaf.dtype)
            if leaf.dtype.itemsize == 4:
                words.append(value.ravel().view(jnp.uint32))
            else:
                apart.append(value)
        return [jnp.concatenate(words), *apart]


class StepInputs(NamedTuple):
    """The inputs of one policy step."""

    obs: Tree
    step_type: Array
    key: Array


class StepOutputs(NamedTuple):
    """The outputs of one policy step. `carry` is the memory that the policy had before the step."""

    action: Array
    extras: Tree
    carry: Tree


class CompiledStep:
    """`policy_step.step` for `count` environments, compiled on first use and shared by runners.

    Attributes:
        inputs: how the StepInputs are laid out in buffers.
        outputs: how the StepOutputs are laid out in buffers.
        act: the compiled step, which takes and returns flat lists of arrays.
    """

    def __init__(
        self,
        policy: Policy,
        params: Tree,
        shapes: Chunk,
        count: int,
        greedy: bool,
        keeps_frames: bool = False,
    ) -> None:
        """`shapes` gives each field's shape and dtype. Its leading dimension is ignored.

        With `keeps_frames`, the input is only the newest of a stack of frames, and the carry has the stack.
        """

        def batch(tree: Tree) -> Tree:
            return jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape[1:]), leaf.dtype), tree)

        obs, self._keeps_frames = batch(shapes.obs), keeps_frames
        self.inputs = TreeBuffers(
            StepInputs(obs[:, -1] if keeps_frames else obs, np.zeros(count, np.int32), np.zeros(2, np.uint32))
        )

        def kept(action: Array, extras: Tree, carry: Tree) -> StepOutputs:
            """A greedy policy's steps are not stored, so its extras may differ, and are dropped."""
            return StepOutputs(action, (), ()) if greedy else StepOutputs(action, extras, carry)

        self.outputs = TreeBuffers(batch(kept(shapes.action, shapes.extras, shapes.carry)))
        self.blank_carry, self._memory = jax.tree.flatten(
            (batch(shapes.carry), obs if keeps_frames else None)
        )
        self._policy, self._kept = policy, kept
        constants = jax.tree.structure((params, Context(greedy=greedy)))

        def act(fixed: list[Array], carry: list[Array], *buffers: Array) -> tuple[list[Array], list[Array]]:
            params, context = jax.tree.unflatten(constants, fixed)
            return self.trace(params, context, carry, buffers)

        def compile_first(*arguments: Tree) -> Any:
            self.act = BackgroundCompile(jax.jit(act), *arguments, small=2).ready()
            return self.act(*arguments)

        self.act = compile_first

    def blank_rows(self) -> StepRows:
        """The step's inputs and outputs, with no rows in them."""
        inputs, outputs = (each.split(each.buffers(1)) for each in (self.inputs, self.outputs))
        return flat_rows(inputs, outputs).with_room_for(0)

    def trace(
        self, params: Tree, context: Context, carry: list[Array], buffers: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The step before it is compiled. It returns the buffers of the outputs, and the new carry."""
        (obs, step_type, key), (before, stack) = (
            self.inputs.split(buffers),
            jax.tree.unflatten(self._memory, carry),
        )
        first = step_type == FIRST
        if self._keeps_frames:  # An episode's first stack repeats its first frame.
            obs = stack = jnp.concatenate([where_rows(first, obs[:, None], stack[:, 1:]), obs[:, None]], 1)
        acted = policy_step.step(self._policy, params, before, obs, first, context, key)
        after = where_rows(step_type == PAUSED, carry, jax.tree.leaves((acted.carry, stack)))
        return self.outputs.join(self._kept(*acted[:3])), after


def flat_rows(inputs: StepInputs, outputs: StepOutputs) -> StepRows:
    """The same arrays, as an actor's loop takes them."""
    leaves = jax.tree.leaves
    return StepRows(
        leaves(inputs.obs), inputs.step_type, outputs.action, leaves(outputs.extras), leaves(outputs.carry)
    )


class PolicyRunner:
    """A `Runner` whose policy runs in the caller's thread, on the CPU."""

    def __init__(self, call: CompiledStep, rows: int, seed: int) -> None:
        inputs, outputs = call.inputs.buffers(rows), call.outputs.buffers(rows)
        self.inputs: StepInputs = call.inputs.split(inputs)
        self.outputs: StepOutputs = call.outputs.split(outputs)
        self.rows = flat_rows(self.inputs, self.outputs)
        self._rows = list(zip(zip(*inputs, strict=True), zip(*outputs, strict=True), strict=True))
        self._call, self._carry = call, devices.on_host(call.blank_carry)
        self._given_params: Tree = object()
        self._random = np.random.default_rng(seed)

    def set_parameters(self, params: Tree, context: Context) -> None:
        """Sets the parameters and the context for the following steps."""
        if params is not self._given_params:
            self._given_params, self._params = params, devices.on_host(jax.tree.leaves(params))
        self._fixed = self._params + devices.on_host(jax.tree.leaves(context))

    def begin_rollout(self, params: Tree, steps: float, progress: float, rank: np.ndarray) -> None:
        self.set_parameters(
            params, Context(steps=np.float32(steps), progress=np.float32(progress), rank=rank)
        )
        self.draw_keys()

    def draw_keys(self) -> None:
        """Gives every row a new random key. Call it before each pass over the rows."""
        self.inputs.key[...] = self._random.integers(2**32, size=self.inputs.key.shape, dtype=np.uint32)

    def start(self, row: int, is_last: bool = False) -> None:
        inputs, outputs = self._rows[row]
        results, self._carry = self._call.act(self._fixed, self._carry, *inputs)
        for output, result in zip(outputs, results):  # noqa: B905 (strict is slower)
            output[...] = result

    def wait(self) -> None:
        """`start` has done the work already."""

    def disconnect(self) -> bool:
        return False
