"""Messages for the user, on standard error."""

import sys


def say(text: str) -> None:
    """Prints a line as plain text. It ignores a closed pipe, which should not end a run."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        return
