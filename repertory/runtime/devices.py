"""The learner's devices, among which batches are split, and the threads that XLA may use in each node.

The update is written for whole arrays, and XLA partitions it. So no agent mentions a device, and a mean or a
normalisation always covers the whole batch.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.runtime import machine, xla

_DISPATCH = "jax_cpu_enable_async_dispatch"
_MESH: contextvars.ContextVar[Any] = contextvars.ContextVar("mesh", default=None)


def precision_environment() -> dict[str, str]:
    """A script may have turned 64 bits on, and every other process must trace the same dtypes."""
    return {"JAX_ENABLE_X64": "1"} if jax.config.jax_enable_x64 else {}  # type: ignore[attr-defined]


def thread_environment(role: str, is_small: bool, here: bool = True) -> dict[str, str]:
    """Environment variables for a node, on this machine if `here`. Only the learner sees an accelerator."""
    x64 = precision_environment()
    if role != "learner":
        return {**x64, **_threads(1, "NPROC", "OMP_NUM_THREADS"), "JAX_PLATFORMS": "cpu"}
    if is_small:
        return {**x64, **_threads(1, "NPROC")}
    return {**x64, **_threads(machine.usable_cores(), "NPROC")} if here else x64  # XLA ignores a CPU quota.


def call_directly() -> None:
    """Makes JAX run CPU computations in the calling thread.

    For a small policy, handing a call to another thread takes longer than computing it. This must be called
    before JAX opens its devices, and JAX has no environment variable for it.
    """
    jax.config.update(_DISPATCH, False)


def fit_inline(is_small: bool) -> None:
    """If JAX's asynchronous CPU dispatch is off, permanently gives this process a learner's threads."""
    if not jax.config.read(_DISPATCH):
        os.environ.update(thread_environment("learner", is_small))


def _threads(count: int, *names: str) -> dict[str, str]:
    """Each variable with the value `count`, or with the user's own value if it has one."""
    return {name: os.environ.get(name, str(count)) for name in names}


def check_batches(batches: Mapping[str, int], count: int) -> None:
    """Raises UsageError unless every source's batch size is a multiple of `count` devices."""
    for name, batch in batches.items():
        if batch % count:
            raise UsageError(
                f"The batch of {batch} from {name!r} does not divide among {count} devices. "
                f"Make it a multiple of {count}, or use fewer with --devices."
            )


@functools.lru_cache(maxsize=1)
def _host_transfer(device: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        device = jax.local_devices(backend="cpu")[0]
    return jax.jit(
        lambda tree: jax.tree.map(jnp.asarray, tree), out_shardings=jax.device_put(0, device).sharding
    )


def on_host(tree: Tree) -> Tree:
    """Moves a tree to the CPU, where policies act even if the process's learner has an accelerator.

    It uses a jitted identity function, which transfers small arrays many times faster than `device_put`.
    """
    return _host_transfer(jax.local_devices()[0])(tree)


def split(batch: Tree) -> Tree:
    """Shards a batch that was built inside an update, such as a minibatch, if it divides evenly."""
    mesh = _MESH.get()
    if mesh is None or len(jax.tree.leaves(batch)[0]) % mesh.size:
        return batch
    return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh, PartitionSpec("batch")))


class Devices:
    """The first `count` local devices, or all of them."""

    def __init__(self, count: int | None, batches: Mapping[str, int], deterministic: bool = False) -> None:
        self._options = xla.repeatable(deterministic)
        found = jax.local_devices()
        if count is not None and count > len(found):
            raise UsageError(f"devices is {count}, and the learner has {len(found)} ({found[0].platform}).")
        self.used = found[:count]
        check_batches(batches, len(self.used))
        self._mesh = Mesh(np.array(self.used), ("batch",)) if len(self.used) > 1 else None

    def __str__(self) -> str:
        return f"{len(self.used)} x {self.used[0].device_kind}"

    @property
    def memory_bytes(self) -> int | None:
        """How much memory JAX may use on each one, or None for the CPU."""
        return (self.used[0].memory_stats() or {}).get("bytes_limit")

    def put(self, tree: Tree, axis: int | None = None) -> Tree:
        """Starts a transfer to the devices without waiting. Arrays are split along `axis`, or replicated."""
        return tree if self._mesh is None and self.used[0].platform == "cpu" else self.place(tree, axis)

    def place(self, tree: Tree, axis: int | None = None) -> Tree:
        """Does what `put` does, and makes JAX arrays even for one CPU, which could read NumPy's."""
        if self._mesh is None:
            return jax.device_put(tree)
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "batch")
        return jax.device_put(tree, NamedSharding(self._mesh, spec))

    def shapes(self, tree: Tree) -> Tree:
        """The shapes, dtypes and sharding that `put(tree)` would give, with no weak types."""
        whole = None if self._mesh is None else NamedSharding(self._mesh, PartitionSpec())
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), tree)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """Jits a function for these devices. Its result is replicated on all of them."""
        options["compiler_options"] = {**self._options, **(options.get("compiler_options") or {})}
        if self._mesh is None:
            return jax.jit(function, **options)

        def sharded(*arguments: Any) -> Any:
            token = _MESH.set(self._mesh)
            try:
                return function(*arguments)
            finally:
                _MESH.reset(token)

        return jax.jit(sharded, out_shardings=NamedSharding(self._mesh, PartitionSpec()), **options)
