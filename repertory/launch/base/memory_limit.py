"""How much memory a run may use."""

import psutil

from repertory.core.errors import UsageError
from repertory.launch.base import cgroups


def total_bytes() -> int:
    """The memory that this process and its children can have: the machine's, or its job's or container's."""
    limits = [*cgroups.read("memory", "memory.max"), *cgroups.read("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for each in limits for limit in each)])


def describe(size: float, what: str) -> str:
    """A sentence that compares a size in bytes with the machine's memory."""
    has = f"this machine has {total_bytes() / 1e9:,.1f} GB of memory"
    return f"{what} would take about {size / 1e9:,.1f} GB, and {has}."


def require(size: float, what: str, share: float = 1.0, free: bool = False, cure: str = "") -> None:
    """Refuses a size above `share` of the memory. With `free`, it also refuses more than is free now."""
    if size > share * total_bytes():
        raise UsageError(f"{describe(size, what)} {cure}".strip())
    if free and size > (available := psutil.virtual_memory().available):
        raise UsageError(f"{describe(size, what)} Only {available / 1e9:,.1f} GB of that is free.")
