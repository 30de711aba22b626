"""Runs a policy on a batch of environments, with as little overhead for each step as possible.

For a small network, dispatching the jitted call takes longer than computing it. So the call's arguments are a
few flat, preallocated buffers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.acting import policy_step
from repertory.core.acting.tree_buffers import TreeBuffers
from repertory.core.agent import Context, Policy
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.compute import devices
from repertory.core.compute.background_compile import BackgroundCompile
from repertory.core.envs.batch import FIRST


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
        seen: how the StepInputs are laid out in buffers.
        chosen: how the StepOutputs are laid out in buffers.
        act: the step itself, which takes and returns flat lists of arrays.
    """

    def __init__(self, policy: Policy, params: Tree, shapes: Chunk, count: int, greedy: bool) -> None:
        """`shapes` gives each field's shape and dtype. Its leading dimension is ignored."""

        def batch(tree: Tree) -> Tree:
            return jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape[1:]), leaf.dtype), tree)

        self.inputs = TreeBuffers(
            StepInputs(batch(shapes.obs), np.zeros(count, np.int32), np.zeros(2, np.uint32))
        )

        def kept(action: Array, extras: Tree, carry: Tree) -> StepOutputs:
            """A greedy policy's steps are not stored, so its extras may differ, and are dropped."""
            return StepOutputs(action, (), ()) if greedy else StepOutputs(action, extras, carry)

        self.outputs = TreeBuffers(batch(kept(shapes.action, shapes.extras, shapes.carry)))
        self.blank_carry, memory = jax.tree.flatten(batch(shapes.carry))
        constants = jax.tree.structure((params, Context(greedy=greedy)))

        def act(fixed: list[Array], carry: list[Array], *buffers: Array) -> tuple[list[Array], list[Array]]:
            (params, context), seen = jax.tree.unflatten(constants, fixed), self.inputs.split(buffers)
            before, first = jax.tree.unflatten(memory, carry), seen.step_type == FIRST
            acted = policy_step.step(policy, params, before, seen.obs, first, context, seen.key)
            return self.outputs.join(kept(*acted[:3])), list(map(jnp.array, jax.tree.leaves(acted.carry)))

        def compile_first(*arguments: Tree) -> Any:
            self.act = BackgroundCompile(jax.jit(act), *arguments, small=2).ready()
            return self.act(*arguments)

        self.act = compile_first


class PolicyRunner:
    """Runs a policy step by step, and keeps its carry.

    The caller writes a row of `inputs`, calls `act`, and reads the same row of `outputs`.
    """

    def __init__(self, call: CompiledStep, rows: int, seed: int) -> None:
        inputs, outputs = call.inputs.buffers(rows), call.outputs.buffers(rows)
        self.inputs: StepInputs = call.inputs.split(inputs)
        self.outputs: StepOutputs = call.outputs.split(outputs)
        self._rows = list(zip(zip(*inputs, strict=True), zip(*outputs, strict=True), strict=True))
        self._call, self._carry = call, devices.on_host(call.blank_carry)
        self._given_params: Tree = object()
        self._random = np.random.default_rng(seed)

    def set_parameters(self, params: Tree, context: Context) -> None:
        """Sets the parameters and the context for the following steps."""
        if params is not self._given_params:
            self._given_params, self._params = params, devices.on_host(jax.tree.leaves(params))
        self._fixed = self._params + devices.on_host(jax.tree.leaves(context))

    def draw_keys(self) -> None:
        """Gives every row a new random key. Call it before each pass over the rows."""
        self.inputs.key[...] = self._random.integers(2**32, size=self.inputs.key.shape, dtype=np.uint32)

    def act(self, row: int) -> None:
        """Runs the policy on one row of `inputs`, and writes that row of `outputs`."""
        inputs, outputs = self._rows[row]
        results, self._carry = self._call.act(self._fixed, self._carry, *inputs)
        for output, result in zip(outputs, results):  # noqa: B905 (strict is slower)
            output[...] = result
