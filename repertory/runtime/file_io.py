"""Atomic writes, and the encodings of stored files: JSON, JSON lines and safetensors. None is a pickle."""

import codecs
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, TypeVar

import ml_dtypes
import numpy as np
import pydantic
import pydantic_core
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

Row = dict[str, Any]
_Model = TypeVar("_Model", bound="StoredModel")


class TooNew(UsageError):
    """A file is in a format from a later release."""


class Damaged(UsageError):
    """A file can be read, but does not hold what its format says."""

    def __init__(self, file: object, why: str) -> None:
        super().__init__(file, why)
        self.file, self.why = file, why.rstrip(".")

    def __str__(self) -> str:
        return f"{self.file} is damaged: {self.why}."


def check_version(file: object, version: int, latest: int) -> None:
    if version > latest:
        raise TooNew(
            f"{file} is in format {version}, and this release reads up to {latest}. Upgrade Repertory."
        )


def sync_folder(folder: Path) -> None:
    """Makes a rename inside the folder survive a power cut, where the operating system supports that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sha256_of(path: Path, sync: bool = False) -> str:
    """A file's checksum. With `sync`, the file is also flushed to disk."""
    digest = hashlib.sha256()
    with open(path, "r+b" if sync else "rb") as file:  # Windows syncs only a file that is open for writing.
        while block := file.read(2**20):
            digest.update(block)
        if sync:
            os.fsync(file.fileno())
    return digest.hexdigest()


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


class StoredModel(pydantic.BaseModel):
    """What a JSON file holds in the latest version of its format, whichever version it was read from.

    A subclass names its `FILE` and its `LATEST` version, and overrides `migrate` once older files differ.
    A field with a default is left out of the file while it has that value.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    FILE: ClassVar[str]
    LATEST: ClassVar[int] = 1

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        """The model's fields, from a file's data in any version up to `LATEST`."""
        return stored

    @classmethod
    def matches_checksum(cls, stored: dict[str, Any], version: int) -> bool:
        """For a format whose data includes a checksum of itself."""
        return True

    @property
    def version(self) -> int:
        """The version to write. The lowest that can describe the data lets the most releases read it."""
        return self.LATEST

    @classmethod
    def from_json(cls: type[_Model], stored: Any, file: object) -> _Model:
        """Raises TooNew or Damaged, which name `file`. Keys that the model lacks are ignored."""
        if not isinstance(stored, dict):
            raise Damaged(file, "it is not a JSON object")
        try:
            check_version(file, version := int(stored["format"]), cls.LATEST)
            if not cls.matches_checksum(stored, version):
                raise Damaged(file, "it does not match its checksum")
            fields = cls.migrate(stored, version)
            return cls.model_validate({name: fields[name] for name in cls.model_fields if name in fields})
        except (TooNew, Damaged):
            raise
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise Damaged(file, f"at {problem['loc'][0]!r}, {problem['msg']}") from error
        except KeyError as error:
            raise Damaged(file, f"it has no {error}") from error
        except Exception as error:  # A migration parses unchecked data, with libraries that raise anything.
            raise Damaged(file, one_line(error)) from error

    def to_json(self) -> dict[str, Any]:
        return {"format": self.version, **self.model_dump(exclude_defaults=True)}

    @classmethod
    def read(cls: type[_Model], folder: Path) -> _Model:
        """Reads the folder's `FILE`, or raises a UsageError that names the file and the cause."""
        file = folder / cls.FILE
        try:
            stored = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {file}. {one_line(error)}") from error
        return cls.from_json(stored, file)

    def write(self, folder: Path) -> None:
        write_json(folder / self.FILE, self.to_json())


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _parse(line: bytes) -> Row | None:
    """pydantic's parser is several times as fast as the standard library's, which matters for a long run."""
    try:
        row = pydantic_core.from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def read_json_lines(path: Path, on_unreadable: Callable[[], None] = lambda: None) -> Iterator[Row]:
    """The rows, without any line that a crash or a full disk cut short, or that is still being written."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            if (row := _parse(line)) is not None:
                yield row
            elif line.endswith(b"\n") and line.strip():
                on_unreadable()


def append_json_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Adds all of the rows, or raises OSError and adds none."""
    with open(path, "ab", buffering=0) as file:
        size, data = file.tell(), b"".join(map(_line, rows))
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def keep_first_lines(path: Path, count: int) -> None:
    """Truncates the file after `count` rows. That works on a full disk too."""
    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        while count and (line := file.readline()):
            count -= _parse(line) is not None
            if not line.endswith(b"\n"):
                file.write(b"\n")
        file.truncate(file.tell())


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
