"""Messages for the user on standard error, and whether the user ran a command or a script."""

import contextlib
import contextvars
import errno
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

Say = Callable[[str], None]

_MOST_SHOWN = 500
_IS_CALLER = contextvars.ContextVar("command_line_is_caller", default=False)
command_is_caller = _IS_CALLER.get
_OWNS_PROCESS = threading.Event()
owns_process = _OWNS_PROCESS.is_set


@contextlib.contextmanager
def command_as_caller() -> Iterator[None]:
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


def say(text: str) -> None:
    """Prints a line as plain text. It ignores a closed pipe, which should not end a run."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


class _Forgiving:
    """A text stream that discards its output once its pipe or its terminal has closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., Any], *arguments: str) -> None:
        if getattr(self._stream, "closed", False):
            return
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EBADF):
                return  # A full disk, say, may have room again for the next line.
            # Otherwise the text that is still buffered would fail again, when Python exits.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def surviving_closed_output() -> Iterator[None]:
    """Keeps a `print` in an environment or a callback from failing when its reader has gone."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            # Python has no stream at all for a descriptor that was closed before it started.
            forgiving: Any = _Forgiving(stream or stack.enter_context(open(os.devnull, "w")))
            stack.enter_context(redirect(forgiving))
            stack.callback(forgiving.flush)
        yield


def inert(value: Any) -> str:
    """An untrusted value as one line of ASCII, which cannot move a terminal's cursor or hide other text."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    text = text.encode("unicode_escape").decode()
    more = len(text) - _MOST_SHOWN
    return text[:_MOST_SHOWN] + f"... and {more:,} more characters" * (more > 0)
