"""What a process sets up at its start: the compilation cache, the memory allocator and libpython."""

import contextlib
import ctypes
import os
import platform
import sys
import sysconfig
from pathlib import Path

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # From glibc's malloc.h.
_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_MAX_SIZE, _NO_LIMIT = "JAX_COMPILATION_CACHE_MAX_SIZE", "-1"


def preload_libpython() -> None:
    """Reverb's and Launchpad's extensions link to libpython by name, and a static interpreter lacks it."""
    name = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")):
        # If neither loads, the import that follows says what is missing.
        with contextlib.suppress(OSError):
            ctypes.CDLL(os.path.join(folder, name))
            return


def keep_freed_memory() -> None:
    """Has glibc keep freed memory for the next call, and not return it to the system at once.

    XLA's CPU kernels allocate and free scratch space in every update. Depending on where that falls in the
    heap, it is otherwise paged in again each time, which can take a third of a small update's time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, megabytes in (_M_TRIM_THRESHOLD, 128), (_M_TOP_PAD, 16), (_M_MMAP_THRESHOLD, 32):
            mallopt(setting, megabytes * 2**20)


def _unfinished(folder: Path) -> list[Path]:
    names = set(os.listdir(folder))
    entries = (name for name in names if name.endswith("-cache"))
    return [folder / name for name in entries if f"{name.removesuffix('-cache')}-atime" not in names]


def _drop_unfinished(folder: Path) -> None:
    """JAX writes an entry, and then its `-atime` file. A process that is killed may leave only the first.

    That entry may be cut short, and on jax 0.6 it makes every later write fail.
    """
    with contextlib.suppress(OSError):  # That includes the lock's timeout. The next start tries again.
        if _unfinished(folder):
            import filelock  # Most starts do without it.

            with filelock.FileLock(folder / ".lockfile", timeout=2):  # JAX holds this while it writes.
                for entry in _unfinished(folder):
                    entry.unlink()


def compile_cache_environment() -> dict[str, str]:
    """Environment variables that turn JAX's cache on, unless the user has set its folder, even to nothing."""
    if _FOLDER in os.environ:
        return {}
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "repertory", "jax")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return {}
    if os.environ.get(_MAX_SIZE) != _NO_LIMIT:  # With no limit, JAX writes no `-atime` files.
        _drop_unfinished(folder)
    settings = {
        _FOLDER: str(folder),
        _MAX_SIZE: str(256 * 2**20),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
    }
    return {
        name: os.environ.get(name, value) for name, value in settings.items() if os.access(folder, os.W_OK)
    }
