"""The runs of a report, grouped so that they differ only in their seed, and summaries over seeds."""

import collections
import contextlib
import functools
import json
import math
import os
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repertory.envs import wrappers
from repertory.job.resolve import OWN_DATASET
from repertory.launch.supervision import display
from repertory.runtime import file_io
from repertory.runtime.console import say
from repertory.store import metrics_file, run_description, run_folder
from repertory.store.metrics_file import SUCCESS_BESIDE
from repertory.store.result import read_result
from repertory.workflows import advice, changes
from repertory.workflows.changes import ENV_ARGUMENT

BOOTSTRAP_RESAMPLES, _CURVE_POINTS = 2000, 120
# Runs that differ only in these settings count as seeds of one experiment.
_NOT_COMPARED = {"seed", "port", "replay_host", "ray_address", "profile", "stall_timeout", "max_restarts"}
_NOT_COMPARED |= {"checkpoint_every", "checkpoint_replay", "keep_checkpoints"}
# The machine chooses these, so they count only if a sweep has varied them. The total, `envs`, always does.
_PLACEMENT = {"launcher", "actors", "envs_per_actor", "inference", "replay_on"}
_SHAPE_THE_ENV = ("env_kwargs", "wrapper", "randomise", "eval_env", "eval_env_kwargs")
_PATHS = ("dataset", "init_from", "teacher", "randomise", "eval_env")
RETURNS = {"eval_return": "Evaluation return", "episode_return": "Training return"}
SUCCESS_RATES = {"eval_success": "Evaluation success rate", "episode_success": "Training success rate"}
_AGAINST = {
    "eval_return": "Return against a random opponent",
    "eval_return/earlier_versions": "Return against earlier versions",
}
COUNT_NAMES = {"env_steps": "environment steps", "updates": "updates", "seconds": "seconds"}


class Curve(NamedTuple):
    """Points sorted by x. A curve over several seeds also has the bounds of a confidence interval."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without the lowest and the highest `n // 4` of its `n` values."""
    cut = values.shape[-1] // 4
    return np.sort(values, axis=-1)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def interval(values: np.ndarray) -> np.ndarray:
    """The low and the high end of the interquartile mean's 95% percentile bootstrap interval."""
    return np.percentile(np.sort(values, axis=-1) @ _weights_of_ranks(values.shape[-1]), [2.5, 97.5], axis=-1)


@functools.cache
def _weights_of_ranks(count: int) -> np.ndarray:
    """[count, resamples] weights of sorted values in each resample's interquartile mean.

    To resample ranks is to resample values, and it needs no sort for each point of each curve.
    """
    ranks = np.sort(np.random.default_rng(0).integers(count, size=(BOOTSTRAP_RESAMPLES, count)))
    kept = ranks[:, count // 4 : count - count // 4]
    return np.array([np.bincount(each, minlength=count) for each in kept]).T / kept.shape[1]


def thinned(points: Sequence[tuple[float, float]] | np.ndarray) -> Curve:
    """Averages neighbouring points, so that a long run's report is no larger than a short run's."""
    count = min(_CURVE_POINTS, len(points))
    sizes = len(points) // count + (np.arange(count) < len(points) % count)
    return Curve(*np.add.reduceat(np.array(points, float), np.cumsum(sizes) - sizes).T / sizes)


def combined(curves: Sequence[Curve], whole_range: bool = False) -> Curve:
    """The interquartile mean of several seeds' curves, over the range of x that all of them cover.

    If they have no range in common, the result is one point, to which each curve gives its nearest value.
    With `whole_range`, it covers the range that any of them covers, and each gives its nearest value outside
    its own. That suits seconds, in which the seeds of a short run may hardly overlap.
    """
    if len(curves) == 1:
        return curves[0]
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    if whole_range:
        start, end = min(curve.x[0] for curve in curves), max(curve.x[-1] for curve in curves)
    x = np.linspace(start, end, _CURVE_POINTS) if start < end else np.array([(start + end) / 2])
    values = np.transpose([np.interp(x, curve.x, curve.y) for curve in curves])
    return Curve(x, interquartile_mean(values), *interval(values))


def flat_settings(out: Path) -> dict[str, Any]:
    """A run's settings, with the agent's as `agent.NAME`."""
    return run_folder.flattened(run_folder.settings_in_effect(out))


def differing_settings(settings: Sequence[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each if name not in _NOT_COMPARED)
    return [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]


class Run:
    """What a report shows of one run folder."""

    def __init__(self, out: Path) -> None:
        description, self.settings = run_description.read(out), flat_settings(out)
        metrics = metrics_file.RunSeries(out)
        if metrics.unreadable:
            say(f"{metrics.unreadable:,} lines of {out / 'metrics.jsonl'} cannot be read, and are left out.")
        self.folder, self.series, self.last = str(out), metrics.series, metrics.last
        self.agent, _, self.task = description.title.rpartition(" on ")
        self.checksums = description.checksums
        # A run may lack fingerprints, and then only the Gymnasium spec tells one lambda from another.
        spec = None if description.env else description.env_spec
        self.agent_and_env: list[Any] = [description.identity, self.title, spec]
        # A dataset that was passed as arrays has no name, so its checksum identifies it.
        with (
            contextlib.suppress(OSError, zipfile.BadZipFile),
            zipfile.ZipFile(out / OWN_DATASET) as archive,
        ):
            self.settings["dataset"] = f"arrays {sum(each.CRC for each in archive.infolist()):x}"
        self.offline = self.settings.get("actors") == 0 and self.settings.get("port", "none") == "none"
        sizes = self.settings.get("actors"), self.settings.get("envs_per_actor")
        if all(isinstance(each, int) for each in sizes):
            self.settings["envs"] = math.prod(sizes)
        self.history = list(file_io.read_json_lines(out / metrics_file.HISTORY))
        self.restarts = sum(row.get("event") == "restart" for row in self.history)
        result = read_result(out)
        self.result = vars(result) if result else {"status": "live, or crashed"}
        self.advice = advice.about(self.last, self.settings) if display.bottleneck(self.last) else ""

    @property
    def title(self) -> str:
        return f"{self.agent} on {self.task}"

    @property
    def has_finished(self) -> bool:
        return self.result.get("status") == "finished"

    def count_unflagged_as_failures(self, rates: Collection[str]) -> None:
        """`rates` are the success rates that this run's environment is known to give."""

        def rows_with(name: str) -> float:
            return self.series[name].weight.sum() if name in self.series else 0

        if with_gaps := [name for name in rates if rows_with(name) < rows_with(SUCCESS_BESIDE[name])]:
            metrics = metrics_file.RunSeries(Path(self.folder), with_gaps)
            self.series, self.last = metrics.series, metrics.last

    def curve(self, name: str, x: str, y: str = "value") -> Curve:
        """A metric against one of the counts. With `y`, it is another count at the metric's points."""
        series = self.series[name]
        return thinned(np.column_stack([getattr(series, x), getattr(series, y)]))

    def score(self, name: str) -> float | None:
        """The last evaluation's value, or a training metric's mean over the last tenth of the rows."""
        if name.startswith("eval_") or name not in self.series:
            return self.last.get(name)
        *_, value, weight = self.series[name]
        rows_after = weight.sum() - np.cumsum(weight)
        in_tail = np.clip(math.ceil(weight.sum() / 10) - rows_after, 0, weight)
        return float(np.average(value, weights=in_tail))


class Group:
    """Runs that differ only in their seed. They share a score and a line in each chart.

    Attributes:
        counted: the runs that have finished, or all if none has. An unfinished seed's score is not final, and
            the combined curve would stop where it stopped.
        differences: the settings that tell this group from the agent's others on any one task.
        label: its name on a page.
        legend: its name beside the others on the same environment.
        colour: the number of its colour on a page, which the same method has on every task.
    """

    def __init__(self, runs: list[Run], differences: Sequence[str]) -> None:
        self.runs, self.differences = runs, differences
        self.counted = [run for run in runs if run.has_finished] or runs
        self.agent, self.env = runs[0].agent, runs[0].task
        self.label = ", ".join([runs[0].title, *differences[:4], *["..."] * (len(differences) > 4)])
        self.legend = self.label
        self.measure, self.colour = "", 0
        self.score: float | None = None
        self.interval: list[float] | None = None

    def choose_score(self, titles: dict[str, str]) -> None:
        """Scores the group by the first of these metrics that it has."""
        for name, title in titles.items():
            if scores := [score for run in self.counted if (score := run.score(name)) is not None]:
                self.measure = title.lower() if title != name else name
                if name == "eval_return" and any(run.last.get("eval_capped") for run in self.counted):
                    self.measure += ", of episodes that were cut short"
                self.score = float(interquartile_mean(np.array(scores)))
                self.interval = interval(np.array(scores)).tolist() if len(scores) > 1 else None
                return

    def count(self, x: str | None) -> str:
        """The count that a metric is shown against, unless the user has chosen `x`."""
        return x or ("updates" if self.runs[0].offline else "env_steps")

    def seeds_with(self, name: str) -> list[Run]:
        return [run for run in self.counted if name in run.series]

    def curve(self, name: str, x: str | None, y: str = "value") -> Curve | None:
        curves = [run.curve(name, self.count(x), y) for run in self.seeds_with(name)]
        curves = [each for each in curves if np.isfinite(each.x).all()]  # A table may lack that count.
        return combined(curves, whole_range=x == "seconds") if curves else None


def titles(groups: Sequence[Group]) -> dict[str, str]:
    """The returns and the success rates that the runs may have, in order, with a title for each."""
    runs = [run for group in groups for run in group.runs]
    found = dict(RETURNS)
    for name in sorted({name for run in runs for name in run.series}):
        kind, _, whose = name.partition("/")
        if kind in RETURNS and whose:
            found[name] = _AGAINST.get(name, f"{RETURNS[kind]} of {whose}")
    if all(run.settings["self_play"] is True for run in runs):
        found = _AGAINST | {name: title for name, title in found.items() if name not in _AGAINST}
    return found | SUCCESS_RATES


def _shown(name: str, value: Any, others: Sequence[Any]) -> str:
    """A setting for a legend. A path is shown without the folder that it shares with the others."""
    if name == "wrapper":
        value = ", ".join(map(wrappers.short_name, value)) or "none"
    elif name in _PATHS and str(value).startswith("/"):
        shared = os.path.commonpath([os.path.dirname(each) for each in others if str(each).startswith("/")])
        value = os.path.relpath(value, shared)
    return f"{name} = {value}"


def _number_repeats(groups: Sequence[Group], attribute: str) -> None:
    seen: collections.Counter[Any] = collections.Counter()
    for group in groups:
        seen[key := (group.env, getattr(group, attribute))] += 1
        setattr(group, attribute, key[1] + f" ({seen[key]})" * (seen[key] > 1))


def _fill_in_success_rates(runs: Sequence[Run]) -> None:
    """Some environments flag only a success. Another run on the same one may show that it does."""
    by_env: dict[str, list[Run]] = collections.defaultdict(list)
    for run in runs:
        env = [run.task, *map(run.settings.get, _SHAPE_THE_ENV)]
        by_env[json.dumps(env, sort_keys=True, default=str)].append(run)
    for alike in by_env.values():
        rates = [name for name in SUCCESS_BESIDE if any(name in run.series for run in alike)]
        for run in alike:
            run.count_unflagged_as_failures(rates)


def _join_seeds_of_sweeps(runs: Sequence[Run]) -> None:
    """A sweep may go on under another launcher, say. All seeds of a point then list every value in use."""
    points: dict[Any, list[Run]] = collections.defaultdict(list)
    for run in runs:
        if point := changes.sweep_point(Path(run.folder)):
            points[point].append(run)
    for seeds in points.values():
        # A seed that has met its goal keeps its budget when the sweep's is raised.
        has_goal = all(run.settings.get("stop_at_return", "none") != "none" for run in seeds)
        names = changes.MAY_CHANGE_IN_A_SWEEP - _NOT_COMPARED - (set() if has_goal else {"steps"})
        for name in names:
            if len(values := sorted({str(run.settings.get(name)) for run in seeds})) > 1:
                for run in seeds:
                    run.settings[name] = " or ".join(values)


def _separate_versions_of_files(runs: Sequence[Run]) -> None:
    """A file whose contents differ among runs of one agent and environment counts as a setting."""
    versions: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for run in runs:
        for name, digest in run.checksums.items():
            versions[run.title, name].add(digest)
    for run in runs:
        edited = [name for name in run.checksums if len(versions[run.title, name]) > 1]
        run.settings |= {f"checksum of {name}": run.checksums[name][:8] for name in edited}


def name_varied_tasks(runs: Sequence[Run]) -> None:
    """Each value of an argument that a sweep has varied by name is a task, and no longer a setting."""
    varied = {name for run in runs for name in changes.varied_in(Path(run.folder))}
    keys = sorted(name.removeprefix(ENV_ARGUMENT) for name in varied if name.startswith(ENV_ARGUMENT))
    for run in runs if keys else ():
        stored = run.settings.get("env_kwargs", {})
        rest = run.settings["env_kwargs"] = dict(json.loads(stored) if isinstance(stored, str) else stored)
        if own := [f"{key}={rest.pop(key)}" for key in keys if key in rest]:
            run.task += f" with {' '.join(own)}"
            run.agent_and_env.append(own)


def group(runs: Sequence[Run]) -> list[Group]:
    """The groups, in the order in which they first appear."""
    _fill_in_success_rates(runs)
    _join_seeds_of_sweeps(runs)
    _separate_versions_of_files(runs)
    found: dict[tuple[str, int], list[Run]] = {}
    seen: collections.Counter[Any] = collections.Counter()
    for run in runs:
        ignored = _NOT_COMPARED | (_PLACEMENT - changes.varied_in(Path(run.folder)))
        essential = {name: value for name, value in run.settings.items() if name not in ignored}
        key = json.dumps([run.agent_and_env, essential], sort_keys=True, default=str)
        # A repeated seed starts another experiment, because the code may have changed between the runs.
        seed = str(run.settings.get("seed"))
        found.setdefault((key, seen[key, seed]), []).append(run)
        seen[key, seed] += 1

    # A setting that tells an agent's runs apart on one task is shown on all, so that a method has one name.
    telling: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for first, *_ in found.values():
        alike = [each.settings for each in runs if each.agent_and_env == first.agent_and_env]
        telling[first.agent] |= dict.fromkeys(differing_settings(alike))

    def differences(run: Run) -> list[str]:
        alike = [each.settings for each in runs if each.agent == run.agent]
        names = [name for name in telling[run.agent] if name in run.settings]
        return [_shown(name, run.settings[name], [each.get(name) for each in alike]) for name in names]

    groups = [Group(members, differences(members[0])) for members in found.values()]
    has_other_agent = len({each.agent for each in groups}) > 1
    for each in groups:
        each.legend = ", ".join(
            [each.agent] * (has_other_agent or not each.differences) + [*each.differences]
        )
    _number_repeats(groups, "label")
    _number_repeats(groups, "legend")
    legends = list(dict.fromkeys(each.legend for each in groups))
    for each in groups:
        each.colour = legends.index(each.legend)
    return groups


def folders_in(folders: Sequence[Path]) -> list[Path]:
    """Each run folder itself, and the run folders directly in any other one, such as a sweep's."""
    inside = {out: [out] if run_description.exists(out) else run_description.runs_in(out) for out in folders}
    found = {run.resolve(): run for runs in inside.values() for run in runs}
    for out in folders if found else ():  # A pattern such as `runs/*` often matches other things too.
        if not inside[out]:
            say(f"{out} is not a run folder, so it is left out.")
    return list(found.values() or folders)
