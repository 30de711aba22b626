"""The `repertory` command.

A command only declares its flags and calls a workflow. It imports that inside its function, so that `--help`
does not wait for JAX. A new command is a function here and an entry in `dispatch.py`.
"""

from repertory.cli.dispatch import main

__all__ = ["main"]
