"""The CSV files that a report reads: each task's random and reference scores, and someone else's curves."""

import collections
import csv
import io
import math
import re
from collections.abc import Collection, Iterator, Sequence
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
        yield row


def _game(name: str) -> str:
    """`ALE/MsPacman-v5`, `MsPacmanNoFrameskip-v4` and `ms_pacman` are one game."""
    return re.sub(r"^(ale|envpool)/|(noframeskip|deterministic)?-v[45]$|[_ ]", "", name.lower())


def _same_task(name: str, task: str) -> bool:
    """Whether a table's `name` means a report's `task`, whose title may lack the id's namespace."""
    return (
        task.lower() in (name.lower(), origins.short_name(name).lower())
        or _game(name) == _game(task) in _GAMES
    )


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
_GAMES = set(map(_game, _ATARI))


def scores_of(task: str, given: dict[str, tuple[float, float]]) -> tuple[float, float] | None:
    """A task with varied arguments takes its own row, or else its environment's. Atari's come last."""
    for table in given, _ATARI if re.search(r"-v[45]\b", task) else {}:
        for own in task, task.partition(" with ")[0]:
            if found := [scores for name, scores in table.items() if _same_task(name, own)]:
                return found[0]
    return None


class OutsideRun(Run):
    """One seed of someone else's curve, which stands for both the evaluation and the training return."""

    def __init__(self, file: Path, agent: str, task: str, seed: str, points: list[list[float]]) -> None:
        *counts, values = np.array(sorted(points)).T
        self.series = dict.fromkeys(RETURNS, Series(*counts, values, np.ones(len(values))))  # type: ignore[call-arg]
        self.last = dict(
            zip([*COUNTS, *RETURNS], [*(each[-1] for each in counts), *[values[-1]] * 2], strict=True)
        )
        self.last = {name: float(value) for name, value in self.last.items() if not np.isnan(value)}
        self.folder, self.title, self.checksums = str(file), f"{agent} on {task}", {}
        self.agent_and_env, self.settings = [str(file), self.title], {"seed": seed, "self_play": False}
        self.offline, self.history, self.restarts, self.advice = False, [], 0, "It is from a table."
        self.result = {"status": "finished"}


def read_curves(file: Path, tasks: Collection[str]) -> list[OutsideRun]:
    """A run for each agent, task and seed. Beside runs on some `tasks`, any other task is left out."""
    points: dict[Any, list[list[float]]] = collections.defaultdict(list)
    for row in _rows(file, ["env", "env_steps", "return"]):
        counts = [row.number(name) if name in row else math.nan for name in COUNTS]
        points[row.get("agent") or file.stem, row["env"], row.get("seed", "")].append(
            [*counts, row.number("return")]
        )
    runs, unknown = [], dict[str, None]()
    for (agent, name, seed), curve in points.items():
        if len({point[0] for point in curve}) < len(curve):
            raise UsageError(
                f"{file} has two returns of {agent} on {name} at the same step. Tell them apart with a "
                "column named seed or agent."
            )
        if own := [task for task in tasks if _same_task(name, task)] if tasks else [name]:
            runs += [OutsideRun(file, agent, task, seed, curve) for task in own]
        else:
            unknown[name] = None
    if unknown:
        why = f"the runs are on {', '.join(sorted(tasks))}"
        if not runs:
            raise UsageError(f"{file} has curves only for {', '.join(unknown)}, and {why}.")
        say(f"{len(unknown):,} of the tasks in {file} have no run beside them, and are left out.")
    return runs
