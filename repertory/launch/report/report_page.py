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
from repertory.launch.lookup.env_info import EnvRules
from repertory.launch.records import bottleneck, json_lines, run_folder
from repertory.launch.report import aggregate, charts, metric_series

# Runs that differ only in these settings count as seeds of one experiment.
_NOT_COMPARED = {"seed", "port", "replay_host", "ray_address", "profile", "stall_timeout", "max_restarts"}
_NOT_COMPARED |= {"checkpoint_every", "checkpoint_replay", "keep_checkpoints"}
_RETURNS = {"eval_return": "Evaluation return", "episode_return": "Training return"}
_COUNTS = ("env_steps", "updates", "seconds", "episodes", "epoch", "eval_env_steps", "eval_updates")
_RATES = {"steps_per_second": "Steps a second", "updates_per_second": "Updates a second"}


class _Run:
    """What the report shows of one run folder."""

    def __init__(self, out: Path) -> None:
        description, stored = run_folder.describe(out), run_folder.settings(out)
        agent, metrics = stored.pop("agent"), metric_series.RunSeries(out)
        if metrics.unreadable:
            say(f"{metrics.unreadable:,} lines of {out / 'metrics.jsonl'} cannot be read, and are left out.")
        self.folder, self.series, self.last = str(out), metrics.series, metrics.last
        self.title = description["title"] or f"{description['agent']} on {description['env']}"
        self.agent_and_env = [description[name] for name in ("agent", "env", "fingerprints")]
        # Format 1 has no fingerprints, so there only the Gymnasium spec tells one lambda from another.
        self.agent_and_env += [self.title, None if description["env"] else description["env_spec"]]
        self.settings = {**dict.fromkeys(EnvRules._fields, False), **stored}
        self.settings.update({f"agent.{name}": value for name, value in agent.items()})
        # A dataset that was passed as arrays has no name, so its checksum identifies it.
        with (
            contextlib.suppress(OSError, zipfile.BadZipFile),
            zipfile.ZipFile(out / OWN_DATASET) as archive,
        ):
            self.settings["dataset"] = f"arrays {sum(each.CRC for each in archive.infolist()):x}"
        self.offline = stored.get("actors") == 0 and stored.get("port", "none") == "none"
        self.history = list(json_lines.read(out / "history.jsonl"))
        self.restarts = sum(row.get("event") == "restart" for row in self.history)
        result = run_folder.read_result(out)
        self.result = vars(result) if result else {"status": "live, or crashed"}
        self.advice = bottleneck.advice(self.last, agent) if bottleneck.name(self.last) else ""

    def curve(self, name: str, by_time: bool = False) -> aggregate.Curve | None:
        if (series := self.series.get(name)) is None:
            return None
        x = series.seconds if by_time else series.updates if self.offline else series.env_steps
        return aggregate.thinned(np.column_stack([x, series.value]))

    def score(self, name: str) -> float | None:
        """The last evaluation's return, or the mean training return over the last tenth of the rows."""
        if name == "eval_return" or name not in self.series:
            return self.last.get(name)
        *_, value, weight = self.series[name]
        rows_after = weight.sum() - np.cumsum(weight)
        in_tail = np.clip(math.ceil(weight.sum() / 10) - rows_after, 0, weight)
        return float(np.average(value, weights=in_tail))


class _Experiment:
    """Runs that differ only in their seed. They share a score and a line in each chart.

    Args:
        differing: the settings that tell this experiment from others with the same agent and environment.
    """

    def __init__(self, runs: list[_Run], differing: Sequence[str]) -> None:
        self.runs, first = runs, runs[0]
        # Unfinished seeds are left out if any seed has finished. Their scores are not final, and the combined
        # curve would stop where they stopped.
        self.counted = [run for run in runs if run.result.get("status") == "finished"] or runs
        shown = [f"{name} = {first.settings[name]}" for name in differing if name in first.settings]
        self.label = ", ".join([first.title, *shown[:4], *["..."] * (len(shown) > 4)])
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
        seed = str(run.settings.get("seed"))
        found.setdefault((key, seen[key, seed]), []).append(run)
        seen[key, seed] += 1

    def differing(run: _Run) -> list[str]:
        alike = [each for each in runs if each.agent_and_env == run.agent_and_env]
        names = [name for name in run.settings if name not in _NOT_COMPARED]
        return [
            name for name in names if any(each.settings.get(name) != run.settings[name] for each in alike)
        ]

    experiments = [_Experiment(members, differing(members[0])) for members in found.values()]
    labels: collections.Counter[str] = collections.Counter()
    for each in experiments:
        labels[each.label] += 1
        each.label += f" ({labels[each.label]})" * (labels[each.label] > 1)
    return experiments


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
                    curves[colour] = aggregate.combined(seeds, whole_range=by_time)
            if curves:
                yield charts.chart(title, "seconds" if by_time else ", or ".join(sorted(units)), curves)


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _runs_in(folder: Path) -> list[Path]:
    """A run folder itself, or the run folders directly in another one, such as a sweep's."""
    return (
        [folder]
        if (folder / "run.json").is_file()
        else sorted(each.parent for each in folder.glob("*/run.json"))
    )


def write(folders: Sequence[Path], file: Path | None) -> Path:
    """Writes the report, and returns its path.

    Without `file`, one run's report goes into its run folder, and a comparison goes into the current folder.
    """
    inside = {out: _runs_in(out) for out in folders}
    found = {run.resolve(): run for runs in inside.values() for run in runs}
    for out in folders if found else ():  # A pattern such as `runs/*` often matches other things too.
        if not inside[out]:
            say(f"{out} is not a run folder, so it is left out.")
    runs = [_Run(out) for out in found.values() or folders]
    groups, file = (
        _group_by_experiment(runs),
        file or (folders[0] if len(folders) == 1 else Path()) / "report.html",
    )
    output_files.check(file, ".html", "a web page")
    names = sorted({name for run in runs for name in run.series})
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
