"""The learner's account of a run: actors' totals, episodes, metrics and rates."""

import collections
import time
from collections.abc import Mapping
from typing import Any

from repertory.core.loops.actor_presence import ActorPresence
from repertory.core.run.plan import Plan

PARTS = ("env", "acting", "replay", "update")
_ROW_SECONDS = 1.0
_ROWS_A_RUN = 100
_SAVED = ("env_steps", "episodes", "updates", "evaluations", "score")


class RunMetrics:
    """Actors send running totals, so a lost event loses no steps.

    Attributes:
        actors: the last event of every actor that has written to this start of replay.
        items: how many those actors have announced.
        version: of the parameters behind the last event.
    """

    def __init__(self, plan: Plan, saved: Mapping[str, Any], validates: bool, in_turn: bool) -> None:
        """Actors that run `in_turn` share one clock, so their times add up. Otherwise they are averaged."""
        self._plan, self._validates = plan, validates
        self._in_turn, self.roster = in_turn, ActorPresence()
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self.actors: dict[str, Mapping[str, Any]] = {}
        self.env_steps, self.episodes, self.updates, self.evaluations, self.score = (
            saved.get(name, 0) for name in _SAVED
        )
        self.items, self.version = 0, self.updates
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._last = self._now()
        self._warm: tuple[float, int, int] | None = None

    def to_save(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def scored(self, score: float) -> None:
        self.evaluations, self.score = self.evaluations + 1, score

    def hear(self, event: Mapping[str, Any]) -> None:
        if "eval_return" in event:
            if not self._validates:
                self.scored(event["eval_return"])
            return
        self.roster.hear(event)
        if "actor" not in event:  # A guest that only says that it is there.
            return
        before = self.actors.get(event["actor"], {"env_steps": 0, "items": 0})
        self.actors[event["actor"]], self.version = event, event["version"]
        self.env_steps += event["env_steps"] - before["env_steps"]
        self.items += event["items"] - before["items"]
        clocks = 1 if self._in_turn else self._plan.actors + len(self.roster.guests())
        for part, seconds in event["seconds"].items():
            self.spend(part, seconds / max(1, clocks))
        self.episodes += len(event["episodes"])
        for gained, length in event["episodes"]:
            self.note({"episode_return": gained, "episode_length": length})

    def note(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)

    def spend(self, part: str, seconds: float) -> None:
        if self._warm is not None:
            self._seconds[part] += seconds

    def count_updates(self, updates: int) -> None:
        self.updates = updates
        self._warm = self._warm or self._now()

    def row_is_due(self) -> bool:
        then, env_steps, updates = self._last
        if (self.env_steps, self.updates) == (env_steps, updates):
            return False
        first_update = self._warm is not None and then < self._warm[0]
        gone = self._plan.position(self.env_steps - env_steps, self.updates - updates)
        far = gone >= self._plan.steps / _ROWS_A_RUN
        return first_update or far or time.monotonic() - then >= _ROW_SECONDS

    def row(self) -> dict[str, Any]:
        """The totals, and the means and rates since the row before."""
        means = {name: sum(values) / len(values) for name, values in self._values.items()}
        totals = {"env_steps": self.env_steps, "updates": self.updates, "episodes": self.episodes}
        if guests := self.roster.guests():
            totals["joined_actors"] = len(guests)
        rates = self._rates(self._last)
        self._values.clear()
        self._last = self._now()
        return {**totals, **rates, **self._shares(), **means}

    def warm_rates(self) -> dict[str, float]:
        """Rates since the first update."""
        return self._rates(self._warm or self._now())

    def _shares(self) -> dict[str, float]:
        """Of the time since the first update. What is left of each side's is spent waiting on replay."""
        if self._warm is None or self.updates == self._warm[2]:
            return {}
        elapsed = time.monotonic() - self._warm[0]
        shares = {f"time/{part}": min(1.0, seconds / elapsed) for part, seconds in self._seconds.items()}
        shares["time/learner_waiting"] = max(0.0, 1 - shares["time/update"] - shares["time/replay"])
        if not self._plan.offline:
            shares["time/actors_waiting"] = max(0.0, 1 - shares["time/env"] - shares["time/acting"])
        return shares

    def _now(self) -> tuple[float, int, int]:
        return time.monotonic(), self.env_steps, self.updates

    def _rates(self, since: tuple[float, int, int]) -> dict[str, float]:
        seconds, steps, updates = (now - then for now, then in zip(self._now(), since, strict=True))
        seconds = max(seconds, 1e-9)
        return {"steps_per_second": steps / seconds, "updates_per_second": updates / seconds}
