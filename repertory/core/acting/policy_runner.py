"""A policy at work on a batch of environments. For a small network, the call costs more than the sums."""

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


class Seen(NamedTuple):
    """What a step takes."""

    obs: Tree
    step_type: Array
    key: Array


class Chosen(NamedTuple):
    """What a step gives. `carry` is the memory that the policy had before it."""

    action: Array
    extras: Tree
    carry: Tree


class Call:
    """`policy_step.step` for `count` environments, on flat lists of arrays. Runners share one."""

    def __init__(self, policy: Policy, params: Tree, shapes: Chunk, count: int, greedy: bool) -> None:
        """`shapes` may have any leading size."""

        def batch(tree: Tree) -> Tree:
            return jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape[1:]), leaf.dtype), tree)

        self.seen = TreeBuffers(Seen(batch(shapes.obs), np.zeros(count, np.int32), np.zeros(2, np.uint32)))

        def kept(action: Array, extras: Tree, carry: Tree) -> Chosen:
            """A greedy policy's steps are not stored, so it may give other extras."""
            return Chosen(action, (), ()) if greedy else Chosen(action, extras, carry)

        self.chosen = TreeBuffers(batch(kept(shapes.action, shapes.extras, shapes.carry)))
        self.blank_carry, memory = jax.tree.flatten(batch(shapes.carry))
        constants = jax.tree.structure((params, Context(greedy=greedy)))

        def act(fixed: list[Array], carry: list[Array], *buffers: Array) -> tuple[list[Array], list[Array]]:
            (params, context), seen = jax.tree.unflatten(constants, fixed), self.seen.split(buffers)
            before, first = jax.tree.unflatten(memory, carry), seen.step_type == FIRST
            acted = policy_step.step(policy, params, before, seen.obs, first, context, seen.key)
            return self.chosen.join(kept(*acted[:3])), list(map(jnp.array, jax.tree.leaves(acted.carry)))

        def compile_first(*arguments: Tree) -> Any:
            self.act = BackgroundCompile(jax.jit(act), *arguments, small=2).ready()
            return self.act(*arguments)

        self.act = compile_first


class PolicyRunner:
    """The caller writes a row of `seen`, calls `act`, and reads that row of `chosen`."""

    def __init__(self, call: Call, rows: int, seed: int) -> None:
        inputs, outputs = call.seen.buffers(rows), call.chosen.buffers(rows)
        self.seen: Seen = call.seen.split(inputs)
        self.chosen: Chosen = call.chosen.split(outputs)
        self._rows = list(zip(zip(*inputs, strict=True), zip(*outputs, strict=True), strict=True))
        self._call, self._carry = call, devices.on_host(call.blank_carry)
        self._source: Tree = object()
        self._random = np.random.default_rng(seed)

    def follow(self, params: Tree, context: Context) -> None:
        """For the steps to come."""
        if params is not self._source:
            self._source, self._params = params, devices.on_host(jax.tree.leaves(params))
        self._fixed = self._params + devices.on_host(jax.tree.leaves(context))

    def draw_keys(self) -> None:
        """Before each pass over the rows."""
        self.seen.key[...] = self._random.integers(2**32, size=self.seen.key.shape, dtype=np.uint32)

    def act(self, row: int) -> None:
        inputs, outputs = self._rows[row]
        results, self._carry = self._call.act(self._fixed, self._carry, *inputs)
        for output, result in zip(outputs, results):  # noqa: B905 (strict is slower)
            output[...] = result
