"""Atomic file writes, and readers that check a file's format version. No file holds a pickle."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from repertory.core.errors import UsageError, one_line


class TooNew(UsageError):
    """A file is in a format from a later release."""


def check_format(where: object, found: int, known: int) -> None:
    if found > known:
        raise TooNew(
            f"{where} is in format {found}, and this release reads up to {known}. Upgrade Repertory."
        )


def sync_folder(folder: Path) -> None:
    """Makes a rename inside the folder survive a power cut, where the operating system supports that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that atomically replaces `path`, so that no reader or crash ever sees half of it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: Path, known_format: int) -> dict[str, Any]:
    """Reads an object that has a `format`, and refuses one from a later release."""
    try:
        value = json.loads(path.read_bytes())
        found = int(value["format"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"Cannot read {path}. {one_line(error)}") from error
    check_format(path, found, known_format)
    return value


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    write(path, safetensors.numpy.save({name: np.array(array, order="C") for name, array in arrays.items()}))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path}. {one_line(error)}") from error
