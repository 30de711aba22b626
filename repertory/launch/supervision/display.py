"""Progress on standard error, as a live bar or as plain lines, and what limits the run's throughput."""

import collections
import datetime
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from repertory.data.plan import Plan
from repertory.loops.metrics import PARTS
from repertory.runtime.console import say

_LINE_SECONDS = 5.0
_RATE_SECONDS = 10.0
_SHOWN = {
    "epoch": "epoch",
    "validation": "validation_loss",
    "return": "episode_return",
    "eval": "eval_return",
    "success": "eval_success",
}


def shares_of_time(row: Mapping[str, Any]) -> dict[str, float]:
    """Only an inline run has a share for evaluation, since only there does it hold up training."""
    return {part: row[f"time/{part}"] for part in (*PARTS, "evaluation") if f"time/{part}" in row}


def bottleneck(row: Mapping[str, Any]) -> str | None:
    """The part with the largest share of the actors' or the learner's time, if the row has those shares."""
    shares = shares_of_time(row)
    return max(shares, key=lambda part: shares[part]) if "update" in shares else None


class Display:
    """Shows steps, returns, rates and the time left."""

    def __init__(self, plan: Plan, live: bool) -> None:
        self._plan = plan
        self._latest: dict[str, Any] = {}
        self._history: collections.deque[tuple[float, int, int]] = collections.deque()
        self._printed = -math.inf
        self._bar: Progress | None = None
        console = Console(stderr=True)
        if live and sys.stderr.isatty() and not console.is_dumb_terminal:
            text = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1))
            self._bar = Progress(
                BarColumn(12), TaskProgressColumn(), text, console=console, refresh_per_second=4
            )
            self._task = self._bar.add_task("starting", total=plan.steps)
            self._bar.start()

    def update(self, row: Mapping[str, Any], learning: bool) -> None:
        now, position = time.monotonic(), self._plan.position(row["env_steps"], row["updates"])
        self._latest.update(row, position=position)
        if learning:  # Steps are faster in the warm-up, so its rate would understate the time left.
            self._history.append((now, position, row["updates"]))
            while len(self._history) > 2 and now - self._history[1][0] > _RATE_SECONDS:
                self._history.popleft()
        if self._bar is not None:
            self._bar.update(self._task, completed=position, description=self._line())
        elif now - self._printed >= _LINE_SECONDS:
            self._printed = now
            say(f"{min(1, position / self._plan.steps):4.0%}  {self._line()}")

    def reset_rates(self) -> None:
        """Starts measuring rates again, because the counts have gone back to a checkpoint's."""
        self._history.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _line(self) -> str:
        latest, offline = self._latest, self._plan.offline
        parts = [f"{latest['position']:,} {'updates' if offline else 'steps'}"]
        for label, name in _SHOWN.items():
            if name in latest:
                is_cut = name == "eval_return" and latest.get("eval_capped")
                parts.append(f"{label} {latest[name]:.4g}" + " (cut short)" * bool(is_cut))
        if part := bottleneck(latest):
            parts.append(f"{part}-bound")
        if len(self._history) > 1:
            seconds, steps, updates = (
                b - a for a, b in zip(self._history[0], self._history[-1], strict=True)
            )
            if steps and seconds > 0:
                left = max(0, self._plan.steps - latest["position"]) * seconds / steps
                parts += [] if offline else [f"{steps / seconds:,.0f} steps/s"]
                parts.append(f"{updates / seconds:,.0f} updates/s")
                parts.append(f"{datetime.timedelta(seconds=round(left))} left")
        return "  ".join(parts)
