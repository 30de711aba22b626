"""`repertory report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import repertory
from repertory.cli.command import Command


@click.command(
    "report",
    cls=Command,
    usage="DIR [DIR ...] [flags]",
    lists={"Arguments": {"DIR": "a run folder, or a sweep's folder; the runs may still be going"}},
)
@click.argument("folders", metavar="DIR", type=Path, nargs=-1, required=True)
@click.option(
    "--out",
    metavar="FILE",
    type=Path,
    help="a .html, .svg, .pdf, .png or .csv (default: report.html, in DIR if there is one, or else here)",
)
@click.option(
    "--metric",
    metavar="NAME",
    multiple=True,
    help="what to plot; repeat it for several (default: eval_return)",
)
@click.option(
    "--x", metavar="COUNT", help="env_steps, updates or seconds (default: env_steps, or offline, updates)"
)
@click.option(
    "--label", metavar="TEXT", multiple=True, help="a group's name in the legend; give one for each, in order"
)
def command(folders: Sequence[Path], **arguments: Any) -> None:
    """Write a web page, a figure or a table on one run, or one that compares several runs."""
    print(f"Wrote {repertory.report(list(folders), **arguments)}")
