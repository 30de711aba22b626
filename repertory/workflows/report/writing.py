"""`repertory report`, and metrics as tables. A run may be finished, still going or crashed."""

import csv
import io
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.errors import UsageError, suggest
from repertory.runtime import file_io, files
from repertory.runtime.console import say
from repertory.store import metrics_file, run_description
from repertory.store.metrics_file import COUNTS
from repertory.workflows.report import charts, run_groups, suites, user_tables
from repertory.workflows.report.run_groups import COUNT_NAMES, RETURNS, Curve, Group, Run
from repertory.workflows.report.suites import Suite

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


def _points(names: Sequence[str], counts: Sequence[Any], curve: Curve, seeds: int) -> Iterator[list[Any]]:
    columns = [[None] * len(curve.x) if each is None else each for each in (*counts, *curve[1:])]
    for point in zip(*columns, strict=True):
        yield [*map(_as_text, names), *("" if each is None else f"{each:.12g}" for each in point), seeds]


def _suite_rows(suite: Suite, x: str | None) -> Iterator[list[Any]]:
    """Each method's final score, and then its curve."""
    for each in suite.summaries:
        name, unused = f"normalised_{suite.metric}", [None] * len(COUNTS)
        final = Curve(np.zeros(1), *np.array([each.score, *(each.interval or ())])[:, None])
        yield from _points([each.group.legend, "all", f"final_{name}"], unused, final, each.runs)
        if each.curve:
            along = [each.curve.x if count == each.group.count(x) else None for count in COUNTS]
            yield from _points([each.group.legend, "all", name], along, each.curve, each.runs)


def as_csv(groups: Sequence[Group], names: Sequence[str], x: str | None, suite: Suite | None = None) -> bytes:
    """One row for each point of each group's curve, and then of a suite's. A single seed has no interval."""
    rows: list[Sequence[Any]] = [_HEADER]
    for name, group in itertools.product(names, groups):
        if curve := group.curve(name, x):
            counts = [curve.x if each == group.count(x) else group.curve(name, x, each).y for each in COUNTS]  # type: ignore[union-attr]
            counts = [each if np.isfinite(each).all() else None for each in counts]  # type: ignore[misc]
            rows += _points([group.legend, group.env, name], counts, curve, len(group.seeds_with(name)))
    rows += _suite_rows(suite, x) if suite else ()
    text = io.StringIO()
    csv.writer(text).writerows(rows)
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
    """Over several tasks, there may instead be a label for each method."""
    legends = list(dict.fromkeys(group.legend for group in groups))
    if len(labels) == len(legends) < len(groups):
        for group in groups:
            group.legend = str(labels[legends.index(group.legend)])
            group.label = f"{group.legend} on {group.env}"
        return
    if len(labels) != len(groups):
        listed = "; ".join(group.label for group in groups)
        raise UsageError(f"Give one label for each of the {len(groups)} groups, not {len(labels)}: {listed}.")
    for group, label in zip(groups, labels, strict=True):
        group.label = group.legend = str(label)
        group.colour = list(dict.fromkeys(labels)).index(label)


def _runs(paths: Sequence[Path]) -> list[Run]:
    tables = [each for each in paths if each.suffix.lower() == ".csv" and not each.is_dir()]
    runs = [Run(out) for out in run_groups.folders_in([each for each in paths if each not in tables])]
    run_groups.name_varied_tasks(runs)
    budgets: dict[str, float] = {}
    for run in runs:
        steps = math.inf if run.offline else run.last.get("env_steps", 0)
        budgets[run.task] = max(steps, budgets.get(run.task, 0))
    runs += [run for file in tables for run in user_tables.read_curves(file, budgets)]
    user_tables.name_apart(runs)
    return runs


def _check_count(runs: Sequence[Run], x: str | None) -> None:
    tables = [run for run in runs if isinstance(run, user_tables.OutsideRun)]
    lacking = [run for run in tables if x and np.isnan(getattr(run.series["eval_return"], x)).any()]
    why = f"{', '.join(dict.fromkeys(run.folder for run in lacking))} must give {x} in every row of a curve"
    if len(lacking) == len(runs):
        raise UsageError(f"For --x {x}, {why}.")
    if lacking:
        say(f"Some curves are not drawn. For --x {x}, {why}.")


def _suite(groups: Sequence[Group], names: Sequence[str], x: str | None, scores: Any) -> Suite | None:
    given = user_tables.read_scores(Path(scores).expanduser()) if scores else {}
    # The built-in scores are returns, so another metric is aggregated only by the user's own.
    asked = [name for name in names if given or name in RETURNS] if names else RETURNS
    metric = next((name for name in asked if all(group.seeds_with(name) for group in groups)), None)
    metric = metric or next((name for name in asked if any(group.seeds_with(name) for group in groups)), None)
    return suites.summarise(groups, metric, x, given) if metric else None


def write(
    folders: Any,
    file: Any = None,
    metric: Any = (),
    x: str | None = None,
    label: Any = (),
    scores: Any = None,
) -> Path:
    """Runs `repertory.report`, whose docstring gives the arguments."""
    if not (folders := [Path(each).expanduser() for each in _as_list(folders)]):
        raise UsageError("A report needs at least one run folder.")
    if x is not None and (x := x.replace("-", "_")) not in COUNT_NAMES:
        raise UsageError(f"x should be env_steps, updates or seconds, not {x!r}.")
    runs, home = _runs(folders), folders[0] if len(folders) == 1 and folders[0].is_dir() else Path()
    file = Path(file).expanduser() if file else home / "report.html"
    if file.resolve() in [
        Path(each).expanduser().resolve() for each in filter(None, [*folders, scores]) if Path(each).is_file()
    ]:
        raise UsageError(f"{file} is one of the report's inputs. Choose another --out.")
    suffix = file.suffix.lower() if file.suffix.lower() in (*_FIGURES, ".csv") else ".html"
    files.check_output(file, suffix, "a web page, .svg, .pdf, .png or .csv")
    _check_count(runs, x)
    groups, names = run_groups.group(runs), _as_list(metric)
    if labels := _as_list(label):
        _relabel(groups, labels)
    if not names and suffix != ".html":
        names = [_default_metric(groups)]
    _check_metrics(groups, names)
    titles = {name: (_TITLES | run_groups.titles(groups)).get(name, name) for name in names}
    suite = _suite(groups, names, x, scores)
    if suffix == ".html":
        data = charts.render_page(runs, groups, titles, x, suite)
    else:
        for group in (each for each in groups if each.counted != each.runs):
            say(
                f"{group.label}: only {len(group.counted)} of {len(group.runs)} runs have finished and count."
            )
        is_table = suffix == ".csv"
        data = (
            as_csv(groups, names, x, suite)
            if is_table
            else charts.render_figure(groups, titles, x, suffix, suite)
        )
    with files.writing_output(file):
        file_io.write(file, data)
    return file
