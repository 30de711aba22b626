"""The web page on one run, or on several side by side."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from repertory.workflows.report import charts
from repertory.workflows.report.run_groups import COUNT_NAMES, RETURNS, Group, Run, titles

_COUNTS = ("env_steps", "updates", "seconds", "episodes", "epoch", "eval_env_steps", "eval_updates")
_RATES = {"steps_per_second": "Steps a second", "updates_per_second": "Updates a second"}


def _charts(groups: Sequence[Group], names: dict[str, str], counts: Sequence[str | None]) -> Iterator[Any]:
    for name, title in names.items():
        for x in counts:
            curves = {colour: curve for colour, group in enumerate(groups) if (curve := group.curve(name, x))}
            if curves:
                units = {COUNT_NAMES[group.count(x)] for group in groups}
                yield charts.chart(title, ", or ".join(sorted(units)), curves)


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def render(runs: Sequence[Run], groups: Sequence[Group], chosen: dict[str, str], x: str | None) -> bytes:
    """`chosen` has the title of each metric that the user has asked for. Those come first."""
    learning = {**chosen, **titles(groups)}
    for group in groups:
        group.choose_score(chosen or {name: learning[name] for name in RETURNS})
    names = sorted({name for run in runs for name in run.series} - {*learning, *_RATES, *_COUNTS})
    infos = {name: name for name in names if name.startswith(("info/", "eval_info/"))}
    losses = {name: name for name in names if name.endswith("loss") and name not in infos}
    others = {name: name for name in names if name not in infos | losses and not name.startswith("time/")}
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
            "Learning": list(_charts(groups, learning, [x] if x else [None, "seconds"])),
            "From the episodes' last info": list(_charts(groups, infos, [x])),
            "Losses": list(_charts(groups, losses, [x])),
            "Throughput": list(_charts(groups, _RATES, ["seconds"])),
        },
        others=list(_charts(groups, others, [x])),
        setting_names=list(dict.fromkeys(name for run in runs for name in run.settings)),
    )
    return page.encode(errors="backslashreplace")
