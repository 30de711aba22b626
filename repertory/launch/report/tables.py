"""Metrics as tables: every row of some runs, or a CSV file of the points that a figure would show."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from repertory.launch.records import metrics_file
from repertory.launch.records.metrics_file import COUNTS
from repertory.store import run_folder
from repertory.workflows.report import run_groups
from repertory.workflows.report.run_groups import Group

_HEADER = ("group", "env", "metric", *COUNTS, "interquartile_mean", "low", "high", "seeds")


def rows(path: Path) -> list[dict[str, Any]]:
    """Runs `repertory.load_metrics`."""
    folders = run_groups.folders_in([path])
    if folders == [path] and (path / metrics_file.NAME).is_file():
        return list(metrics_file.rows(path))
    titles = [run_folder.describe(out)["title"] for out in folders]  # This refuses a folder with no runs.
    settings = [run_groups.flat_settings(each) for each in folders]
    names = ["seed", *run_groups.differing_settings(settings)]
    return [
        {"run": out.name, "title": title, **{name: own.get(name) for name in names}, **row}
        for out, title, own in zip(folders, titles, settings, strict=True)
        for row in metrics_file.rows(out)
    ]


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. After an apostrophe, it is text."""
    return f"'{name}" if name[:1] in ("\t", "\r") or name.lstrip()[:1] in ("=", "+", "-", "@") else name


def _points(group: Group, name: str, x: str | None) -> Iterator[list[Any]]:
    if curve := group.curve(name, x):
        counts = [each.y for count in COUNTS if (each := group.curve(name, x, count))]
        counts[COUNTS.index(group.count(x))] = curve.x
        interval = [[None] * len(curve.x) if each is None else each for each in curve[2:]]
        for point in zip(*counts, curve.y, *interval, strict=True):
            numbers = ["" if each is None else f"{each:.12g}" for each in point]
            yield [*map(_as_text, (group.legend, group.env, name)), *numbers, len(group.seeds_with(name))]


def as_csv(groups: Sequence[Group], names: Sequence[str], x: str | None) -> bytes:
    """One row for each point of each group's curve. A single seed has no interval."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [_HEADER, *(row for name in names for group in groups for row in _points(group, name, x))]
    )
    return text.getvalue().encode(errors="backslashreplace")
