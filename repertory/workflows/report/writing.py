"""`repertory report`, and metrics as tables. A run may be finished, still going or crashed."""

import csv
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError, suggest
from repertory.runtime import file_io, files
from repertory.runtime.console import say
from repertory.store import metrics_file, run_description
from repertory.store.metrics_file import COUNTS
from repertory.workflows.report import charts, run_groups
from repertory.workflows.report.run_groups import COUNT_NAMES, RETURNS, Group

_HEADER = ("group", "env", "metric", *COUNTS, "interquartile_mean", "low", "high", "seeds")
_FIGURES = (".svg", ".pdf", ".png")
_TITLES = {"validation_loss": "Validation loss"}
_TITLES |= {"eval_length": "Evaluation episode length", "episode_length": "Training episode length"}


def rows(given: Any) -> list[dict[str, Any]]:
    """Runs `repertory.load_metrics`."""
    folders = run_groups.folders_in(paths := [Path(each).expanduser() for each in _as_list(given)])
    if isinstance(given, str | os.PathLike) and folders == paths and (paths[0] / metrics_file.NAME).is_file():
        return list(metrics_file.rows(paths[0]))
    titles = [run_description.read(out).title for out in folders]  # This refuses a folder with no runs.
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


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def _check_metrics(groups: Sequence[Group], names: Sequence[str]) -> None:
    known = {name for group in groups for run in group.counted for name in run.series}
    for name in names:
        if name not in known:
            raise UsageError(f"No run has the metric {name!r}. {suggest(name, known)}")
        for group in groups:
            if missing := len(group.counted) - len(group.seeds_with(name)):
                say(
                    f"{group.label}: {missing} of {len(group.counted)} runs have no {name}, and are left out."
                )


def _default_metric(groups: Sequence[Group]) -> str:
    """The first that every group has, or else that any has."""
    for enough in (all, any):
        for name in (*RETURNS, "validation_loss"):
            if enough(group.seeds_with(name) for group in groups):
                return name
    raise UsageError("The runs have no returns yet. Choose another --metric.")


def _relabel(groups: Sequence[Group], labels: Sequence[str]) -> None:
    if len(labels) != len(groups):
        listed = "; ".join(group.label for group in groups)
        raise UsageError(f"Give one label for each of the {len(groups)} groups, not {len(labels)}: {listed}.")
    for group, label in zip(groups, labels, strict=True):
        group.label = group.legend = str(label)


def write(folders: Any, file: Any = None, metric: Any = (), x: str | None = None, label: Any = ()) -> Path:
    """Runs `repertory.report`, whose docstring gives the arguments."""
    if not (folders := [Path(each).expanduser() for each in _as_list(folders)]):
        raise UsageError("A report needs at least one run folder.")
    if x is not None and (x := x.replace("-", "_")) not in COUNT_NAMES:
        raise UsageError(f"x should be env_steps, updates or seconds, not {x!r}.")
    runs = [run_groups.Run(out) for out in run_groups.folders_in(folders)]
    file = Path(file).expanduser() if file else (folders[0] if len(folders) == 1 else Path()) / "report.html"
    suffix = file.suffix.lower() if file.suffix.lower() in (*_FIGURES, ".csv") else ".html"
    files.check_output(file, suffix, "a web page, .svg, .pdf, .png or .csv")
    groups, names = run_groups.group(runs), _as_list(metric)
    if labels := _as_list(label):
        _relabel(groups, labels)
    if not names and suffix != ".html":
        names = [_default_metric(groups)]
    _check_metrics(groups, names)
    titles = {name: (_TITLES | run_groups.titles(groups)).get(name, name) for name in names}
    if suffix == ".html":
        data = charts.render_page(runs, groups, titles, x)
    else:
        for group in (each for each in groups if each.counted != each.runs):
            say(
                f"{group.label}: only {len(group.counted)} of {len(group.runs)} runs have finished and count."
            )
        data = (
            as_csv(groups, names, x) if suffix == ".csv" else charts.render_figure(groups, titles, x, suffix)
        )
    with files.writing_output(file):
        file_io.write(file, data)
    return file
