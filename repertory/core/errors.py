"""Errors in what a user asked for, as opposed to faults during a run."""

import difflib
import os
import traceback
from collections.abc import Iterable

__all__ = ["SpaceError", "UsageError", "suggest"]


class UsageError(ValueError):
    """Bad input. The command line prints the message alone and exits 2."""


class SpaceError(UsageError):
    """An agent cannot serve an environment's action space."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence for an error message that names the closest choice, or else lists them all."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def one_line(error: BaseException) -> str:
    """An exception's type and the first line of its message. A bare `assert` gives its line of code."""
    lines = str(error).strip().splitlines()
    if not lines and isinstance(error, AssertionError | NotImplementedError) and error.__traceback__:
        last = traceback.extract_tb(error.__traceback__)[-1]
        lines = [f"`{last.line}` in {last.name}, at line {last.lineno} of {os.path.basename(last.filename)}"]
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
