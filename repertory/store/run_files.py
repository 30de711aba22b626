"""The files that describe a run."""

import dataclasses
import json
from pathlib import Path

import pydantic

from repertory.runtime import file_io
from repertory.store.result import Result


def write_result(result: Result) -> None:
    stored = {name: value for name, value in dataclasses.asdict(result).items() if name != "out"}
    file_io.write_json(result.out / "result.json", stored)


def read_result(out: Path) -> Result | None:
    """How the run ended, or None if `result.json` is absent or damaged."""
    try:
        stored = json.loads((out / "result.json").read_bytes())
        return pydantic.TypeAdapter(Result).validate_python({**stored, "out": out})
    except (OSError, ValueError, TypeError):
        return None
