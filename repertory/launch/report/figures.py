"""A figure for a paper: a panel for each environment and metric, with a line and a band for each group."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from repertory.runtime.console import say
from repertory.workflows.report import charts
from repertory.workflows.report.run_groups import COUNT_NAMES, SUCCESS_RATES, Group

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
_PANEL_INCHES, _LINE_INCHES, _CHARACTERS_PER_PANEL = (4.2, 2.9), 0.19, 56


def _printable(text: str, width: int) -> str:
    """An SVG file cannot hold control characters."""
    escaped = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return textwrap.fill(escaped, width, break_on_hyphens=False)


def _draw_panel(
    axes: Any, groups: Sequence[Group], name: str, x: str | None, styles: dict[str, Any]
) -> dict[str, Any]:
    """Returns the lines, by their names in the legend."""
    from matplotlib import ticker

    lines = {}
    for group in groups:
        if curve := group.curve(name, x):
            style, is_point = styles[group.legend], len(curve.x) == 1
            (lines[group.legend],) = axes.plot(curve.x, curve.y, lw=1.5, marker="o" * is_point, **style)
            if curve.low is not None:
                band = axes.vlines if is_point else axes.fill_between
                band(curve.x, curve.low, curve.high, color=style["color"], alpha=0.2, lw=4 * is_point)
    axes.set_xlabel(", or ".join(sorted({COUNT_NAMES[group.count(x)] for group in groups})).capitalize())
    if axes.get_xlim()[1] >= 5000:
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="", usetex=False, useMathText=False))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.set_xlim(left=0)
    if name in SUCCESS_RATES:
        axes.set_ylim(-0.03, 1.03)
    axes.grid(alpha=0.25, lw=0.5)
    return lines


def _caption(groups: Sequence[Group], names: Iterable[str]) -> str:
    counts = [count for name in names for group in groups if (count := len(group.seeds_with(name)))]
    least, most = min(counts), max(counts)
    seeds = f"{least} to {most}" if least < most else str(most)
    return "One seed" if most == 1 else f"Interquartile mean of {seeds} seeds, with 95% bootstrap interval"


def _draw(groups: Sequence[Group], titles: dict[str, str], x: str | None) -> Any:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(group.legend for group in groups))
    styles = {
        name: {"color": _COLOURS[i % len(_COLOURS)], "linestyle": _DASHES[i // len(_COLOURS) % len(_DASHES)]}
        for i, name in enumerate(names)
    }
    panels = [(env, name) for env in dict.fromkeys(group.env for group in groups) for name in titles]
    columns = min(len(panels), len(titles) if len(titles) in (2, 3) else 3)
    rows, labels = (
        -(-len(panels) // columns),
        {name: _printable(name, _CHARACTERS_PER_PANEL * columns) for name in names},
    )
    legend_inches = _LINE_INCHES * (2 + sum(label.count("\n") + 1 for label in labels.values()))
    figure = Figure(
        (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows + legend_inches), layout="constrained"
    )
    lines: dict[str, Any] = {}
    for place, (env, name) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        lines |= _draw_panel(axes, [group for group in groups if group.env == env], name, x, styles)
        axes.set_title(_printable(env, 48), fontsize=10)
        axes.set_ylabel(_printable(titles[name], 40))
    legend = figure.legend(
        list(lines.values()),
        ["label"] * len(lines),
        loc="outside lower center",
        frameon=False,
        title=_caption(groups, titles),
    )
    legend.get_title().set(fontsize=8, color="0.35")
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set_text(
            labels[name]
        )  # Given to `legend`, a name that starts with an underscore may be dropped.
    return figure


def render(groups: Sequence[Group], titles: dict[str, str], x: str | None, suffix: str) -> bytes:
    """The file's contents, in the format that `suffix` names. `titles` has each metric's axis label."""
    charts.import_matplotlib()
    import matplotlib

    data = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _draw(groups, titles, x).savefig(data, format=suffix[1:], dpi=200)
    if suffix != ".svg" and any("missing from" in str(each.message) for each in caught):
        say("The font lacks some characters of the names. Set font.family in a matplotlibrc, or write .svg.")
    return data.getvalue()
