"""The `repertory` command.

A command only declares its flags and calls a workflow. It imports the workflow inside its function, so that
`--help` does not wait for JAX. A new command is a function in `training_commands.py` or `result_commands.py`,
and an entry in `dispatch.py`.
"""

from repertory.cli.dispatch import main

__all__ = ["main"]
