"""A report's curves: as SVG charts on a web page, and as a figure for a paper.

matplotlib draws the figure. For the page it only chooses the ticks, formats their labels and maps data to
coordinates, because every run ends by writing one: importing matplotlib's Figure and drawing 18 charts adds
0.85 s, against 0.15 s for the ticker alone. matplotlib is imported only when a chart is made.
"""

import contextlib
import io
import itertools
import os
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from repertory.runtime.console import say
from repertory.workflows.report.run_groups import (
    COUNT_NAMES,
    RETURNS,
    SUCCESS_RATES,
    Curve,
    Group,
    Run,
    titles,
)
from repertory.workflows.report.suites import Suite

# The edges of a chart's plotting area on the page, in the SVG's coordinates.
LEFT, RIGHT, TOP, BOTTOM = 56, 428, 10, 200
_COUNTS = ("env_steps", "updates", "seconds", "episodes", "epoch", "eval_env_steps", "eval_updates")
_RATES = {"steps_per_second": "Steps a second", "updates_per_second": "Updates a second"}
_MOST_TASKS_IN_DETAIL = 6  # With more, a page has only their learning curves. Each run has its own page.
# The figure's style.
_STYLE = {
    # Users' names are neither mathematics nor TeX, and they stay text that can be searched and edited.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8a8a2e")
_DASHES = ("-", "--", ":", "-.")
_NORMALISED, _PROFILE = "Normalised score", "Share of runs above that score"
_PANEL_INCHES, _LINE_INCHES, _CHARACTERS_PER_PANEL = (4.2, 2.9), 0.19, 56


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
    """All that the template needs to draw one chart. Each curve's key is the number of its group."""
    import_matplotlib()
    from matplotlib.transforms import Bbox, BboxTransform

    heights = np.concatenate([part for curve in curves.values() for part in curve[1:] if part is not None])
    start, end = min(curve.x[0] for curve in curves.values()), max(curve.x[-1] for curve in curves.values())
    # Most of a short run's seconds pass before its first row, which would squeeze the curves to the right.
    x_ticks, x_labels = _axis(start if end / 2 < start < end else min(start, 0), end)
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
    for group, (x, y, low, high) in curves.items():
        band = "" if low is None or high is None else f"{points(x, low)} {points(x[::-1], high[::-1])}"
        lines.append({"group": group, "points": points(x, y), "band": band, "end": coordinates(x, y)[-1]})
    return {
        "title": title,
        "x_label": x_label,
        "lines": lines,
        "x_ticks": list(zip(coordinates(x_ticks, y_ticks[0])[:, 0], x_labels, strict=True)),
        "y_ticks": list(zip(coordinates(x_ticks[0], y_ticks)[:, 1], y_labels, strict=True)),
    }


def _units(groups: Iterable[Group], x: str | None) -> str:
    return ", or ".join(sorted({COUNT_NAMES[group.count(x)] for group in groups}))


def _charts(groups: Sequence[Group], names: dict[str, str], counts: Sequence[str | None]) -> Iterator[Any]:
    """Tasks have scales of their own, so each has its own charts."""
    tasks = list(dict.fromkeys(group.env for group in groups))
    for (name, title), x, task in itertools.product(names.items(), counts, tasks):
        own = {number: group for number, group in enumerate(groups) if group.env == task}
        if curves := {number: curve for number, group in own.items() if (curve := group.curve(name, x))}:
            yield chart(f"{task}: " * (len(tasks) > 1) + title, _units(own.values(), x), curves)


def _suite_charts(groups: Sequence[Group], suite: Suite, x: str | None) -> Iterator[Any]:
    if curves := {groups.index(each.group): each.curve for each in suite.summaries if each.curve}:
        yield chart(f"{_NORMALISED}, interquartile mean", _units(groups, x), curves)
    profiles = {groups.index(each.group): each.profile for each in suite.summaries}
    yield chart(f"Performance profile: {_PROFILE.lower()}", _NORMALISED.lower(), profiles)


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def render_page(
    runs: Sequence[Run], groups: Sequence[Group], chosen: dict[str, str], x: str | None, suite: Suite | None
) -> bytes:
    """`chosen` has the title of each metric that the user has asked for. Those come first."""
    learning = {**chosen, **titles(groups)}
    for group in groups:
        group.choose_score(chosen or {name: learning[name] for name in RETURNS})
    names = sorted({name for run in runs for name in run.series} - {*learning, *_RATES, *_COUNTS})
    infos = {name: name for name in names if name.startswith(("info/", "eval_info/"))}
    losses = {name: name for name in names if name.endswith("loss") and name not in infos}
    others = {name: name for name in names if name not in infos | losses and not name.startswith("time/")}
    if len({group.env for group in groups}) > _MOST_TASKS_IN_DETAIL:
        infos, losses, others, rates, x_axes = {}, {}, {}, {}, [x]
    else:
        rates, x_axes = _RATES, [x] if x else [None, "seconds"]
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
        suite=suite,
        suite_charts=suite and list(_suite_charts(groups, suite, x)),
        box={"LEFT": LEFT, "RIGHT": RIGHT, "TOP": TOP, "BOTTOM": BOTTOM},
        sections={
            "Learning": list(_charts(groups, learning, x_axes)),
            "From the episodes' last info": list(_charts(groups, infos, [x])),
            "Losses": list(_charts(groups, losses, [x])),
            "Throughput": list(_charts(groups, rates, ["seconds"])),
        },
        others=list(_charts(groups, others, [x])),
        setting_names=list(dict.fromkeys(name for run in runs for name in run.settings)),
    )
    return page.encode(errors="backslashreplace")


def _printable(text: str, width: int) -> str:
    """An SVG file cannot hold control characters."""
    escaped = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return textwrap.fill(escaped, width, break_on_hyphens=False)


def _draw_curves(axes: Any, curves: Mapping[str, Curve | None], styles: dict[str, Any]) -> dict[str, Any]:
    """Takes the curves by their names in the legend, and returns the lines likewise."""
    lines = {}
    for name, curve in curves.items():
        if curve:
            style, is_point = styles[name], len(curve.x) == 1
            (lines[name],) = axes.plot(curve.x, curve.y, lw=1.5, marker="o" * is_point, **style)
            if curve.low is not None:
                band = axes.vlines if is_point else axes.fill_between
                band(curve.x, curve.low, curve.high, color=style["color"], alpha=0.2, lw=4 * is_point)
    axes.grid(alpha=0.25, lw=0.5)
    return lines


def _mark_counts(axes: Any, units: str) -> None:
    from matplotlib import ticker

    axes.set_xlabel(units.capitalize())
    if axes.get_xlim()[1] >= 5000:
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="", usetex=False, useMathText=False))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.set_xlim(left=0)


def _draw_suite(over_time: Any, profile: Any, suite: Suite, x: str | None, styles: dict[str, Any]) -> None:
    _draw_curves(over_time, {each.group.legend: each.curve for each in suite.summaries}, styles)
    _mark_counts(over_time, _units((each.group for each in suite.summaries), x))
    over_time.set_title(f"All {suite.tasks} tasks", fontsize=10)
    over_time.set_ylabel(_NORMALISED)
    _draw_curves(profile, {each.group.legend: each.profile for each in suite.summaries}, styles)
    profile.set_title("Performance profile", fontsize=10)
    profile.set(xlabel=_NORMALISED, ylabel=_PROFILE, ylim=(-0.03, 1.03))


def _caption(groups: Sequence[Group], names: Iterable[str]) -> str:
    counts = [count for name in names for group in groups if (count := len(group.seeds_with(name)))]
    least, most = min(counts), max(counts)
    seeds = f"{least} to {most}" if least < most else str(most)
    return "One seed" if most == 1 else f"Interquartile mean of {seeds} seeds, with 95% bootstrap interval"


def _draw(groups: Sequence[Group], titles: dict[str, str], x: str | None, suite: Suite | None) -> Any:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(group.legend for group in groups))
    styles = {
        name: {"color": _COLOURS[i % len(_COLOURS)], "linestyle": _DASHES[i // len(_COLOURS) % len(_DASHES)]}
        for i, name in enumerate(names)
    }
    panels = [(env, name) for env in dict.fromkeys(group.env for group in groups) for name in titles]
    count = len(panels) + 2 * bool(suite)
    columns = min(count, len(titles) if len(titles) in (2, 3) else max(3 - (count == 4), round(count**0.5)))
    rows = -(-count // columns)
    labels = {name: _printable(name, _CHARACTERS_PER_PANEL * columns) for name in names}
    legend_inches = _LINE_INCHES * (2 + sum(label.count("\n") + 1 for label in labels.values()))
    figure = Figure(
        (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows + legend_inches), layout="constrained"
    )
    lines: dict[str, Any] = {}
    for place, (env, name) in enumerate(panels, 1 + count - len(panels)):
        axes = figure.add_subplot(rows, columns, place)
        own = [group for group in groups if group.env == env]
        lines |= _draw_curves(axes, {group.legend: group.curve(name, x) for group in own}, styles)
        _mark_counts(axes, _units(own, x))
        if name in SUCCESS_RATES:
            axes.set_ylim(-0.03, 1.03)
        axes.set_title(_printable(env, 48), fontsize=10)
        axes.set_ylabel(_printable(titles[name], 40))
    if suite:
        over_time, profile = (figure.add_subplot(rows, columns, place) for place in (1, 2))
        _draw_suite(over_time, profile, suite, x, styles)
    legend = figure.legend(
        list(lines.values()),
        ["label"] * len(lines),
        loc="outside lower center",
        frameon=False,
        title=_caption(groups, titles),
    )
    legend.get_title().set(fontsize=8, color="0.35")
    for text, name in zip(legend.get_texts(), lines, strict=True):
        # Given to `legend`, a name that starts with an underscore may be dropped.
        text.set_text(labels[name])
    return figure


def render_figure(
    groups: Sequence[Group], titles: dict[str, str], x: str | None, suffix: str, suite: Suite | None
) -> bytes:
    """The file's contents, in the format that `suffix` names. `titles` has each metric's axis label."""
    import_matplotlib()
    import matplotlib

    data = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _draw(groups, titles, x, suite).savefig(data, format=suffix[1:], dpi=200)
    if suffix != ".svg" and any("missing from" in str(each.message) for each in caught):
        say("The font lacks some characters of the names. Set font.family in a matplotlibrc, or write .svg.")
    return data.getvalue()
