"""What passes between a run and its caller."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """A run's `result.json`, and its folder.

    Attributes:
        out: the run folder.
        status: "finished", "stopped" or "failed".
        env_steps: environment steps over all actors.
        updates: the learner's updates. For PPO, one is a whole round of epochs.
        eval_return: the evaluator's mean return for the saved policy, if it scored that one.
        seconds: from the call to the end.
        first_update_seconds: from the call to the end of the first update.
        steps_per_second: since the first update.
        updates_per_second: since the first update.
        restarts: nodes that were replaced.
        params_sha256: of the saved policy's parameters.
    """

    out: Path
    status: str
    env_steps: int
    updates: int
    eval_return: float | None
    seconds: float
    first_update_seconds: float | None
    steps_per_second: float | None
    updates_per_second: float | None
    restarts: int
    params_sha256: str | None


class Caller:
    """Whoever started a run: when they did, and their metrics callback.

    Attributes:
        has_had_enough: the callback has asked for the end, or has raised.
        error: what it raised.
    """

    def __init__(self, started: float, callback: Callable[[dict[str, Any]], object] | None) -> None:
        if not (callback is None or callable(callback)):
            raise UsageError(f"callback should be a function, not {type(callback).__name__}.")
        self.started, self._callback, self.has_had_enough = started, callback, False
        self.error: Exception | None = None

    def hear(self, row: Mapping[str, Any]) -> None:
        if self._callback is None or self.error is not None:
            return
        try:
            answer = self._callback(dict(row))
        except Exception as error:
            answer, self.error = True, error
        # A NumPy bool counts. What `file.write` or a logger happens to return does not.
        self.has_had_enough |= answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))


class RunFailed(RuntimeError):
    """A node failed. The message names it and holds its traceback."""
