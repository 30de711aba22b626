"""Whether the `repertory` command or a script is the caller, and the command line of a helper process."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator

_IS_CALLER = contextvars.ContextVar("command_line_is_caller", default=False)
is_caller = _IS_CALLER.get
_OWNS_PROCESS = threading.Event()
owns_process = _OWNS_PROCESS.is_set


@contextlib.contextmanager
def as_caller() -> Iterator[None]:
    token = _IS_CALLER.set(True)
    try:
        yield
    finally:
        _IS_CALLER.reset(token)


def take_process() -> None:
    """Says that no script of the user's goes on in this process once Repertory's work has ended."""
    _OWNS_PROCESS.set()


def python_running(code: str) -> list[str]:
    """The command `python -c CODE`, except that it imports nothing from the current folder."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"]
