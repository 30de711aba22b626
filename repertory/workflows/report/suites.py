"""Scores over several tasks: the normalised interquartile mean, and the performance profile.

Both follow Agarwal et al. 2021 (arXiv 2108.13264). Intervals come from resampling the seeds of each task.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from repertory.core.errors import UsageError
from repertory.runtime.console import say
from repertory.workflows.report import user_tables
from repertory.workflows.report.run_groups import BOOTSTRAP_RESAMPLES, Curve, Group

_POINTS, _THRESHOLDS = 50, 200


class Summary(NamedTuple):
    """One method over all tasks.

    Attributes:
        group: its first group, whose legend and colour it shares.
        steps: the mean of its runs' environment steps.
        score: the interquartile mean of its runs' final normalised scores.
        interval: that one's 95% interval, unless every task has a single seed.
        curve: the same over the range of steps that all of its runs cover, if they have one.
        profile: the share of its runs whose final score is above each threshold.
    """

    group: Group
    runs: int
    steps: float
    score: float
    interval: list[float] | None
    curve: Curve | None
    profile: Curve


class Suite(NamedTuple):
    """The methods that have finished every task, and the metric that they are scored by."""

    tasks: int
    metric: str
    summaries: list[Summary]


def run_weights(seeds: Sequence[int]) -> np.ndarray:
    """Each run's share of the whole, as [1 + resamples, runs]. The first row has the runs as they are.

    Every task counts the same, however many `seeds` it has.
    """
    random = np.random.default_rng(0)
    draws = [random.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_RESAMPLES) for count in seeds]
    return np.hstack([np.vstack([np.ones(n), each]) / n for n, each in zip(seeds, draws, strict=True)]) / len(
        seeds
    )


def weighted_interquartile_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of weights. With equal weights, it is `run_groups.interquartile_mean`."""
    order, cut = np.argsort(values), len(values) // 4 / len(values)
    below = np.clip(np.cumsum(weights[:, order], axis=1), cut, 1 - cut)
    return np.diff(below, axis=1, prepend=cut) @ values[order] / (1 - 2 * cut)


def _with_interval(x: np.ndarray, estimates: np.ndarray, has_seeds: bool) -> Curve:
    """From [points, 1 + resamples] estimates."""
    return Curve(
        x, estimates[:, 0], *(np.percentile(estimates[:, 1:], [2.5, 97.5], axis=1) if has_seeds else ())
    )


def _finals(groups: Sequence[Group], metric: str, scales: dict[str, tuple[float, float]]) -> np.ndarray:
    return np.array(
        [
            _normalised(run.score(metric), scales[each.env])
            for each in groups
            for run in each.seeds_with(metric)
        ]
    )


def _normalised(score: np.ndarray | float | None, scale: tuple[float, float]) -> np.ndarray:
    return (np.asarray(score) - scale[0]) / (scale[1] - scale[0])


def _summary(
    groups: Sequence[Group],
    metric: str,
    x: str | None,
    scales: dict[str, tuple[float, float]],
    levels: np.ndarray,
) -> Summary:
    finals, weights = (
        _finals(groups, metric, scales),
        run_weights([len(each.seeds_with(metric)) for each in groups]),
    )
    has_seeds = len(finals) > len(groups)
    final = _with_interval(np.zeros(1), weighted_interquartile_mean(finals, weights)[None], has_seeds)
    curves = [
        (run.curve(metric, each.count(x)), scales[each.env])
        for each in groups
        for run in each.seeds_with(metric)
    ]
    start, end = np.max([each.x[0] for each, _ in curves]), np.min([each.x[-1] for each, _ in curves])
    curve = None
    if start <= end:
        counts = np.unique(np.linspace(start, end, _POINTS))
        values = np.transpose(
            [_normalised(np.interp(counts, each.x, each.y), scale) for each, scale in curves]
        )
        estimates = np.array([weighted_interquartile_mean(each, weights) for each in values])
        curve = _with_interval(counts, estimates, has_seeds)
    profile = _with_interval(levels, (finals > levels[:, None]) @ weights.T, has_seeds)
    interval = [float(each[0]) for each in final[2:] if each is not None] or None
    steps = np.mean([run.last.get("env_steps", 0) for each in groups for run in each.seeds_with(metric)])
    return Summary(groups[0], len(finals), float(steps), float(final.y[0]), interval, curve, profile)


def summarise(
    groups: Sequence[Group], metric: str, x: str | None, given: dict[str, tuple[float, float]]
) -> Suite | None:
    """There is none for a single task, or for one with no scores to normalise by if none were `given`."""
    tasks = list(dict.fromkeys(each.env for each in groups))
    scales = {task: scale for task in tasks if (scale := user_tables.scores_of(task, given))}
    lacking = ", ".join(task for task in tasks if task not in scales)
    if given and lacking:
        raise UsageError(f"--scores has no row for {lacking}. It has {', '.join(given)}.")
    if len(tasks) < 2 or lacking:
        if given:
            say("--scores has no effect, since the runs are all on one task.")
        elif scales and lacking:
            say(f"For a score over all tasks, give --scores with a row for {lacking}.")
        return None
    methods: dict[str, list[Group]] = {}
    for each in groups:
        own = methods.setdefault(each.legend, [])
        if any(run.has_finished for run in each.seeds_with(metric)):
            own.append(each)
    for name in [name for name, own in methods.items() if sorted(each.env for each in own) != sorted(tasks)]:
        count = len(methods.pop(name))
        say(f"{name} has finished {count} of the {len(tasks)} tasks, so it has no score over them all.")
    if not methods:
        return None
    finals = np.concatenate([_finals(own, metric, scales) for own in methods.values()])
    # A few games' scores are a hundred times a human's, and would leave no room for the rest.
    low, high = min(0, finals.min()), max(1, min(finals.max(), 2 * np.percentile(finals, 75)))
    levels = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), _THRESHOLDS)
    summaries = [_summary(own, metric, x, scales, levels) for own in methods.values()]
    if max(each.steps for each in summaries) > 1.1 * min(each.steps for each in summaries):
        listed = "; ".join(f"{each.group.legend}: {each.steps:,.0f}" for each in summaries)
        say(f"The final scores over all tasks come after different numbers of steps. {listed}.")
    return Suite(len(tasks), metric, summaries)
