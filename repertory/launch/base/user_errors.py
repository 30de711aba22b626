"""Reports an exception in a user's code, before a run starts, without Repertory's own frames."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path

from repertory import version
from repertory.core.errors import UsageError, one_line

_NOT_THE_USERS = (str(Path(version.__file__).parent), os.path.dirname(os.__file__), "<")
_MOST_FRAMES = 12


def _is_users(frame: traceback.FrameSummary) -> bool:
    return not frame.filename.startswith(_NOT_THE_USERS) and "site-packages" not in frame.filename


def _where(error: BaseException) -> str:
    """The innermost line of the user's own code and, if that is not the whole story, the calls around it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [index for index, frame in enumerate(frames) if _is_users(frame)]
    if not own:
        return ""
    innermost, calls = frames[own[-1]], frames[own[0] :]
    listing = "\n" + "".join(traceback.format_list(calls[-_MOST_FRAMES:])).rstrip() if len(calls) > 1 else ""
    return f" ({innermost.filename}, line {innermost.lineno}){listing}"


@contextlib.contextmanager
def as_usage_error(what: str) -> Iterator[None]:
    """Turns any exception into a UsageError that says where in the user's own code it happened."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{what}. {one_line(error)}{_where(error)}") from error
