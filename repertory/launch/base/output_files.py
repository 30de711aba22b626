"""Checks and clear errors for a file that a command writes at a path of the user's choice."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from repertory.core.errors import UsageError


def check(file: Path, overwrite: bool = True) -> None:
    """Refuses a path that cannot be written. Call it before the work, so that none is wasted."""
    if file.is_dir():
        raise UsageError(f"{file} is a folder.")
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists. Add --overwrite to replace it.")
    nearest = next(folder for folder in file.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"Cannot write {file}: {nearest} is not a folder that can be written to.")


@contextlib.contextmanager
def writing(file: Path) -> Iterator[None]:
    """Makes the file's folder, and turns a failure to write into a UsageError."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from error
