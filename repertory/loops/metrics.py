"""The run's metrics, which the learner gathers into rows. Here a row is one line of the metrics log.

A metric reaches a row in one of three ways:

- From a loss. The loss puts it in `Report.metrics`, and the Trainer prefixes the objective's name. The
  compiled call averages it over its updates, and the learner passes it to `record_agent_metrics`.
- From an actor. `Actor._write` adds it to the event that it posts through the replay service. The learner
  passes each event to `record_event`, which adds to a total or calls `record`.
- From the learner's host code, which calls `record` itself, as `feeds.py` does for `policy_lag`.

When `row_is_due`, the learner calls `row` and passes the result to its `log` function. A row holds the
totals, the throughput, and the mean of each metric recorded since the previous row. The evaluator reports its
own rows, and sends only its return here, for the plateau schedule.
"""

import collections
import time
from collections.abc import Mapping
from typing import Any

from repertory.data.plan import Plan
from repertory.envs import episodes
from repertory.loops.progress import Counters
from repertory.runtime.nodes import JOINED_PREFIX

HELLO_SECONDS = 1.0  # How often a joined actor with no slots to fill tells the learner that it is alive.
_SILENCE_SECONDS = 5.0
PARTS = ("env", "acting", "replay", "update")
_ROW_SECONDS = 1.0
ROWS_PER_RUN = 100
_MOST_DIVERGED, _LEAST_STEPS_JUDGED = 0.01, 10_000
# The names of a run's own metrics. An agent's metric with one of them is logged as `agent/NAME`.
_RESERVED = {"env_steps", "updates", "seconds", "episodes", "episode_return", "episode_length", "epoch"}
_RESERVED |= {"steps_per_second", "updates_per_second", "joined_actors", "policy_lag", "validation_loss"}
_RESERVED |= {"eval_return", "eval_length", "eval_capped", "eval_env_steps", "eval_updates", "eval_seconds"}
_RESERVED |= {"episode_success", "eval_success", "diverged_steps"}


class ActorPresence:
    """An actor counts as gone after a silence of five seconds plus twice the time that its last item took."""

    def __init__(self) -> None:
        self._last_seen: dict[str, float] = {}
        self._item_seconds: dict[str, float] = {}
        self._latest_item_seconds = 0.0

    def record_event(self, event: Mapping[str, Any]) -> None:
        self._last_seen[event["from"]] = time.monotonic()
        if "seconds" in event:
            self._item_seconds[event["from"]] = self._latest_item_seconds = sum(event["seconds"].values())

    def present(self) -> list[str]:
        """Forgets the actors that have gone, and returns the ids of the rest."""
        now = time.monotonic()
        for name, last_seen in list(self._last_seen.items()):
            item_seconds = self._item_seconds.get(name, self._latest_item_seconds)
            if now - last_seen > _SILENCE_SECONDS + 2 * item_seconds:
                del self._last_seen[name]
                self._item_seconds.pop(name, None)
        return sorted(self._last_seen)

    def joined_actors(self) -> list[str]:
        return [name for name in self.present() if name.startswith(JOINED_PREFIX)]


class RunMetrics:
    """The totals and the recent metrics of a run. Actors send running totals, so a lost event loses no steps.

    Attributes:
        actors: the latest event of every actor that has written since the replay service started.
        items: how many items those actors have announced.
        version: the version of the parameters that the latest event's actor used.
    """

    def __init__(
        self,
        plan: Plan,
        saved: Counters,
        validates: bool,
        actors_run_inline: bool,
        times_parts: bool = True,
    ) -> None:
        """Inline actors take turns in one thread, so their times add up. Parallel actors' are averaged.

        The parts of one compiled program cannot be timed, so `times_parts` is false for it.
        """
        self._plan, self._validates, self._times_parts = plan, validates, times_parts
        self._stopped_at: float | None = None
        self._actors_run_inline, self.presence = actors_run_inline, ActorPresence()
        self._seconds = collections.defaultdict(float, dict.fromkeys(PARTS, 0.0))
        self.actors: dict[str, Mapping[str, Any]] = {}
        self.env_steps, self.episodes, self.updates = saved.env_steps, saved.episodes, saved.updates
        self.evaluations, self.score = saved.evaluations, saved.score
        self.diverged_steps = saved.diverged_steps or 0
        self.items, self.version = 0, self.updates
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._average_infos = episodes.InfoAverager()
        self._last_row = self._now()
        self._first_update: tuple[float, int, int] | None = None

    def counters(self) -> Counters:
        """Its part of what a checkpoint keeps."""
        return Counters(
            env_steps=self.env_steps,
            episodes=self.episodes,
            updates=self.updates,
            evaluations=self.evaluations,
            score=self.score,
            diverged_steps=self.diverged_steps or None,
        )

    def record_score(self, score: float) -> None:
        """Counts an evaluation or a validation, whose score the plateau schedule reads."""
        self.evaluations, self.score = self.evaluations + 1, score

    def record_event(self, event: Mapping[str, Any]) -> None:
        """Takes in an event from an actor or from the evaluator."""
        if "eval_return" in event:
            if not self._validates:
                self.record_score(event["eval_return"])
            if self._actors_run_inline:  # In a process of its own, the evaluator holds up nothing.
                self.add_time("evaluation", event["seconds"])
            return
        self.presence.record_event(event)
        if "actor" not in event:  # A joined actor is only saying that it is alive.
            return
        before = self.actors.get(event["actor"], {"env_steps": 0, "items": 0})
        self.actors[event["actor"]], self.version = event, event["version"]
        self.env_steps += event["env_steps"] - before["env_steps"]
        self.items += event["items"] - before["items"]
        clocks = 1 if self._actors_run_inline else self._plan.actors + len(self.presence.joined_actors())
        for part, seconds in event["seconds"].items():
            self.add_time(part, seconds / max(1, clocks))
        self.episodes += len(event["episodes"])
        self.count_diverged(sum(episode[-1] for episode in event["episodes"]))
        for episode_return, length, info, by_group, _ in event["episodes"]:
            self._values["episode_return"].append(episode_return)
            self._values["episode_length"].append(length)
            for group, each in by_group.items():
                self._values[f"episode_return/{group}"].append(each)
            if info or self._average_infos.has_success_flag:
                self.record_info_means(self._average_infos([info]))

    def count_diverged(self, steps: int) -> None:
        """Counts steps that ended their episodes with NaN or infinity. Raises if those are too many."""
        self.diverged_steps += steps
        # A few at the very start say little of their share.
        judged = max(self.env_steps, min(self._plan.steps, _LEAST_STEPS_JUDGED))
        if steps and self.diverged_steps > _MOST_DIVERGED * judged:
            raise FloatingPointError(
                f"The simulation has diverged in {self.diverged_steps:,} of {self.env_steps:,} steps, and "
                f"the limit is {_MOST_DIVERGED:.0%}. Each ended its episode with NaN or infinity in the "
                "observation or the reward. A shorter physics step, or smaller actions, may keep it stable."
            )

    def record_info_means(self, means: episodes.InfoMeans) -> None:
        self.record(means.as_metrics("episode_success", "info/"))

    def record(self, metrics: Mapping[str, float]) -> None:
        """Adds values to the means of the next row."""
        for name, value in metrics.items():
            self._values[name].append(value)

    def record_agent_metrics(self, metrics: Mapping[str, float]) -> None:
        """Does what `record` does, for an agent's metrics, which may not replace any of the run's own."""
        for name, value in metrics.items():
            is_taken = name in _RESERVED or str(name).startswith("time/")
            self._values[f"agent/{name}" if is_taken else name].append(value)

    def add_time(self, part: str, seconds: float) -> None:
        """Adds time spent on one of `PARTS`, or on evaluation. None counts before the first update."""
        if self._first_update is not None:
            self._seconds[part] += seconds

    def count_updates(self, updates: int) -> None:
        self.updates = updates
        self._first_update = self._first_update or self._now()

    def row_is_due(self) -> bool:
        """A row is due after the first update, 1% of the run, or one second, if the run has advanced."""
        then, env_steps, updates = self._last_row
        if (self.env_steps, self.updates) == (env_steps, updates):
            return False
        first_update = self._first_update is not None and then < self._first_update[0]
        advanced = self._plan.position(self.env_steps - env_steps, self.updates - updates)
        far = advanced >= self._plan.steps / ROWS_PER_RUN
        return first_update or far or time.monotonic() - then >= _ROW_SECONDS

    def row(self) -> dict[str, Any]:
        """Returns the totals, and the means and rates since the previous row. The means then start again."""
        means = {name: sum(values) / len(values) for name, values in self._values.items()}
        totals = {"env_steps": self.env_steps, "updates": self.updates, "episodes": self.episodes}
        if self.diverged_steps:
            totals["diverged_steps"] = self.diverged_steps
        if joined_actors := self.presence.joined_actors():
            totals["joined_actors"] = len(joined_actors)
        rates = self._rates(self._last_row)
        self._values.clear()
        self._last_row = self._now()
        return {**totals, **rates, **self._time_shares(), **means}

    def stop_clock(self) -> None:
        """Keeps whatever happens from now on out of the rates."""
        self._stopped_at = self._now()[0]

    def rates_since_first_update(self) -> dict[str, float]:
        """The throughput since the first update, which leaves out start-up and compilation."""
        return self._rates(self._first_update or self._now())

    def _time_shares(self) -> dict[str, float]:
        """Each part's fraction of the time since the first update.

        The rest of the learner's time, and of the actors', is spent waiting on the replay service.
        """
        if not self._times_parts or self._first_update is None or self.updates == self._first_update[2]:
            return {}
        elapsed = time.monotonic() - self._first_update[0]
        shares = {f"time/{part}": min(1.0, seconds / elapsed) for part, seconds in self._seconds.items()}
        shares["time/learner_waiting"] = max(0.0, 1 - shares["time/update"] - shares["time/replay"])
        if not self._plan.offline:
            shares["time/actors_waiting"] = max(0.0, 1 - shares["time/env"] - shares["time/acting"])
        return shares

    def _now(self) -> tuple[float, int, int]:
        return self._stopped_at or time.monotonic(), self.env_steps, self.updates

    def _rates(self, since: tuple[float, int, int]) -> dict[str, float]:
        seconds, steps, updates = (now - then for now, then in zip(self._now(), since, strict=True))
        seconds = max(seconds, 1e-9)
        return {"steps_per_second": steps / seconds, "updates_per_second": updates / seconds}
