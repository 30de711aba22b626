"""Files with one JSON object on each line. Writes are unbuffered, so a crash loses no finished line."""

import codecs
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic_core

Row = dict[str, Any]


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _parse(line: bytes) -> Row | None:
    """pydantic's parser is several times as fast as the standard library's, which matters for a long run."""
    try:
        row = pydantic_core.from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def read(path: Path, on_unreadable: Callable[[], None] = lambda: None) -> Iterator[Row]:
    """The rows, without any line that a crash or a full disk cut short, or that is still being written."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            if (row := _parse(line)) is not None:
                yield row
            elif line.endswith(b"\n") and line.strip():
                on_unreadable()


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Adds all of the rows, or raises OSError and adds none."""
    with open(path, "ab", buffering=0) as file:
        size, data = file.tell(), b"".join(map(_line, rows))
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def keep_first(path: Path, count: int) -> None:
    """Truncates the file after `count` rows. That works on a full disk too."""
    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        while count and (line := file.readline()):
            count -= _parse(line) is not None
            if not line.endswith(b"\n"):
                file.write(b"\n")
        file.truncate(file.tell())
