"""Messages for the user, on standard error."""

import sys


def say(text: str) -> None:
    """One line, as plain text. A closed pipe is no reason to lose a run."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        return
