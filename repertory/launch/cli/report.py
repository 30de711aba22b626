"""`repertory report`."""

from collections.abc import Sequence
from pathlib import Path

import click

from repertory.launch.cli.command import Command


@click.command(
    "report",
    cls=Command,
    usage="DIR [DIR ...] [flags]",
    lists={"Arguments": {"DIR": "a run folder, or a sweep's folder; the runs may still be going"}},
)
@click.argument("folders", metavar="DIR", type=Path, nargs=-1, required=True)
@click.option(
    "--out",
    "file",
    metavar="FILE.html",
    type=Path,
    help="the page to write (default: report.html, in DIR for one run and in the current folder for several)",
)
def command(folders: Sequence[Path], file: Path | None) -> None:
    """Write an HTML report on one run, or one that compares several runs."""
    from repertory.launch.report import report_page

    print(f"Wrote {report_page.write(folders=list(folders), file=file)}")
