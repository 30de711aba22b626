"""How many cores a run may use. A container or a batch job often sees many more than that."""

import contextlib
import math
import os

from repertory.launch.base import cgroups


def usable() -> int:
    """The least of the machine's cores, this process's CPU affinity, and its quotas."""
    allowed = os.cpu_count() or 1
    with contextlib.suppress(AttributeError):
        allowed = len(os.sched_getaffinity(0))
    quotas = [*cgroups.read("cpu", "cpu.max"), *cgroups.read("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])
