"""Keeps compiled functions on disk, so that other nodes and later runs do not compile them again."""

import os
from pathlib import Path

_FOLDER = "JAX_COMPILATION_CACHE_DIR"


def environment() -> dict[str, str]:
    """Environment variables that turn JAX's cache on, unless the user has set its folder, even to nothing."""
    if _FOLDER in os.environ:
        return {}
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "repertory", "jax")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return {}
    settings = {
        _FOLDER: str(folder),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(256 * 2**20),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
    }
    return {
        name: os.environ.get(name, value) for name, value in settings.items() if os.access(folder, os.W_OK)
    }
