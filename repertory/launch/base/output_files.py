"""Checks and clear errors for a file that a command writes at a path of the user's choice."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from repertory.core.errors import UsageError

# Suffixes that promise a particular format.
_FORMATS = {".onnx", ".pt", ".pth", ".tflite", ".keras", ".pb", ".safetensors", ".pkl", ".pickle", ".zip"}
_FORMATS |= {".npz", ".npy", ".h5", ".hdf5", ".csv", ".parquet", ".json", ".jsonl", ".toml", ".py", ".md"}
_FORMATS |= {".html", ".pdf", ".png", ".jpg", ".svg", ".gif", ".mp4", ".eps", ".jpeg", ".tif", ".xlsx"}
_RUN_RECORDS = ("policy", "best", "checkpoints", "dataset.npz")


def _check_format(file: Path, suffix: str, holds: str) -> None:
    if file.suffix.lower() in _FORMATS - {suffix}:
        raise UsageError(
            f"This command writes {holds}, and cannot write {file.suffix}. "
            f"Name the file {file.with_suffix(suffix).name}."
        )
    for path in (file.resolve(), *file.resolve().parents):
        if path.name in _RUN_RECORDS and file.exists() and (path.parent / "run.json").is_file():
            raise UsageError(f"{file} is one of the files of the run in {path.parent}. Choose another name.")


def check(file: Path, suffix: str, holds: str, overwrite: bool = True) -> None:
    """Refuses a path that cannot or should not be written. Call it before the work, so that none is wasted.

    `holds` says what the file will hold, and `suffix` is the usual one for that.
    """
    _check_format(file, suffix, holds)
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
