"""Writes `report.html` for one run, or for several side by side.

It only reads the runs' files, so a run may be finished, still going or crashed.
"""

import collections
import contextlib
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from repertory.core.storage import file_io
from repertory.launch.base import output_files
from repertory.launch.base.console import say
from repertory.launch.job.resolve import OWN_DATASET
from repertory.launch.records import bottleneck, json_lines, run_folder
from repertory.launch.report import aggregate, charts
from repertory.launch.settings import settings_file

# Runs that differ only in these settings count as seeds of one experiment.
_NOT_COMPARED = {"seed", "port", "replay_host", "ray_address", "profile", "stall_timeout", "max_restarts"}
_NOT_COMPARED |= {"checkpoint_every", "checkpoint_replay", "keep_checkpoints"}
_RETURNS = {"eval_return": "Evaluation return", "episode_return": "Training return"}
_COUNTS = ("env_steps", "updates", "seconds", "episodes", "epoch", "eval_env_steps", "eval_updates")
_RATES = {"steps_per_second": "Steps a second", "updates_per_second": "Updates a second"}


class _Run:
    """What the report shows of one run folder."""

    def __init__(self, out: Path) -> None:
        description, stored = run_folder.describe(out), dict(settings_file.read_file(out / "config.toml"))
        agent = stored.pop("agent", {})
        self.folder, self.rows = str(out), list(json_lines.read(out / "metrics.jsonl"))
        self.title = description.get("title") or f"{description['agent']} on {description['env']}"
        self.agent_and_env = self.title, description["agent"], description["env"]
        self.settings = {**stored, **{f"agent.{name}": value for name, value in agent.items()}}
        # A dataset that was passed as arrays has no name, so its checksum identifies it.
        with (
            contextlib.suppress(OSError, zipfile.BadZipFile),
            zipfile.ZipFile(out / OWN_DATASET) as archive,
        ):
            self.settings["dataset"] = f"arrays {sum(each.CRC for each in archive.infolist()):x}"
        self.offline = stored.get("actors") == 0 and stored.get("port", "none") == "none"
        self.history, self.last = list(json_lines.read(out / "history.jsonl")), (self.rows or [{}])[-1]
        self.restarts = sum(row.get("event") == "restart" for row in self.history)
        self.result: dict[str, Any] = {"status": "live, or crashed"}
        with contextlib.suppress(OSError, ValueError):
            self.result = json.loads((out / "result.json").read_bytes())
        timed = [row for row in self.rows if bottleneck.name(row)]
        self.advice = bottleneck.advice(timed[-1], agent) if timed else ""

    def curve(self, name: str, by_time: bool = False) -> aggregate.Curve | None:
        x = "seconds" if by_time else "updates" if self.offline else "env_steps"
        rows = [row for row in self.rows if math.isfinite(row.get(name, math.nan))]
        # Throughput during the warm-up is not comparable, and the last row's rate covers no work.
        if name in _RATES:
            rows = [row for row in rows if row["updates"] and row[name]][1:]
        return (
            aggregate.thinned([(row.get(f"eval_{x}", row[x]), row[name]) for row in rows]) if rows else None
        )

    def score(self, name: str) -> float | None:
        """The last evaluation's return, or the mean training return over the last tenth of the rows."""
        values = [row[name] for row in self.rows if name in row]
        tail = values[-1:] if name == "eval_return" else values[-math.ceil(len(values) / 10) :]
        return float(np.mean(tail)) if tail else None


class _Experiment:
    """Runs that differ only in their seed. They share a score and a line in each chart.

    Args:
        differing: the settings that tell this experiment from others with the same agent and environment.
        repeat: how many earlier experiments have exactly the same settings.
    """

    def __init__(self, runs: list[_Run], differing: Sequence[str], repeat: int) -> None:
        self.runs, first = runs, runs[0]
        # Unfinished seeds are left out if any seed has finished. Their scores are not final, and the combined
        # curve would stop where they stopped.
        self.counted = [run for run in runs if run.result.get("status") == "finished"] or runs
        shown = [f"{name} = {first.settings[name]}" for name in differing if name in first.settings]
        self.label = ", ".join(
            [first.title, *shown[:4], *["..."] * (len(shown) > 4)]
        ) + f" ({repeat + 1})" * bool(repeat)
        self.measure, self.score, self.interval = "", None, None
        for name, words in _RETURNS.items():
            if scores := [score for run in self.counted if (score := run.score(name)) is not None]:
                self.measure, self.score = (
                    words.lower(),
                    float(aggregate.interquartile_mean(np.array(scores))),
                )
                self.interval = aggregate.interval(np.array(scores)).tolist() if len(scores) > 1 else None
                break


def _group_by_experiment(runs: Sequence[_Run]) -> list[_Experiment]:
    found: dict[tuple[str, int], list[_Run]] = {}
    seen: collections.Counter[Any] = collections.Counter()
    for run in runs:
        essential = {name: value for name, value in run.settings.items() if name not in _NOT_COMPARED}
        key = json.dumps([run.agent_and_env, essential], sort_keys=True, default=str)
        # A repeated seed starts another experiment, because the code may have changed between the runs.
        found.setdefault((key, seen[key, run.settings.get("seed")]), []).append(run)
        seen[key, run.settings.get("seed")] += 1

    def differing(run: _Run) -> list[str]:
        alike = [each for each in runs if each.agent_and_env == run.agent_and_env]
        names = [name for name in run.settings if name not in _NOT_COMPARED]
        return [
            name for name in names if any(each.settings.get(name) != run.settings[name] for each in alike)
        ]

    return [_Experiment(members, differing(members[0]), repeat) for (_, repeat), members in found.items()]


def _charts(
    groups: Sequence[_Experiment], titles: dict[str, str], by_time_choices: Sequence[bool] = (False,)
) -> Iterator[Any]:
    units = {"updates" if group.runs[0].offline else "environment steps" for group in groups}
    for name, title in titles.items():
        for by_time in by_time_choices:
            curves = {}
            for colour, group in enumerate(groups):
                if seeds := [
                    curve for run in group.counted if (curve := run.curve(name, by_time)) is not None
                ]:
                    curves[colour] = aggregate.combined(seeds)
            if curves:
                yield charts.chart(title, "seconds" if by_time else ", or ".join(sorted(units)), curves)


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def write(folders: Sequence[Path], file: Path | None) -> Path:
    """Writes the report, and returns its path.

    Without `file`, one run's report goes into its run folder, and a comparison goes into the current folder.
    """
    found = {out.resolve(): out for out in folders if (out / "run.json").is_file()}
    for out in folders if found else ():  # A pattern such as `runs/*` often matches other things too.
        if out.resolve() not in found:
            say(f"{out} is not a run folder, so it is left out.")
    runs = [_Run(out) for out in found.values() or folders]
    groups, file = (
        _group_by_experiment(runs),
        file or (folders[0] if len(folders) == 1 else Path()) / "report.html",
    )
    output_files.check(file)
    names = sorted({name for run in runs for row in run.rows for name in row})
    losses = {name: name for name in names if name.endswith("loss")}
    shown = {*losses, *_RETURNS, *_RATES, *_COUNTS}
    others = {name: name for name in names if name not in shown and not name.startswith("time/")}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.filters["entry"] = lambda values, name: str(values.get(name, ""))
    page = environment.get_template("report.html.jinja").render(
        groups=groups,
        runs=runs,
        box=charts,
        sections={
            "Learning": list(_charts(groups, _RETURNS, (False, True))),
            "Losses": list(_charts(groups, losses)),
            "Throughput": list(_charts(groups, _RATES, (True,))),
        },
        others=list(_charts(groups, others)),
        setting_names=list(dict.fromkeys(name for run in runs for name in run.settings)),
    )
    with output_files.writing(file):
        file_io.write(file, page.encode(errors="backslashreplace"))
    return file
