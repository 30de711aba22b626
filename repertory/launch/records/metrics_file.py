"""Reads a run's `metrics.jsonl`, which may be long, cut short, or edited by hand."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from repertory.runtime import files

NAME = "metrics.jsonl"
COUNTS = ("env_steps", "updates", "seconds")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and -math.inf < value < math.inf


def has_counts(row: Mapping[str, Any]) -> bool:
    """Whether a row has the three numbers that every row is written with. Any other row is passed over."""
    return is_number(row.get("env_steps")) and is_number(row.get("updates")) and is_number(row.get("seconds"))


def rows(out: Path) -> Iterator[files.Row]:
    return filter(has_counts, files.read(out / NAME))
