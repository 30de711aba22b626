"""Curves as the numbers of an SVG chart. The template does the drawing, and the escaping."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from repertory.launch.report.aggregate import Curve

LEFT, RIGHT, TOP, BOTTOM = 56, 428, 10, 200


def _ticks(low: float, high: float) -> np.ndarray:
    """Round numbers, of which the first and the last enclose the range."""
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-6):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each * 6 >= (high - low) * (1 - 1e-9))
    return step * np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)


def _label(value: float, ticks: np.ndarray) -> str:
    size, suffix = next(
        pair for pair in ((1e6, "M"), (1e3, "k"), (0, "")) if ticks[1] - ticks[0] >= pair[0] / 2
    )
    return f"{value / (size or 1):.6g}{suffix}" if value else "0"


def chart(title: str, x_label: str, curves: Mapping[int, Curve]) -> dict[str, Any]:
    """`curves` are by the number of their colour."""
    heights = np.concatenate([part for curve in curves.values() for part in curve[1:] if part is not None])
    x_ticks = _ticks(0, max(curve.x[-1] for curve in curves.values()))
    y_ticks = _ticks(heights.min(), heights.max())

    def across(x: Any) -> Any:
        return np.interp(x, x_ticks[[0, -1]], [LEFT, RIGHT]).round(1)

    def up(y: Any) -> Any:
        return np.interp(y, y_ticks[[0, -1]], [BOTTOM, TOP]).round(1)

    def points(x: np.ndarray, y: np.ndarray) -> str:
        return " ".join(f"{a},{b}" for a, b in zip(across(x), up(y), strict=True))

    lines = []
    for colour, (x, y, low, high) in curves.items():
        band = "" if low is None or high is None else f"{points(x, low)} {points(x[::-1], high[::-1])}"
        lines.append(
            {"colour": colour, "points": points(x, y), "band": band, "end": (across(x[-1]), up(y[-1]))}
        )
    return {
        "title": title,
        "x_label": x_label,
        "lines": lines,
        "x_ticks": [(across(each), _label(each, x_ticks)) for each in x_ticks],
        "y_ticks": [(up(each), _label(each, y_ticks)) for each in y_ticks],
    }
