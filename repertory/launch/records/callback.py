"""The metrics callback of whoever started a run."""

from collections.abc import Callable, Mapping
from typing import Any

from repertory.core.errors import UsageError


class Caller:
    """Whoever started a run: when they did, and their metrics callback.

    Attributes:
        wants_to_stop: the callback has asked for the end, or has raised.
        error: what it raised.
    """

    def __init__(self, started: float, callback: Callable[[dict[str, Any]], object] | None) -> None:
        if not (callback is None or callable(callback)):
            raise UsageError(f"callback should be a function, not {type(callback).__name__}.")
        self.started, self._callback, self.wants_to_stop = started, callback, False
        self.error: Exception | None = None

    def hear(self, row: Mapping[str, Any]) -> None:
        if self._callback is None or self.error is not None:
            return
        try:
            answer = self._callback(dict(row))
        except Exception as error:
            answer, self.error = True, error
        # A NumPy bool counts. What `file.write` or a logger happens to return does not.
        self.wants_to_stop |= answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))
