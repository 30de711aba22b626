"""Reads a run's `metrics.jsonl`, which may be long, cut short or edited: as rows, or as series."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repertory.runtime import file_io

NAME, HISTORY = "metrics.jsonl", "history.jsonl"
COUNTS = ("env_steps", "updates", "seconds")
_BLOCK_ROWS = 4096
# Within a block, a series with more points than this is averaged down to this many.
_POINTS_PER_BLOCK = 256
# Each success rate, and a metric that every row on the same episodes has.
SUCCESS_BESIDE = {"eval_success": "eval_return", "episode_success": "episode_return"}
RATES = ("steps_per_second", "updates_per_second")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and -math.inf < value < math.inf


def value_in(row: Mapping[str, Any], name: str) -> Any:
    """A row's metric, or None. Episodes that gave no success flag have failed, so their rate is 0."""
    return row.get(name, 0.0 if SUCCESS_BESIDE.get(name) in row else None)


def has_counts(row: Mapping[str, Any]) -> bool:
    """Whether a row has the three numbers that every row is written with. Any other row is passed over."""
    return is_number(row.get("env_steps")) and is_number(row.get("updates")) and is_number(row.get("seconds"))


def rows(out: Path) -> Iterator[file_io.Row]:
    return filter(has_counts, file_io.read_json_lines(out / NAME))


def evaluations(out: Path) -> list[file_io.Row]:
    """The rows of the evaluations since a resume last changed the task, which alone can be compared."""
    starts = [row.get("seconds") for row in file_io.read_json_lines(out / HISTORY) if row.get("new_task")]
    since = max(filter(is_number, starts), default=0)  # type: ignore[type-var]
    return [row for row in rows(out) if is_number(row.get("eval_return")) and row["seconds"] >= since]


class Series(NamedTuple):
    """One metric's points, in order. A point is the mean of `weight` consecutive rows."""

    env_steps: np.ndarray
    updates: np.ndarray
    seconds: np.ndarray
    value: np.ndarray
    weight: np.ndarray


def _as_table(rows: Sequence[Sequence[Any]]) -> np.ndarray:
    """Rows of equal length as floats, with NaN for whatever is not a number."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (table := np.array(rows, float)).ndim == 2:
            return table
    return np.array([[v if is_number(v) and abs(v) < 1e300 else np.nan for v in row] for row in rows], float)


def _columns(rows: Sequence[file_io.Row]) -> dict[str, np.ndarray]:
    """Each name's value in every row, or NaN. Rows with the same names are converted together, for speed."""
    alike: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for index, row in enumerate(rows):
        alike[tuple(row)].append(index)
    columns: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(len(rows), np.nan))
    for names, indices in alike.items():
        table, places = _as_table([list(rows[index].values()) for index in indices]), np.array(indices)
        for name, values in zip(names, table.T, strict=True):
            columns[name][places] = values
    return columns


def _thinned(points: np.ndarray) -> np.ndarray:
    """[4, N] counts and values as at most `_POINTS_PER_BLOCK` means, with their weights as a fifth row."""
    count = points.shape[1]
    starts = np.arange(min(count, _POINTS_PER_BLOCK)) * count // min(count, _POINTS_PER_BLOCK)
    weights = np.diff(starts, append=count)
    return np.vstack([np.add.reduceat(points, starts, axis=1) / weights, weights])


class RunSeries:
    """The metrics of one run.

    Attributes:
        series: by name. An evaluation's points lie at the counts of the parameters that it scored.
        last: the latest value of each metric.
        unreadable: how many lines were left out, since they are not rows of metrics.
    """

    def __init__(self, out: Path, zero_if_missing: Sequence[str] = ()) -> None:
        """`zero_if_missing` are success rates. A row of episodes that lacks one has had no success."""
        self._zero_if_missing = zero_if_missing
        self.last: dict[str, float] = {}
        self.unreadable = 0
        rows = file_io.read_json_lines(out / NAME, self._count_unreadable)
        blocks: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            for name, points in self._points(block):
                # The first rate covers compiling too.
                points = points[:, 1:] if name in RATES and name not in blocks else points
                blocks[name] += [_thinned(points)] if points.size else []
        self.series = {name: Series(*np.hstack(parts)) for name, parts in blocks.items() if parts}

    def _count_unreadable(self) -> None:
        self.unreadable += 1

    def _points(self, rows: Sequence[file_io.Row]) -> Iterator[tuple[str, np.ndarray]]:
        columns = _columns(rows)
        for name in self._zero_if_missing:
            columns[name][np.isnan(columns[name]) & np.isfinite(columns[SUCCESS_BESIDE[name]])] = 0
        counts = np.array([columns[name] for name in COUNTS])
        is_row = np.isfinite(counts).all(axis=0)
        self.unreadable += int(np.sum(~is_row))
        scored_at = np.array([columns.get(f"eval_{name}", columns[name]) for name in COUNTS])
        counts = np.where(np.isfinite(scored_at), scored_at, counts)
        for name, values in columns.items():
            kept = is_row & np.isfinite(values)
            if name in RATES:  # The warm-up's rate is not comparable, and the last row's covers no work.
                kept &= (columns["updates"] != 0) & (values != 0)
            if kept.any():
                self.last[name] = float(values[kept][-1])
                yield name, np.vstack([counts[:, kept], values[kept]])
