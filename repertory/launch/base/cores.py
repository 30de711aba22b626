"""How many cores a run may really use. A container or a batch job often sees many more."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def _quotas(root: Path, own: str) -> list[float]:
    """In cores, from this process's control group and those above it, in either version's files."""
    found, folder = [], root / own.lstrip("/")
    for each in (folder, *folder.parents[: len(folder.parts) - len(root.parts)]):
        for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                quota, period = " ".join((each / file).read_text() for file in files).split()
                found.append(int(quota) / int(period))
    return [quota for quota in found if quota > 0]


def usable(root: Path = _CGROUPS) -> int:
    allowed, own = os.cpu_count() or 1, "/"
    with contextlib.suppress(AttributeError):
        allowed = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().partition("0::")[2].partition("\n")[0]
    return min([allowed, *map(math.ceil, _quotas(root, own))])
