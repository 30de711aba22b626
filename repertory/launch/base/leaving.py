"""Ends a process of Repertory's own after a signal, without waiting for a compilation that nothing needs."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from repertory.core import activity


@contextlib.contextmanager
def at_once_if_compiling() -> Iterator[None]:
    """Python's exit would wait for the threads of `BackgroundCompile`, and XLA cannot be interrupted."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        status = stop.code if isinstance(stop, SystemExit) else 128 + signal.SIGINT
        if isinstance(status, int) and activity.is_compiling_in_background():
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            os._exit(status)
        raise
