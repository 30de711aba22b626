"""What passes between a run and its caller."""

import dataclasses
from pathlib import Path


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


class RunFailed(RuntimeError):
    """A node failed. The message names it and holds its traceback."""
