"""Files that only this user may read, kept under `XDG_CONFIG_HOME/repertory`."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock


def path_of(name: str) -> Path:
    """Where a secret is kept, whether or not it exists yet."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "repertory", name)


def get_or_create(name: str, make: Callable[[], bytes]) -> Path:
    """The secret's file, which `make` fills at first use. Processes that start together get the same one.

    Raises OSError if the file is missing and cannot be written.
    """
    path = path_of(name)
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(".lock")):
            if not path.exists():
                # A temporary file has the mode 0600, and the rename shows it to others only when whole.
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(make())
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, path)
    return path
