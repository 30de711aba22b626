"""Tunes the C library's memory allocator for a process that makes the same jitted calls over and over."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Has glibc keep freed memory for the next call, and not return it to the system at once.

    XLA's CPU kernels allocate and free scratch space in every update. Depending on where that falls in the
    heap, it is otherwise paged in again each time, which can take a third of a small update's time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, megabytes in (_M_TRIM_THRESHOLD, 128), (_M_TOP_PAD, 16), (_M_MMAP_THRESHOLD, 32):
            mallopt(setting, megabytes * 2**20)
