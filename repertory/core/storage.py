"""Files that are whole or absent, hold no pickle, and say which format they are in."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from repertory.core.errors import UsageError, one_line


def write(path: Path, data: bytes) -> None:
    """Replaces a file in one step, so that a reader or a crash never meets half of it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: Path, known_format: int) -> dict[str, Any]:
    """Reads an object that has a `format`, and refuses one from a later release."""
    try:
        value = json.loads(path.read_bytes())
        newer = value["format"] > known_format
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"Cannot read {path}. {one_line(error)}") from error
    if newer:
        raise UsageError(
            f"{path} is in format {value['format']}, and this release reads up to {known_format}. Upgrade."
        )
    return value


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    write(path, safetensors.numpy.save({name: np.array(array, order="C") for name, array in arrays.items()}))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path}. {one_line(error)}") from error
