"""Lets Reverb and Launchpad load on a statically linked Python, such as conda's."""

import contextlib
import ctypes
import os
import sys
import sysconfig


def preload() -> None:
    """Loads libpython. Their extensions link to it by name, and a static interpreter has not loaded it."""
    name = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")):
        # If neither loads, the import that follows says what is missing.
        with contextlib.suppress(OSError):
            ctypes.CDLL(os.path.join(folder, name))
            return
