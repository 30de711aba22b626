"""The metrics callback of whoever started a run."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError
from repertory.store.callback import ActorEnvs

if TYPE_CHECKING:
    from repertory.job.job import Job

Callback = Callable[..., object] | str | None


def _find(callback: Any) -> Callable[..., object] | None:
    if callback is None or callable(callback):
        return callback
    if not (isinstance(callback, str) and ":" in callback):
        raise UsageError(f"callback should be a function, or file.py:function, not {callback!r}.")
    from repertory.runtime.user_code import find_function, import_code

    where, _, name = callback.rpartition(":")
    return find_function(import_code(where), where, name)


def _needs_two_arguments(callback: Callable[..., object]) -> bool:
    """A second argument with a default is the callback's own, as in `lambda row, trial=trial: ...`."""
    try:
        inspect.signature(callback).bind("row")
    except (TypeError, ValueError) as error:  # A ValueError means a built-in function with no signature.
        return isinstance(error, TypeError)
    return False


class Caller:
    """The code that called `train` or `resume`.

    Attributes:
        started: the time of that call, by `time.monotonic`.
        has_curriculum: whether its callback takes the actors' environments as a second argument.
        wants_to_stop: whether its callback has returned True, or has raised.
        error: the exception that its callback raised, if any.
    """

    def __init__(self, started: float, callback: Callback) -> None:
        self.started, self._callback, self.wants_to_stop = started, _find(callback), False
        self.has_curriculum = self._callback is not None and _needs_two_arguments(self._callback)
        self.error: BaseException | None = None
        self._more_arguments: list[ActorEnvs] = []

    def follow(self, job: "Job") -> "Caller":
        """Says which run the rows will come from."""
        self._more_arguments = [ActorEnvs(job)] * self.has_curriculum
        return self

    def hear(self, row: Mapping[str, Any]) -> None:
        """Passes a row of metrics to the callback."""
        if self._callback is None or self.error is not None:
            return
        try:
            answer = self._callback(dict(row), *self._more_arguments)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            answer, self.error = True, error
        # Only a bool stops the run, since a callback such as `file.write` returns a count.
        self.wants_to_stop |= answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))
