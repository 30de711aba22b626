"""The cores, memory and accelerator that a run may use. A container or a batch job sees more than that."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import math
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from repertory.core.errors import UsageError
from repertory.runtime.console import python_running

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_UNDO_CPU_ONLY = contextlib.ExitStack()


def _own_groups(controller: str) -> Iterator[tuple[Path, str]]:
    """For cgroup v2 and then v1, the root of the hierarchy and the path of this process's cgroup in it."""
    places = {}
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            places.update(dict.fromkeys(controllers.split(","), place))
    yield ROOT, places.get("", "/")
    yield ROOT / controller, places.get(controller, "/")


def _read_cgroup(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for this process's group and each parent that has them all.

    A limit may be on any of those groups. One that is not set reads "max", and is left out.
    """
    for root, place in _own_groups(controller):
        own = root / place.lstrip("/")
        for folder in (own, *own.parents[: len(own.parts) - len(root.parts)]):
            with contextlib.suppress(OSError, ValueError):
                yield [int(word) for file in files for word in (folder / file).read_text().split()]


def usable_cores() -> int:
    """The least of the machine's cores, this process's CPU affinity, and its quotas."""
    allowed = os.cpu_count() or 1
    with contextlib.suppress(AttributeError):
        allowed = len(os.sched_getaffinity(0))
    quotas = [*_read_cgroup("cpu", "cpu.max"), *_read_cgroup("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def memory_bytes() -> int:
    """The memory that this process and its children can have: the machine's, or its job's or container's."""
    import psutil  # `--help` imports this module, and does without it.

    limits = [*_read_cgroup("memory", "memory.max"), *_read_cgroup("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for each in limits for limit in each)])


def describe_bytes(size: float, what: str) -> str:
    """A sentence that compares a size in bytes with the machine's memory."""
    has = f"this machine has {memory_bytes() / 1e9:,.1f} GB of memory"
    return f"{what} would take about {size / 1e9:,.1f} GB, and {has}."


def require_memory(size: float, what: str, share: float = 1.0, free: bool = False, cure: str = "") -> None:
    """Refuses a size above `share` of the memory. With `free`, it also refuses more than is free now."""
    import psutil

    if size > share * memory_bytes():
        raise UsageError(f"{describe_bytes(size, what)} {cure}".strip())
    if free and size > (available := psutil.virtual_memory().available):
        raise UsageError(f"{describe_bytes(size, what)} Only {available / 1e9:,.1f} GB of that is free.")


@functools.cache  # It reads the metadata of every installed package, and each command asks twice.
def has_accelerator_plugin() -> bool:
    """Whether any of JAX's accelerator plug-ins is installed."""
    named = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return named or bool(importlib.metadata.entry_points(group="jax_plugins"))


class Accelerator(NamedTuple):
    """The name of a learner's devices, and how much memory JAX may use on each, or 0 if it does not say."""

    name: str
    memory_bytes: int


def runs_on_a_device(jobs: int) -> float:
    """By what to divide a device's memory. Each job is offered all, unless the user has set its fraction."""
    return max(1, jobs * float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or 1))


def _own_accelerator() -> Accelerator | None:
    import jax

    if (found := jax.local_devices())[0].platform == "cpu":
        return None
    limit = (found[0].memory_stats() or {}).get("bytes_limit", 0)
    return Accelerator(f"{len(found)} x {found[0].device_kind}", limit)


@functools.cache
def learners_accelerator() -> Accelerator | None:
    """The accelerator that a learner would find. A process that looked for it would keep its memory."""
    if not has_accelerator_plugin() or os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    from jax._src import xla_bridge

    if xla_bridge.backends_are_initialized() and (own := _own_accelerator()):
        return own
    look = python_running(
        f"import json, {__name__} as machine; print(json.dumps(machine._own_accelerator()))"
    )
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.suppress(subprocess.SubprocessError):  # The learner will report what is wrong.
        said = subprocess.run(look, env=environment, capture_output=True, text=True, timeout=120, check=True)
        return (found := json.loads(said.stdout.splitlines()[-1])) and Accelerator(*found)
    return None


def _skip_plugins() -> None:
    """JAX loads every plug-in, and with it CUDA's libraries, even when it is told to use only the CPU."""
    from jax._src import xla_bridge

    _UNDO_CPU_ONLY.callback(setattr, xla_bridge, "_plugins_registered", xla_bridge._plugins_registered)
    xla_bridge._plugins_registered = True


def skip_plugins_if_cpu_only() -> None:
    """For a node's process, which keeps to the CPU for good if its JAX_PLATFORMS says so."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        _skip_plugins()


@contextlib.contextmanager
def accelerators_hidden() -> Iterator[None]:
    """Makes JAX see only the CPU, until `allow_accelerators`, unless JAX has opened its devices already."""
    with contextlib.ExitStack() as stack:
        if has_accelerator_plugin():
            import jax
            import jax.extend.backend
            from jax._src import xla_bridge

            platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
            if platforms != "cpu" and not xla_bridge.backends_are_initialized():
                _UNDO_CPU_ONLY.callback(jax.extend.backend.clear_backends)
                _UNDO_CPU_ONLY.callback(jax.config.update, "jax_platforms", platforms)
                jax.config.update("jax_platforms", "cpu")
                _skip_plugins()
                stack.callback(allow_accelerators)
        yield


def allow_accelerators() -> None:
    """Lets JAX see the accelerator again, because the learner will run in this process."""
    _UNDO_CPU_ONLY.close()
