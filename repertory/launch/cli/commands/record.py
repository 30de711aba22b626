"""`repertory record`."""

from pathlib import Path
from typing import Any

import click

from repertory.cli import options, result_commands
from repertory.cli.command import Command


@click.command("record", cls=Command, usage="DIR --out FILE.npz [flags]", lists=options.RUN_FOLDER_HELP)
@options.playing(episodes=25)
@click.option("--out", "file", metavar="FILE.npz", type=Path, required=True, help="the dataset to write")
@click.option("--overwrite", is_flag=True, help="replace that file if it exists")
def command(file: Path, **arguments: Any) -> None:
    """Write a policy's episodes to a dataset."""
    from repertory.workflows import record

    scores = record.record(file=file, **arguments)
    print(f"Wrote {scores['steps']:,} steps to {file}. {result_commands.summary(scores)}")
