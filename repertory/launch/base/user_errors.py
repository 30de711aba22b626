"""An exception in a user's code, before a run starts, as one line."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path

from repertory.core.errors import UsageError, one_line


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Turns an exception from a user's code into a line that says where it arose."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        package = str(Path(__file__).parents[2])
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith((package, "<", os.path.dirname(os.__file__)))]
        own = [f for f in own if "site-packages" not in f.filename]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UsageError(f"{what}. {one_line(error)}{where}") from error
