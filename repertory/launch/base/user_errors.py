"""Reports an exception in a user's code, before a run starts, as one line."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path

from repertory import version
from repertory.core.errors import UsageError, one_line

_NOT_THE_USERS = (str(Path(version.__file__).parent), os.path.dirname(os.__file__), "<")


@contextlib.contextmanager
def as_usage_error(what: str) -> Iterator[None]:
    """Turns any exception into a UsageError that names the innermost line of the user's own code."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        own = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(_NOT_THE_USERS) and "site-packages" not in frame.filename
        ]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UsageError(f"{what}. {one_line(error)}{where}") from error
