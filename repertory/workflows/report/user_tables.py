"""The CSV files that a report reads: each task's random and reference scores, and someone else's curves."""

import collections
import csv
import io
import math
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.errors import UsageError
from repertory.job import origins
from repertory.runtime.console import say
from repertory.store.metrics_file import COUNTS, Series
from repertory.workflows.report.run_groups import RETURNS, Run

# Random play and a human tester on 57 games, after up to 30 no-ops (Wang et al. 2016; Badia et al. 2020).
ATARI_SCORES = Path(__file__).with_name("atari_scores.csv")
_MOST_BYTES = 100_000_000


class _Row(dict[str, str]):
    where: str

    def lacks(self, column: str) -> bool:
        """Whether a value is missing, as spreadsheets, pandas and R write that."""
        return self.get(column, "").lower() in ("", "nan", "na")

    def number(self, column: str) -> float:
        try:
            if math.isfinite(value := float(self[column])):
                return value
        except ValueError:
            pass
        raise UsageError(
            f"{self.where}: {column} is {self[column]!r}, where a number such as 1234.5 is needed."
        )


def _rows(file: Path, needed: Sequence[str]) -> Iterator[_Row]:
    """The rows that are not blank. Columns are found by their names, in any order and any case."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise UsageError(f"{file} is over the limit of {_MOST_BYTES // 10**6} MB.")
        reader = csv.reader(io.StringIO(file.read_text("utf-8-sig")), skipinitialspace=True)
        lines = [(reader.line_num, cells) for line in reader if any(cells := [each.strip() for each in line])]
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"{file} is not CSV text in UTF-8. Save it as that.") from error
    header = [each.lower() for each in lines[0][1]] if lines else []
    if any(header.count(name) != 1 for name in needed):
        raise UsageError(
            f"The first line of {file} must name each of the columns {', '.join(needed)} once, with commas "
            f"between them. It has {header or 'none'}."
        )
    if len(lines) == 1:
        raise UsageError(f"{file} has no rows below its first line.")
    for number, cells in lines[1:]:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise UsageError(
                f"{file}, line {number}: there are {len(cells)} values for {len(header)} columns."
            )
        row = _Row(zip(header, cells, strict=False))
        row.where = f"{file}, line {number}"
        if not row["env"]:
            raise UsageError(f"{row.where}: env is blank.")
        yield row


def _game(name: str) -> str:
    """`ALE/MsPacman-v5`, `MsPacmanNoFrameskip-v4` and `ms_pacman` are one game."""
    return re.sub(r"^(ale|envpool)/|(noframeskip|deterministic)?-v[45]$|[_ ]", "", name.lower())


def _meaning(task: str, names: Collection[str]) -> list[str]:
    """A table's names for a report's `task`: its own, or else those with a namespace or of the same game."""
    return [name for name in names if name.lower() == task.lower()] or [
        name
        for name in names
        if origins.short_name(name).lower() == task.lower() or _game(name) == _game(task) in _GAMES
    ]


def read_scores(file: Path) -> dict[str, tuple[float, float]]:
    """The random and the reference score of each name in a table."""
    found: dict[str, tuple[float, float]] = {}
    for row in _rows(file, ["env", "random", "reference"]):
        scores = row.number("random"), row.number("reference")
        if scores[0] == scores[1]:
            raise UsageError(f"{row.where}: the random and the reference score are the same.")
        if found.setdefault(row["env"], scores) != scores:
            raise UsageError(f"{row.where}: {row['env']} has other scores in an earlier line.")
    return found


_ATARI = read_scores(ATARI_SCORES)
_GAMES = {_game(name): f"{name}-v5" for name in _ATARI}


def scores_of(task: str, given: dict[str, tuple[float, float]]) -> tuple[float, float] | None:
    """A task with varied arguments takes its own row, or else its environment's. Atari's come last."""
    for table in given, _ATARI if re.search(r"-v[45]\b", task) else {}:
        for own in task, task.partition(" with ")[0]:
            if found := _meaning(own, table):
                return table[found[0]]
    return None


class OutsideRun(Run):
    """One seed of someone else's curve, which stands for both the evaluation and the training return.

    Each row of `points` has the counts, and then the return.
    """

    def __init__(self, file: Path, agent: str, task: str, seed: str, points: np.ndarray) -> None:
        *counts, values = points.T
        self.series = dict.fromkeys(RETURNS, Series(*counts, values, np.ones(len(values))))  # type: ignore[call-arg]
        last = zip([*COUNTS, *RETURNS], [*points[-1], values[-1]], strict=True)
        self.last = {name: float(value) for name, value in last if not np.isnan(value)}
        self.folder, self.agent, self.task, self.checksums = str(file), agent, task, {}
        self.agent_and_env, self.settings = [str(file), self.title], {"seed": seed, "self_play": False}
        self.offline, self.history, self.restarts, self.advice = False, [], 0, "It is from a table."
        self.result = {"status": "finished"}


def _curves_in(file: Path) -> dict[tuple[str, str, str], np.ndarray]:
    """The points of each agent, task and seed, in the order of their steps."""
    points: dict[Any, list[list[float]]] = collections.defaultdict(list)
    skipped = 0
    for row in _rows(file, ["env", "env_steps", "return"]):
        if row.lacks("return"):
            skipped += 1
            continue
        counts = [
            math.nan if name != "env_steps" and row.lacks(name) else row.number(name) for name in COUNTS
        ]
        key = row.get("agent") or file.stem, row["env"], row.get("seed", "")
        points[key].append([*counts, row.number("return")])
    if not points:
        raise UsageError(f"No row of {file} has a return.")
    if skipped:
        say(f"{skipped:,} rows of {file} have no return, and are left out.")
    for (agent, name, _), curve in points.items():
        if len({point[0] for point in curve}) < len(curve):
            raise UsageError(
                f"{file} has two returns of {agent} on {name} at the same step. Tell them apart with a "
                "column named seed or agent."
            )
    return {key: np.array(sorted(curve)) for key, curve in points.items()}


def _cut_at(steps: float, points: np.ndarray) -> np.ndarray:
    """A curve that passes this step ends there, with an interpolated point. Any other is left whole."""
    if not points[0, 0] <= steps < points[-1, 0]:
        return points
    end = [np.interp(steps, points[:, 0], column) for column in points.T]
    return np.vstack([points[points[:, 0] < steps], end])


def _on_tasks(file: Path, tasks: Collection[str]) -> list[tuple[str, str, str, np.ndarray]]:
    """The agent, task, seed and points of each curve that is on one of these tasks."""
    curves = _curves_in(file)
    names: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for agent, name, _ in curves:
        names[agent][name] = None
    meant = {(agent, task): _meaning(task, names[agent]) for agent in names for task in tasks}
    matched, unknown = [], dict[str, None]()
    for (agent, name, seed), curve in curves.items():
        own = [(agent, task, seed, curve) for task in tasks if name in meant[agent, task]]
        matched += own
        if not own:
            unknown[name] = None
    listed = ", ".join(unknown)
    if not matched:
        raise UsageError(
            f"{file} has curves only for {listed}, and the runs are on {', '.join(sorted(tasks))}."
        )
    if unknown:
        listed = textwrap.shorten(listed, 120)
        say(f"These tasks of {file} have no run beside them, and are left out: {listed}.")
    return matched


def read_curves(file: Path, budgets: Mapping[str, float]) -> list[OutsideRun]:
    """A run for each agent, task and seed.

    `budgets` has the most steps of the report's own runs, for each of their tasks. If there are any, other
    tasks are left out, and longer curves are cut, so that scores are compared at the same step.
    """
    if not budgets:
        return [
            OutsideRun(file, agent, _GAMES.get(_game(name), name), seed, curve)
            for (agent, name, seed), curve in _curves_in(file).items()
        ]
    runs, is_cut = [], False
    for agent, task, seed, curve in _on_tasks(file, budgets):
        points = _cut_at(budgets[task], curve)
        is_cut |= points is not curve
        runs.append(OutsideRun(file, agent, task, seed, points))
    if is_cut:
        say(f"The curves of {file} are cut where the runs end, so that scores are compared at the same step.")
    return runs


def name_apart(runs: Sequence[Run]) -> None:
    """Adds the file's name to a table's agent, if runs or another table have it on one of its tasks."""
    sources = collections.defaultdict(set)
    for run in runs:
        sources[run.agent, run.task].add(run.folder)
    outside = [run for run in runs if isinstance(run, OutsideRun)]
    clashing = {(run.folder, run.agent) for run in outside if len(sources[run.agent, run.task]) > 1}
    for run in outside:
        if (run.folder, run.agent) in clashing:
            run.agent += f" ({run.folder})"
