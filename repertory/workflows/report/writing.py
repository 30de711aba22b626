"""`repertory report`. It only reads the runs' files, so a run may be finished, still going or crashed."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError, suggest
from repertory.launch.base import output_files
from repertory.launch.report import figures, report_page, tables
from repertory.runtime import file_io
from repertory.runtime.console import say
from repertory.store.result import Result
from repertory.workflows.report import run_groups
from repertory.workflows.report.run_groups import COUNT_NAMES, RETURNS, Group

_FIGURES = (".svg", ".pdf", ".png")
_TITLES = {"validation_loss": "Validation loss"}
_TITLES |= {"eval_length": "Evaluation episode length", "episode_length": "Training episode length"}


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike | Result) else list(given or ())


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
    if not (folders := [Path(getattr(each, "out", each)).expanduser() for each in _as_list(folders)]):
        raise UsageError("A report needs at least one run folder.")
    if x is not None and (x := x.replace("-", "_")) not in COUNT_NAMES:
        raise UsageError(f"x should be env_steps, updates or seconds, not {x!r}.")
    runs = [run_groups.Run(out) for out in run_groups.folders_in(folders)]
    file = Path(file).expanduser() if file else (folders[0] if len(folders) == 1 else Path()) / "report.html"
    suffix = file.suffix.lower() if file.suffix.lower() in (*_FIGURES, ".csv") else ".html"
    output_files.check(file, suffix, "a web page, .svg, .pdf, .png or .csv")
    groups, names = run_groups.group(runs), _as_list(metric)
    if labels := _as_list(label):
        _relabel(groups, labels)
    if not names and suffix != ".html":
        names = [_default_metric(groups)]
    _check_metrics(groups, names)
    titles = {name: (_TITLES | run_groups.titles(groups)).get(name, name) for name in names}
    if suffix == ".html":
        data = report_page.render(runs, groups, titles, x)
    else:
        for group in (each for each in groups if each.counted != each.runs):
            say(
                f"{group.label}: only {len(group.counted)} of {len(group.runs)} runs have finished and count."
            )
        data = (
            tables.as_csv(groups, names, x) if suffix == ".csv" else figures.render(groups, titles, x, suffix)
        )
    with output_files.writing(file):
        file_io.write(file, data)
    return file
