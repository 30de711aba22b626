"""Lets accelerator.py compile many programs side by side, and then time them one at a time.

Once it has compiled, a program prints READY and waits for a line with the seconds to run for. It then prints
its rates as JSON, and is killed. This file imports nothing of Repertory's, so that peers can use it too.
"""

import json
import sys
import time
from collections.abc import Mapping
from typing import Any

READY = "ready"


class Stopwatch:
    """Call it with the counts of steps and updates so far, from the first update on."""

    def __init__(self) -> None:
        self._seconds = self._settled_at = 0.0
        self._first: tuple[float, ...] | None = None

    def __call__(self, steps: float, updates: float = 0) -> None:
        now = time.perf_counter(), steps, updates
        if not self._seconds:
            print(READY, flush=True)
            self._seconds = float(sys.stdin.readline())
            self._settled_at = time.perf_counter() + self._seconds / 3  # The first calls are shorter.
        elif self._first is None:
            self._first = now if now[0] >= self._settled_at else None
        elif now[0] - self._first[0] >= self._seconds and now[1:] > self._first[1:]:
            seconds, steps, updates = (new - old for new, old in zip(now, self._first, strict=True))
            print(json.dumps({"steps": steps / seconds, "updates": updates / seconds}), flush=True)
            sys.stdin.readline()


_STOPWATCH, _RUNS = Stopwatch(), dict[Any, None]()


def callback(row: Mapping[str, Any]) -> None:
    """For `--callback`. A sweep's seeds move together, so the first one's steps count for each."""
    _RUNS[row.get("run")] = None
    if row["updates"] and row.get("run") == next(iter(_RUNS)):
        _STOPWATCH(row["env_steps"] * len(_RUNS), row["updates"] * len(_RUNS))
