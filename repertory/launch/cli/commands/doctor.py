"""`repertory doctor`."""

import click

from repertory.cli.command import Command
from repertory.store.result import RunFailed


@click.command("doctor", cls=Command, usage="")
def command() -> None:
    """Say which launchers and devices work on this machine, and how to get the others."""
    from repertory.workflows import doctor

    if not doctor.diagnose():
        raise RunFailed("JAX does not work here, so nothing can be trained.")
