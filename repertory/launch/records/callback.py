"""The metrics callback of whoever started a run."""

from collections.abc import Callable, Mapping
from typing import Any

from repertory.core.errors import UsageError


class Caller:
    """The code that called `train` or `resume`.

    Attributes:
        started: the time of that call, by `time.monotonic`.
        wants_to_stop: whether its callback has returned True, or has raised.
        error: the exception that its callback raised, if any.
    """

    def __init__(self, started: float, callback: Callable[[dict[str, Any]], object] | None) -> None:
        if not (callback is None or callable(callback)):
            raise UsageError(f"callback should be a function, not {type(callback).__name__}.")
        self.started, self._callback, self.wants_to_stop = started, callback, False
        self.error: Exception | None = None

    def hear(self, row: Mapping[str, Any]) -> None:
        """Passes a row of metrics to the callback."""
        if self._callback is None or self.error is not None:
            return
        try:
            answer = self._callback(dict(row))
        except Exception as error:
            answer, self.error = True, error
        # Only a bool stops the run, since a callback such as `file.write` returns a count.
        self.wants_to_stop |= answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))
