"""The `repertory` command, with one module for each subcommand.

A command only parses its flags and calls the layers below. It may import everything.
"""

from repertory.launch.cli.dispatch import main

__all__ = ["main"]
