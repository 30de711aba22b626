"""Whether `train` or `resume` was called by the `repertory` command, and not by a script."""

import contextlib
import contextvars
from collections.abc import Iterator

_IS_CALLER = contextvars.ContextVar("command_line_is_caller", default=False)
is_caller = _IS_CALLER.get


@contextlib.contextmanager
def as_caller() -> Iterator[None]:
    token = _IS_CALLER.set(True)
    try:
        yield
    finally:
        _IS_CALLER.reset(token)
