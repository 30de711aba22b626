"""The learner's account of a run: actors' totals, episodes, metrics and rates."""

import collections
import time
from collections.abc import Mapping
from typing import Any

_ROW_SECONDS = 1.0
_ROWS_A_RUN = 100


class Tally:
    """Actors send running totals, so a lost event loses no steps."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.actors: dict[int, Mapping[str, Any]] = {}
        self.env_steps = self.items = self.episodes = self.updates = self.evaluations = 0
        self.eval_return = 0.0
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._last = (time.monotonic(), 0, 0)
        self._warm: tuple[float, int, int] | None = None

    def hear(self, event: Mapping[str, Any]) -> None:
        if "eval_return" in event:
            self.evaluations, self.eval_return = self.evaluations + 1, event["eval_return"]
            return
        self.actors[event["actor"]] = event
        self.env_steps = sum(actor["env_steps"] for actor in self.actors.values())
        self.items = sum(actor["items"] for actor in self.actors.values())
        self.episodes += len(event["episodes"])
        for gained, length in event["episodes"]:
            self.note({"episode_return": gained, "episode_length": length})

    def note(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)

    def count_updates(self, updates: int) -> None:
        self.updates = updates
        self._warm = self._warm or self._now()

    def row_is_due(self) -> bool:
        then, env_steps, updates = self._last
        if (self.env_steps, self.updates) == (env_steps, updates):
            return False
        first_update = updates == 0 < self.updates
        far = self.env_steps - env_steps >= self._budget / _ROWS_A_RUN
        return first_update or far or time.monotonic() - then >= _ROW_SECONDS

    def row(self) -> dict[str, Any]:
        """The totals, and the means and rates since the row before."""
        means = {name: sum(values) / len(values) for name, values in self._values.items()}
        totals = {"env_steps": self.env_steps, "updates": self.updates, "episodes": self.episodes}
        rates = self._rates(self._last)
        self._values.clear()
        self._last = self._now()
        return {**totals, **rates, **means}

    def warm_rates(self) -> dict[str, float]:
        """Rates since the first update."""
        return self._rates(self._warm or self._now())

    def _now(self) -> tuple[float, int, int]:
        return time.monotonic(), self.env_steps, self.updates

    def _rates(self, since: tuple[float, int, int]) -> dict[str, float]:
        seconds, steps, updates = (now - then for now, then in zip(self._now(), since, strict=True))
        seconds = max(seconds, 1e-9)
        return {"steps_per_second": steps / seconds, "updates_per_second": updates / seconds}
