"""Opens a dataset in any supported format, a saved replay buffer too, as columns with a row for each step.

The columns' shapes are known before their data is read, so that a dataset's size can be checked first.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.errors import UsageError, one_line
from repertory.data.datasets import minari_files
from repertory.data.datasets.columns import (
    BY_ENV_CURE,
    FIELDS,
    Column,
    Columns,
    flatten,
    require_memory,
    standardise_names,
)
from repertory.runtime import file_io

_PER_STEP = ("rewards", "terminals", "timeouts")


def _change_all(
    columns: Columns,
    shape: Callable[[tuple[int, ...]], tuple[int, ...]],
    change: Callable[[np.ndarray], np.ndarray],
) -> None:
    def read(column: Column) -> np.ndarray:
        return change(column.read())

    for name, column in columns.of_steps().items():
        columns.fields[name] = Column(shape(column.shape), column.dtype, functools.partial(read, column))


def _drop_unfilled_rows(columns: Columns, sequences: int) -> None:
    """Drops the rows at the end of each sequence in which every field is zero, unless all rows are so."""
    fields = sorted(columns.under(*FIELDS).values(), key=lambda column: math.prod(column.shape))
    filled = np.zeros(fields[0].shape[0], bool).reshape(sequences, -1)
    for column in fields:  # The smallest come first, since they usually show that a buffer is full.
        values = column.read()
        filled |= values.any(axis=tuple(range(1, values.ndim))).reshape(filled.shape)
        if filled[:, -1].all():
            return
    kept = np.logical_or.accumulate(filled[:, ::-1], axis=1)[:, ::-1].ravel()
    count, observations = int(kept.sum()), columns.under("observations").values()
    # In a discrete task, a single row of zeros may well be a real step.
    has_vectors = any(each.dtype.kind == "f" and math.prod(each.shape[1:]) > 1 for each in observations)
    if count and (len(kept) - count > 1 or has_vectors):
        _change_all(columns, lambda shape: (count, *shape[1:]), lambda values: values[kept])
        columns.notices.append(
            f"{len(kept) - count:,} of the dataset's {len(kept):,} rows are all zeros and have no step after "
            "them, as in padding or a buffer that was never filled. They are left out."
        )


def _steps_axis(columns: Columns) -> int:
    """Which of the first two axes is time: the one along which each next observation is the next row's."""
    name, after = next(iter(columns.under("next_observations").items()))
    before = columns.fields.get(name.removeprefix("next_"))
    if before is None or before.shape != after.shape:
        return 0  # The mismatch is reported with the other checks of the fields.
    now, following = before.read(), after.read()
    rest = tuple(range(2, now.ndim))
    is_real = following.any(axis=rest)  # Padding matches padding along both axes.
    down = (following[:-1] == now[1:]).all(axis=rest) & is_real[:-1]
    across = (following[:, :-1] == now[:, 1:]).all(axis=rest) & is_real[:, :-1]
    return int(across.sum() > down.sum())


def _flatten_envs(columns: Columns) -> int:
    """Puts sequences that lie side by side one after another, and returns how many there are."""
    fields = columns.under(*FIELDS)
    leading = {column.shape[:2] for column in fields.values()}
    per_step = columns.under(*_PER_STEP)
    if len(leading) != 1 or len(shape := leading.pop()) != 2 or not per_step:
        return 1
    if shape[1] == 1:  # This is a buffer of one env only if the actions have an axis to spare.
        if all(len(each.shape) > 2 for each in columns.under("actions", "observations").values()):
            _change_all(columns, lambda shape: (shape[0], *shape[2:]), lambda values: values[:, 0])
        return 1
    if any(math.prod(each.shape[2:]) != 1 for each in per_step.values()):
        return 1
    if not columns.under("next_observations"):
        raise UsageError(
            f"The dataset's {next(iter(per_step))!r} has shape {shape}, which could be (steps, envs) or "
            f"(episodes, steps). Add 'next_observations', which tell them apart. "
            f"Or, for (steps, envs): {BY_ENV_CURE}"
        )
    axis = _steps_axis(columns)
    _change_all(
        columns,
        lambda shape: (shape[0] * shape[1], *shape[2:]),
        lambda values: values.swapaxes(axis, 1).reshape(-1, *values.shape[2:]),
    )
    columns.notices.append(
        f"The dataset's arrays hold {shape[1 - axis]:,} sequences of {shape[axis]:,} steps side by side, "
        "and are read one sequence after another."
    )
    return shape[1 - axis]


def to_steps(columns: Columns) -> None:
    """Rearranges the columns if they are a buffer's. Columns that are not even consistent are left alone."""
    fields = columns.under(*FIELDS).values()
    lengths = {column.shape[:1] for column in fields}
    if (
        columns.spaces is not None
        or len(lengths) != 1
        or any(each.dtype.kind not in "biuf" for each in fields)
    ):
        return
    if steps := sum(lengths.pop()):
        require_memory(sum(math.prod(each.shape) * each.dtype.itemsize for each in fields), steps)
        _drop_unfilled_rows(columns, sequences=_flatten_envs(columns))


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
            columns = dataclasses.replace(
                found, fields=fields, spaces=Metadata.from_json(stored, name).spaces
            )
            standardise_names(columns)
            to_steps(columns)
            yield columns
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot read {name}. {one_line(error)}") from error
