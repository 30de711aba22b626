"""Whether Repertory was called by the `repertory` command and not by a script, and owns its process."""

import contextlib
import contextvars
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
