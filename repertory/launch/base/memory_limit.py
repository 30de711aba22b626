"""How much memory a run may use."""

import contextlib
from pathlib import Path

import psutil

from repertory.core.errors import UsageError


def total_bytes() -> int:
    """The memory that this process and its children can have: the machine's, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def describe(size: float, what: str) -> str:
    """A sentence that compares a size in bytes with the machine's memory."""
    has = f"this machine has {total_bytes() / 1e9:,.1f} GB of memory"
    return f"{what} would take about {size / 1e9:,.1f} GB, and {has}."


def require(size: float, what: str, share: float = 1.0, free: bool = False) -> None:
    """Refuses a size above `share` of the memory. With `free`, it also refuses more than is free now."""
    if size > share * total_bytes():
        raise UsageError(describe(size, what))
    if free and size > (available := psutil.virtual_memory().available):
        raise UsageError(f"{describe(size, what)} Only {available / 1e9:,.1f} GB of that is free.")
