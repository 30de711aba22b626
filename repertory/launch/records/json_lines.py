"""Files with one JSON object on each line. Writes are unbuffered, so a crash loses no finished line."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def read(path: Path) -> Iterator[dict[str, Any]]:
    """The rows, without any line that a crash or a full disk cut short, or that is still being written."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(row := json.loads(line), dict):
                    yield row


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
            with contextlib.suppress(ValueError):
                count -= isinstance(json.loads(line), dict)
            if not line.endswith(b"\n"):
                file.write(b"\n")
        file.truncate(file.tell())
