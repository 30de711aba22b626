"""Opens a dataset in any supported format as columns, which have one row for each step.

The columns' shapes are known before their data is read, so that a dataset's size can be checked first.
"""

import contextlib
import functools
import importlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.errors import UsageError, one_line
from repertory.data.datasets import buffers, minari_files
from repertory.data.datasets.columns import Column, Columns, flatten, standardise_names
from repertory.runtime import file_io

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx")
_TABLE_CURE = (
    "A table does not say which of its columns make up an observation. Read it with pandas, and save "
    'arrays: np.savez("data.npz", observations=table[["x", "y"]], actions=table["action"], '
    'rewards=table["reward"], terminals=table["terminated"], timeouts=table["truncated"]).'
)


class Metadata(file_io.StoredModel):
    """What a .npz file says of itself, in its arrays `repertory_format` and `repertory_spaces`."""

    spaces: dict[str, Any] | None


def write(
    path: Path, arrays: Mapping[str, np.ndarray], described: Mapping[str, Any] | None, compress: bool
) -> None:
    """Writes a .npz file atomically. `described` is the spaces as plain data, if they are known."""
    metadata: dict[str, Any] = {"repertory_format": np.array(Metadata.LATEST)}
    if described is not None:
        metadata["repertory_spaces"] = np.array(json.dumps(described))
    with file_io.replacing(path) as file:
        (np.savez_compressed if compress else np.savez)(file, **{**arrays, **metadata})


def _import_optional(module: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{what} needs the extra `datasets`: pip install '.[datasets]' in a clone."
        ) from error


def _from_arrays(arrays: Mapping[str, Any]) -> dict[str, Column]:
    """Makes columns from a nested mapping of arrays, which may be an open HDF5 file."""
    fields = {}
    for name, value in flatten("", arrays):
        if not isinstance(getattr(value, "dtype", None), np.dtype):
            try:
                value = np.asarray(value)
            except ValueError:
                # The rows differ in length. The object dtype is refused later, if the field is needed.
                value = np.empty(len(value), object)
        fields[name] = Column(tuple(value.shape or ()), value.dtype, functools.partial(np.asarray, value))
    return fields


def _from_npz(archive: zipfile.ZipFile) -> dict[str, Column]:
    def read(member: str) -> np.ndarray:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    fields, npy = {}, np.lib.format
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                header = (
                    npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
                )
                shape, _, dtype = header(file)
            fields[member.removesuffix(".npy")] = Column(shape, dtype, functools.partial(read, member))
    return fields


def locate(name: str | os.PathLike[str]) -> Path:
    """Finds a dataset, given a file, a Minari dataset's folder, or a downloaded Minari dataset's id."""
    path = Path(name).expanduser()
    minari_root = Path(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets"))
    for found in (path, minari_root / path):
        if found.exists():
            return found.absolute()
    raise UsageError(f"There is no dataset {name}: no such file, and no local Minari dataset of that id.")


def _open(source: Any, stack: contextlib.ExitStack) -> Columns:
    if isinstance(source, np.lib.npyio.NpzFile) and source.zip is not None:
        return Columns(_from_npz(source.zip))
    if isinstance(source, Mapping):
        return Columns(_from_arrays(source))
    if hasattr(source, "iterate_episodes"):
        return minari_files.from_dataset(source)
    if hasattr(source, "columns"):
        raise UsageError(f"dataset is a {type(source).__name__}. {_TABLE_CURE}")
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"dataset should be a path, a dict of arrays or a MinariDataset, not {type(source).__name__}."
        )
    path = locate(source)
    if path.is_dir():
        for folder in (path / "data", path):
            if (folder / "metadata.json").is_file():
                return minari_files.from_folder(_import_optional("minari", "A Minari dataset"), folder, stack)
        raise UsageError(f"{path} is a folder but not a Minari dataset: it has no data/metadata.json.")
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic == b"\x89HDF":
        return Columns(_from_arrays(stack.enter_context(_import_optional("h5py", "HDF5").File(path, "r"))))
    if magic == b"PAR1" or (path.suffix.lower() in _TABLE_SUFFIXES):
        raise UsageError(f"{path} is a table, such as CSV or Parquet. {_TABLE_CURE}")
    if not magic.startswith(b"PK"):
        raise UsageError(f"{path} is neither a .npz nor an HDF5 file. Pickles are never loaded.")
    return Columns(_from_npz(stack.enter_context(zipfile.ZipFile(path))))


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Columns]:
    """Opens a dataset, with standard names and one row for each step.

    Any error in opening it, or inside the `with` block, becomes a UsageError.
    """
    name = source if isinstance(source, str | os.PathLike) else "the dataset"
    try:
        with contextlib.ExitStack() as stack:
            found = _open(source, stack)
            fields = dict(found.fields)
            stored: dict[str, Any] = {"format": Metadata.LATEST, "spaces": found.spaces}
            if "repertory_format" in fields:
                stored["format"] = fields.pop("repertory_format").read()
            if "repertory_spaces" in fields:
                stored["spaces"] = json.loads(str(fields.pop("repertory_spaces").read()))
            columns = Columns(fields, Metadata.from_json(stored, name).spaces)
            standardise_names(columns)
            buffers.to_steps(columns)
            yield columns
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot read {name}. {one_line(error)}") from error
