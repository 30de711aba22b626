"""Atomic file writes, and readers that check a file's format version. No file holds a pickle."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from repertory.core.errors import UsageError, one_line

# NumPy's name for each dtype in a safetensors file. That library's own NumPy reader lacks JAX's small floats.
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}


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
        partial.unlink(missing_ok=True)  # In a folder from someone else, it may be a link to any file.
        with open(partial, "xb") as file:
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
    except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        raise UsageError(f"Cannot read {path}. {one_line(error)}") from error
    check_format(path, found, known_format)
    return value


def as_dtype(name: str) -> np.dtype:
    """A dtype by name. Once TensorFlow 2.8 is loaded, NumPy's own look-up of "bfloat16" finds a wrong one."""
    return np.dtype(getattr(ml_dtypes, name, name))


def write_arrays(path: Path, arrays: Mapping[str, Any], notes: Mapping[str, str] | None = None) -> None:
    """Writes a safetensors file, with `notes` as its metadata."""
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    write(path, safetensors.numpy.save(contiguous, dict(notes) if notes else None))


def read_arrays_and_notes(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The inverse of `write_arrays`. The file is read once, so that both parts are of the same version."""
    try:
        data = path.read_bytes()
        arrays = {
            name: np.frombuffer(each["data"], as_dtype(DTYPES[each["dtype"]])).reshape(each["shape"])
            for name, each in safetensors.deserialize(data)
        }
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path}. {one_line(error)}") from error
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return arrays, header.get("__metadata__") or {}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    return read_arrays_and_notes(path)[0]
