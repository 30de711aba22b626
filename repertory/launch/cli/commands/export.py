"""`repertory export`."""

from pathlib import Path
from typing import Any

import click

from repertory.cli import options
from repertory.cli.command import Command


@click.command("export", cls=Command, usage="DIR --out FILE [flags]", lists=options.RUN_FOLDER_HELP)
@options.saved_policy
@click.option(
    "--out", "file", metavar="FILE", type=Path, required=True, help="FILE.onnx, or FILE.jax for jax.export"
)
def command(file: Path, **arguments: Any) -> None:
    """Write a run's greedy policy as one file that needs only ONNX Runtime, or only JAX, to run."""
    from repertory.workflows import export

    usage = export.write(file=file, **arguments)
    print(f"Wrote {file}. {usage}")
