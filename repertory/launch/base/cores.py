"""How many cores a run may use. A container or a batch job often sees many more than that."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def _quotas(root: Path, own: str) -> list[float]:
    """The CPU quotas, in cores, of this process's control group and its parents, under cgroup v1 or v2."""
    found, folder = [], root / own.lstrip("/")
    for each in (folder, *folder.parents[: len(folder.parts) - len(root.parts)]):
        for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # A group with no limit has "max", or -1.
                quota, period = " ".join((each / file).read_text() for file in files).split()
                found.append(int(quota) / int(period))
    return [quota for quota in found if quota > 0]


def usable(root: Path = _CGROUPS) -> int:
    """The least of the machine's cores, this process's CPU affinity, and its quotas."""
    allowed, own = os.cpu_count() or 1, "/"
    with contextlib.suppress(AttributeError):
        allowed = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().partition("0::")[2].partition("\n")[0]
    return min([allowed, *map(math.ceil, _quotas(root, own))])
