"""How a run ends: with a Result, which `result.json` stores, or with RunFailed.

`import repertory` loads this module, so its functions import their libraries when they are called.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

FILE_NAME = "result.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What `train` and `resume` return: the fields of the run's `result.json`, and its folder.

    It is also a path, that of the folder. So whatever takes a run folder takes a Result.

    Attributes:
        out: the run folder.
        status: "finished", "stopped" or "failed".
        env_steps: environment steps over all actors.
        updates: the learner's updates. For PPO, one is a whole round of epochs.
        eval_return: the evaluator's mean return for the saved policy, if it scored that one.
        seconds: the time from the call to the end, added to that of the run before any resume.
        first_update_seconds: the time from the call to the end of the first update.
        steps_per_second: environment steps a second, since the first update.
        updates_per_second: updates a second, since the first update.
        restarts: how many times a node was restarted.
        params_sha256: the SHA-256 of the saved policy's parameters.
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

    def __fspath__(self) -> str:
        return str(self.out)


def write_result(result: Result) -> None:
    from repertory.runtime import file_io

    stored = {name: value for name, value in dataclasses.asdict(result).items() if name != "out"}
    file_io.write_json(result.out / FILE_NAME, stored)


def read_result(out: Path) -> Result | None:
    """How the run ended, or None if its file is absent or damaged."""
    import pydantic

    try:
        stored = json.loads((out / FILE_NAME).read_bytes())
        return pydantic.TypeAdapter(Result).validate_python({**stored, "out": out})
    except (OSError, ValueError, TypeError):
        return None


class RunFailed(RuntimeError):
    """A node failed, or some of a sweep's runs did. The message names it and holds its traceback.

    Attributes:
        results: for a sweep, the Result of every run that has one.
    """

    results: Sequence[Result] = ()
