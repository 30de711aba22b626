"""Whether a run will fit in memory."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import psutil

from repertory.core.errors import UsageError
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Replay

_REVERB_BYTES_PER_ITEM = 1500


def memory() -> int:
    """Bytes that this process and its children can have."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _estimate(size: float, what: str) -> str:
    has = f"this machine has {memory() / 1e9:,.1f} GB of memory"
    return f"{what} would take about {size / 1e9:,.1f} GB, and {has}."


def require(size: float, what: str, share: float = 1.0, free: bool = False) -> None:
    """Refuses more than that share of the memory, or if so asked, more than is free now."""
    if size > share * memory():
        raise UsageError(_estimate(size, what))
    if free and size > (available := psutil.virtual_memory().available):
        raise UsageError(f"{_estimate(size, what)} Only {available / 1e9:,.1f} GB of that is free.")


def check(experiment: Experiment, say: Callable[[str], None]) -> None:
    plan, item_bytes = experiment.plan, experiment.items.item_bytes + _REVERB_BYTES_PER_ITEM
    require(plan.batch * item_bytes, "One batch", share=0.25)
    if isinstance(plan.source, Replay):
        full = plan.source.capacity // plan.advance * item_bytes
        estimate = _estimate(full, f"A replay of {plan.source.capacity:,} steps")
        if experiment.table.size * item_bytes > memory():
            raise UsageError(f"{estimate} Lower agent.capacity.")
        if full > memory():
            say(f"{estimate} This run is too short to fill it.")
