"""Lays curves out as the coordinates and labels of an SVG chart. The template draws it and escapes its text.

matplotlib chooses the ticks, formats their labels and maps data to coordinates. It does not draw, because
every run ends by writing a report: importing matplotlib's Figure and drawing 18 charts adds 0.85 s, against
0.15 s for the ticker alone. matplotlib is imported only when a chart is made.
"""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from repertory.launch.report.aggregate import Curve

# The edges of the plotting area, in the SVG's coordinates.
LEFT, RIGHT, TOP, BOTTOM = 56, 428, 10, 200


def import_matplotlib() -> None:
    """Imports matplotlib even if MPLBACKEND names a backend that is not installed, which would be an error.

    A run inherits such a value when a notebook starts it in another virtual environment.
    """
    if "matplotlib" in sys.modules or not os.environ.get("MPLBACKEND"):
        return
    backend = os.environ.pop("MPLBACKEND")
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with contextlib.suppress(ValueError):  # A valid backend still applies to the user's own plots.
        matplotlib.rcParams.update({"backend": backend})


def _axis(low: float, high: float) -> tuple[np.ndarray, list[str]]:
    """Ticks at round numbers, and their labels. The first and the last tick enclose the range."""
    from matplotlib import ticker

    locator = ticker.MaxNLocator(nbins=6, steps=[1, 2, 5, 10])
    if np.isclose(low, high, rtol=1e-4, atol=1e-12):  # Labels have six digits, too few for such a range.
        middle = (low + high) / 2 if abs(high) > 1e-10 else 0.0
        low, high = locator.nonsingular(middle, middle)
    ticks = np.array(locator.tick_values(low, high))
    step = ticks[1] - ticks[0]
    ticks[np.abs(ticks) < step / 2] = 0  # Rounding can leave this tick at 1e-17.
    # Step counts read best as 20k or 1.5M. Other prefixes, as in 500m for 0.5, would confuse.
    formatter: ticker.Formatter = ticker.StrMethodFormatter("{x:.6g}")
    if step >= 500 and np.abs(ticks).max() < 1e12:
        formatter = ticker.EngFormatter(sep="", usetex=False, useMathText=False)
    return ticks, [formatter(tick) for tick in ticks]


def chart(title: str, x_label: str, curves: Mapping[int, Curve]) -> dict[str, Any]:
    """All that the template needs to draw one chart. Each curve's key is the number of its colour."""
    import_matplotlib()
    from matplotlib.transforms import Bbox, BboxTransform

    heights = np.concatenate([part for curve in curves.values() for part in curve[1:] if part is not None])
    start, end = min(curve.x[0] for curve in curves.values()), max(curve.x[-1] for curve in curves.values())
    # Most of a short run's seconds pass before its first row, which would squeeze the curves to the right.
    x_ticks, x_labels = _axis(start if end / 2 < start < end else 0, end)
    y_ticks, y_labels = _axis(heights.min(), heights.max())
    data_to_svg = BboxTransform(
        Bbox.from_extents(x_ticks[0], y_ticks[0], x_ticks[-1], y_ticks[-1]),
        Bbox.from_extents(LEFT, BOTTOM, RIGHT, TOP),
    )

    def coordinates(x: Any, y: Any) -> np.ndarray:
        return data_to_svg.transform(np.column_stack(np.broadcast_arrays(x, y))).round(1)

    def points(x: np.ndarray, y: np.ndarray) -> str:
        return " ".join(f"{across},{down}" for across, down in coordinates(x, y))

    lines = []
    for colour, (x, y, low, high) in curves.items():
        band = "" if low is None or high is None else f"{points(x, low)} {points(x[::-1], high[::-1])}"
        lines.append({"colour": colour, "points": points(x, y), "band": band, "end": coordinates(x, y)[-1]})
    return {
        "title": title,
        "x_label": x_label,
        "lines": lines,
        "x_ticks": list(zip(coordinates(x_ticks, y_ticks[0])[:, 0], x_labels, strict=True)),
        "y_ticks": list(zip(coordinates(x_ticks[0], y_ticks)[:, 1], y_labels, strict=True)),
    }
