"""What the learner is fed, and when: replay as its limiter allows, whole rounds, or a dataset alone."""

import time

import numpy as np

from repertory.core.loops.fused_update import Fetch
from repertory.core.loops.metrics import RunMetrics
from repertory.core.replay.messages import ParameterHeader
from repertory.core.replay.priorities import importance_weights
from repertory.core.replay.service import Client, Status
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Replay

_LAST_ITEMS_SECONDS, _LAST_ITEMS_POLLS = 2.0, 10


class Feed:
    """A dataset alone, which is always ready. In every method, `done` counts the updates dispatched."""

    def __init__(
        self, experiment: Experiment, client: Client, run_metrics: RunMetrics, restored: int
    ) -> None:
        self._experiment, self._plan, self._client, self._run_metrics = (
            experiment,
            experiment.plan,
            client,
            run_metrics,
        )
        self._table, self._restored = experiment.table.restoring(restored), restored
        self._steps_before = run_metrics.env_steps

    def take(self, status: Status, done: int) -> Fetch | None:
        """The next call's data, if a call is due."""
        left = self._plan.steps - done
        return Fetch(min(self._plan.pack, left), done) if left > 0 else None

    def is_exhausted(self, status: Status, notice: ParameterHeader, done: int) -> bool:
        """Whether the run is over, given that there was nothing to take."""
        return True

    def actors_await(self, status: Status, notice: ParameterHeader) -> bool:
        """Whether actors have paused for a fresh count of the steps, or for fresh leases."""
        return False

    def leases(self) -> list[str]:
        """To be published: who fills each group of a round's slots."""
        return []

    @property
    def _spent(self) -> bool:
        return self._run_metrics.env_steps >= self._plan.steps

    def _fresh_fetch(self, items: np.ndarray, keys: np.ndarray | None, done: int) -> Fetch:
        """With no replay ratio to go by, schedules follow the steps as they were at the call before."""
        position, self._steps_before = self._steps_before, self._run_metrics.env_steps
        versions = (
            self._experiment.items.labels(items)["version"]
            if self._table.queue
            else self._run_metrics.version
        )
        self._run_metrics.note({"policy_lag": float(done - np.mean(versions))})
        return Fetch(self._plan.pack, position, items, np.ones(len(items)), keys)


class Rounds(Feed):
    """Every slot filled once with the current parameters, and in the order of the slots."""

    def __init__(
        self, experiment: Experiment, client: Client, run_metrics: RunMetrics, restored: int
    ) -> None:
        super().__init__(experiment, client, run_metrics, restored)
        self._slots: dict[int, np.ndarray] = {}
        self._round = -1
        self._holders: list[str] = []

    def leases(self) -> list[str]:
        """Groups are dealt in turn. One whose holder has gone before filling it is dealt again."""
        run_metrics, size = self._run_metrics, self._plan.envs_per_actor
        if self._round != run_metrics.updates:
            self._round = run_metrics.updates
            self._holders = [] if self._spent else [""] * (self._plan.batch // size)
        present = [*map(str, range(self._plan.actors)), *run_metrics.roster.guests()]
        for group, holder in enumerate(self._holders):
            filled = all(slot in self._slots for slot in range(group * size, (group + 1) * size))
            if present and holder not in present and not filled:
                self._holders[group] = present[(self._round * len(self._holders) + group) % len(present)]
        return list(self._holders)

    def actors_await(self, status: Status, notice: ParameterHeader) -> bool:
        return self.leases() != notice.leases

    def take(self, status: Status, done: int) -> Fetch | None:
        if waiting := status.inserted - status.sampled:
            items = self._client.sample(waiting).items
            # An actor that replaces another fills its slots again, and may find the round over.
            for item, label in zip(items, self._experiment.items.labels(items), strict=True):
                if label["version"] == done:
                    self._slots.setdefault(int(label["slot"]), item)
        if len(self._slots) < self._plan.batch:
            return None
        return self._fresh_fetch(
            np.array([self._slots.pop(slot) for slot in range(self._plan.batch)]), None, done
        )

    def is_exhausted(self, status: Status, notice: ParameterHeader, done: int) -> bool:
        return self._spent and (done > notice.updates or not notice.leases)


class Stream(Feed):
    """Replay, or a queue whose actors do not wait for parameters."""

    def __init__(
        self, experiment: Experiment, client: Client, run_metrics: RunMetrics, restored: int
    ) -> None:
        super().__init__(experiment, client, run_metrics, restored)
        source = self._plan.source
        self._replay = source if isinstance(source, Replay) else None
        self._ratio = self._replay and self._replay.ratio
        if self._replay and self._ratio:
            # Steps that earn no update: all those before now that have not, and what the warm-up lacks.
            lacking = max(0, self._replay.warmup - restored * self._plan.advance)
            self._unpaid = run_metrics.env_steps - run_metrics.updates / self._ratio + lacking
        self._last_item, self._polls = (-1, 0.0), 0

    def take(self, status: Status, done: int) -> Fetch | None:
        while self._table.can_sample(status, self._plan.batch) and not (self._spent and self._is_even(done)):
            sample = self._client.sample(self._plan.batch)
            # The limiter counts rows, of which some lie between episodes. Letting a fetch go keeps the
            # ratio one of updates to real steps.
            if self._ratio and self._is_even(done):
                status = status._replace(sampled=status.sampled + self._plan.batch)
                continue
            fetch = self._fresh_fetch(sample.items, sample.keys, done)
            if self._ratio:  # The learner's own place in the run, which actors are always somewhat ahead of.
                fetch = fetch._replace(position=self._unpaid + done / self._ratio)
            if self._replay and self._replay.priority:
                exponent, progress = (
                    self._replay.priority.importance,
                    min(1, fetch.position / self._plan.steps),
                )
                fetch = fetch._replace(
                    importance=importance_weights(sample.probabilities, exponent, progress)
                )
            return fetch
        return None

    def is_exhausted(self, status: Status, notice: ParameterHeader, done: int) -> bool:
        if not self._spent:
            return False
        if status.inserted != self._last_item[0]:
            self._last_item, self._polls = (status.inserted, time.monotonic()), 0
        self._polls += 1
        # An actor that died may have announced items that will never come. Inline, every living one has
        # had a turn within a few polls, so the clock decides nothing there.
        waited = (
            self._polls > _LAST_ITEMS_POLLS and time.monotonic() - self._last_item[1] > _LAST_ITEMS_SECONDS
        )
        return self._is_even(done) or waited or status.inserted >= self._restored + self._run_metrics.items

    def actors_await(self, status: Status, notice: ParameterHeader) -> bool:
        bound = notice.steps_at_most(status.inserted, self._plan.advance)
        return status.inserted != notice.inserted and bound >= self._plan.steps

    def _is_even(self, done: int) -> bool:
        """With the steps so far. A queue is always emptied, and replay with no ratio owes nothing."""
        if not self._ratio:
            return self._replay is not None
        return (
            done >= self._ratio * (min(self._run_metrics.env_steps, self._plan.steps) - self._unpaid) - 1e-6
        )


def choose(experiment: Experiment) -> type[Feed]:
    return Feed if experiment.plan.offline else Rounds if experiment.plan.synchronous else Stream
