"""Follows the folder of a run that is going, if the user renames it or a folder above it.

Linux gives each open descriptor a path, which leads to the same folder whatever its name is by then. A run
writes through that path. It works only inside this process, so users and other processes get its `location`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")
_FIRST_NAMES: dict[Path, Path] = {}


@contextlib.contextmanager
def following(folder: Path) -> Iterator[Path]:
    """A path that stays with the folder for the length of a `with` block. Outside Linux, it is `folder`."""
    if not (_DESCRIPTORS.is_dir() and folder.is_dir()):
        yield folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    path = _DESCRIPTORS / str(descriptor)
    _FIRST_NAMES[path] = folder
    try:
        yield path
    finally:
        del _FIRST_NAMES[path]
        os.close(descriptor)


def location(path: Path) -> Path:
    """Where a path in a followed folder is now. Until the folder moves, it is spelled as the user did."""
    root = Path(*path.parts[: len(_DESCRIPTORS.parts) + 1])
    if (first_name := _FIRST_NAMES.get(root)) is None:
        return path
    with contextlib.suppress(OSError):
        if root.samefile(first_name):
            return first_name / path.relative_to(root)
    return (root.resolve() if root.resolve().exists() else first_name) / path.relative_to(root)
