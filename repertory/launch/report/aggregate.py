"""Summaries over seeds, as in Agarwal et al. 2021 (arXiv 2108.13264)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BOOTSTRAP_RESAMPLES, _CURVE_POINTS = 2000, 120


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
    picks = np.random.default_rng(0).integers(values.shape[-1], size=(_BOOTSTRAP_RESAMPLES, values.shape[-1]))
    return np.percentile(interquartile_mean(values[..., picks]), [2.5, 97.5], axis=-1)


def thinned(points: Sequence[tuple[float, float]] | np.ndarray) -> Curve:
    """Averages neighbouring points, so that a long run's report is no larger than a short run's."""
    parts = np.array_split(np.array(points, float), min(_CURVE_POINTS, len(points)))
    return Curve(*np.transpose([part.mean(axis=0) for part in parts]))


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
