"""One progress display for all the runs of a sweep."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from repertory.data.plan import Plan
from repertory.launch.supervision.display import Display

_SUMMED, _AVERAGED = ("env_steps", "updates"), ("episode_return", "eval_return", "validation_loss")


class SweepProgress:
    """Shows the steps of all runs together, and the mean returns of those that are running."""

    def __init__(self, whole: Plan) -> None:
        self._display = Display(whole, live=True)
        self._running: dict[Path, dict[str, Any]] = {}
        self._ended = dict.fromkeys(_SUMMED, 0)
        self.close = self._display.close

    def update(self, out: Path, row: Mapping[str, Any]) -> None:
        self._running.setdefault(out, {}).update(row)
        rows = self._running.values()
        shown: dict[str, Any] = {
            name: done + sum(each[name] for each in rows) for name, done in self._ended.items()
        }
        for name in _AVERAGED:
            if values := [each[name] for each in rows if name in each]:
                shown[name] = statistics.fmean(values)
        self._display.update(shown, learning=all(each["updates"] for each in rows))

    def end(self, out: Path, plan: Plan) -> None:
        """Counts the whole budget of a run as done, however it ended."""
        last = self._running.pop(out, {})
        self._ended["env_steps"] += 0 if plan.offline else plan.steps
        self._ended["updates"] += plan.steps if plan.offline else last.get("updates", 0)
