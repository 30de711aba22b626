"""The `repertory` command, with one module in `commands` for each subcommand.

A command only declares its flags and calls the layers below. It imports those layers inside its function, so
that `--help` does not wait for JAX. A new command is a module there and an entry in `dispatch.py`. This
folder may import everything.
"""

from repertory.launch.cli.dispatch import main

__all__ = ["main"]
