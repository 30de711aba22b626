from repertory.launch.cli.dispatch import main

__all__ = ["main"]
