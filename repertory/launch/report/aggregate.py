"""Summaries over seeds, as in Agarwal et al. 2021 (arXiv 2108.13264)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES, _POINTS = 2000, 120


class Curve(NamedTuple):
    """Points in the order of x, and where there are several seeds, the bounds of an interval."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis: the mean without the lowest and the highest quarter, rounded down."""
    cut = values.shape[-1] // 4
    return np.sort(values, axis=-1)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def interval(values: np.ndarray) -> np.ndarray:
    """The low and the high end of the interquartile mean's 95% percentile bootstrap interval."""
    picks = np.random.default_rng(0).integers(values.shape[-1], size=(_RESAMPLES, values.shape[-1]))
    return np.percentile(interquartile_mean(values[..., picks]), [2.5, 97.5], axis=-1)


def thinned(points: Sequence[tuple[float, float]]) -> Curve:
    """Means of neighbours, so that a long run's page is no larger than a short one's."""
    parts = np.array_split(np.array(points, float), min(_POINTS, len(points)))
    return Curve(*np.transpose([part.mean(axis=0) for part in parts]))


def combined(curves: Sequence[Curve]) -> Curve:
    """Over the stretch that every seed covers. Runs that share none count from their nearest point."""
    if len(curves) == 1:
        return curves[0]
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.linspace(start, end, _POINTS) if start < end else np.array([(start + end) / 2])
    values = np.transpose([np.interp(x, curve.x, curve.y) for curve in curves])
    return Curve(x, interquartile_mean(values), *interval(values))
