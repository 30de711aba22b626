"""Decides what data the learner's next call gets, and when: from a dataset, in rounds, or from replay."""

import time
from collections.abc import Callable

import numpy as np

from repertory.core.chunk import Array
from repertory.core.sources import Replay
from repertory.data.replay.service import Client, ParameterHeader, Status, importance_weights
from repertory.job.experiment import Experiment
from repertory.loops.fused_update import Fetch
from repertory.loops.metrics import RunMetrics
from repertory.loops.progress import Progress

_LAST_ITEMS_SECONDS, _LAST_ITEMS_POLLS = 2.0, 10


class Feed:
    """The base class, and the feed of an offline run, whose dataset is always ready.

    In every method, `done` is the number of updates dispatched so far. `restored` is the number of items that
    came from a checkpoint.
    """

    def __init__(
        self, experiment: Experiment, client: Client, run_metrics: RunMetrics, restored: int
    ) -> None:
        self._experiment, self._plan = experiment, experiment.plan
        self._client, self._run_metrics = client, run_metrics
        self._table = experiment.table.restoring(restored)
        self._restored_to_service = 0 if experiment.replay_on == "device" else restored
        self._steps_before = run_metrics.env_steps

    def take(self, status: Status, done: int) -> Fetch | None:
        """Returns the data for the next call, or None if no call is due."""
        left = self._plan.steps - done
        return Fetch(min(self._plan.pack, left), done) if left > 0 else None

    def is_exhausted(self, status: Status, header: ParameterHeader, done: int) -> bool:
        """Whether the run is over. The learner asks only after `take` has returned None."""
        return True

    def actors_need_header(self, status: Status, header: ParameterHeader) -> bool:
        """Whether actors have paused until a new header brings a fresh step count or new assignments."""
        return False

    def assignments(self) -> list[str]:
        """The id of the actor that fills each group of the round's slots, for `ParameterHeader.leases`."""
        return []

    @property
    def _budget_is_spent(self) -> bool:
        return self._run_metrics.env_steps >= self._plan.steps

    def _make_fetch(self, items: Array, keys: Array, done: int) -> Fetch:
        """Builds a Fetch from items, and records the policy lag.

        Its position, which schedules follow unless there is a replay ratio, is the step count at the previous
        call.
        """
        position, self._steps_before = self._steps_before, self._run_metrics.env_steps
        versions = (
            self._experiment.items.labels(items)["version"]
            if self._table.queue
            else self._run_metrics.version
        )
        self._run_metrics.record({"policy_lag": float(done - np.mean(versions))})
        return Fetch(self._plan.pack, position, items, np.ones(self._plan.batch), keys)


class RoundFeed(Feed):
    """The feed of a synchronous on-policy run.

    In a round, actors fill every slot of the batch once, with the current parameters. The batch is in slot
    order, whichever actor finishes first. A group is as many slots as one actor has environments.
    """

    def __init__(
        self, experiment: Experiment, client: Client, run_metrics: RunMetrics, restored: int
    ) -> None:
        super().__init__(experiment, client, run_metrics, restored)
        self._slots: dict[int, np.ndarray] = {}
        self._round = -1
        self._assignees: list[str] = []

    def assignments(self) -> list[str]:
        """Assigns groups round-robin, and reassigns any whose actor has gone before filling it."""
        run_metrics, size = self._run_metrics, self._plan.envs_per_actor
        if self._round != run_metrics.updates:
            self._round = run_metrics.updates
            self._assignees = [] if self._budget_is_spent else [""] * (self._plan.batch // size)
        present = [*map(str, range(self._plan.actors)), *run_metrics.presence.joined_actors()]
        for group, assignee in enumerate(self._assignees):
            filled = all(slot in self._slots for slot in range(group * size, (group + 1) * size))
            if present and assignee not in present and not filled:
                self._assignees[group] = present[(self._round * len(self._assignees) + group) % len(present)]
        return list(self._assignees)

    def actors_need_header(self, status: Status, header: ParameterHeader) -> bool:
        return self.assignments() != header.leases

    def take(self, status: Status, done: int) -> Fetch | None:
        if waiting := status.inserted - status.sampled:
            items = self._client.sample(waiting).items
            # A restarted actor fills its slots again, perhaps after the round is over. So duplicates, and
            # items from older parameters, are dropped.
            for item, label in zip(items, self._experiment.items.labels(items), strict=True):
                if label["version"] == done:
                    self._slots.setdefault(int(label["slot"]), item)
        if len(self._slots) < self._plan.batch:
            return None
        return self._make_fetch(
            np.array([self._slots.pop(slot) for slot in range(self._plan.batch)]), None, done
        )

    def is_exhausted(self, status: Status, header: ParameterHeader, done: int) -> bool:
        return self._budget_is_spent and (done > header.updates or not header.leases)


class StreamFeed(Feed):
    """The feed of a replay buffer, or of a queue whose actors do not wait for new parameters."""

    def __init__(
        self, experiment: Experiment, client: Client, run_metrics: RunMetrics, restored: int
    ) -> None:
        super().__init__(experiment, client, run_metrics, restored)
        source = self._plan.source
        self._replay = source if isinstance(source, Replay) else None
        self._ratio = self._replay and self._replay.ratio
        self._progress = Progress.at_start(self._plan, run_metrics.env_steps, restored)
        self._last_item, self._polls = (-1, 0.0), 0

    def take(self, status: Status, done: int) -> Fetch | None:
        self._count_steps()
        if self._is_warming_up:
            return None
        while self._table.can_sample(status, self._plan.batch) and not (
            self._budget_is_spent and self._is_caught_up
        ):
            sample = self._client.sample(self._plan.batch)
            # The rate limiter counts rows, including those between episodes and relabelled ones. Discarding
            # a sample now and then keeps the ratio one of updates to real steps.
            if self._ratio and self._is_caught_up:
                status = status._replace(sampled=status.sampled + self._plan.batch)
                continue
            fetch = self._make_fetch(sample.items, sample.keys, done)
            if self._replay and self._ratio:
                fetch = fetch._replace(position=self._progress.position)
                self._progress = self._progress.after_updates(self._replay)
            if self._replay and self._replay.priority:
                progress = min(1, fetch.position / self._plan.steps)
                weights = importance_weights(sample.probabilities, self._replay.priority.importance, progress)
                fetch = fetch._replace(importance=weights)
            return fetch
        return None

    def is_exhausted(self, status: Status, header: ParameterHeader, done: int) -> bool:
        if not self._budget_is_spent:
            return False
        if status.inserted != self._last_item[0]:
            self._last_item, self._polls = (status.inserted, time.monotonic()), 0
        self._polls += 1
        # An actor that died may have announced items that will never arrive, so the wait has a time limit.
        # With the inline launcher, every live actor runs within a few polls, so the result does not depend on
        # the clock.
        waited = (
            self._polls > _LAST_ITEMS_POLLS and time.monotonic() - self._last_item[1] > _LAST_ITEMS_SECONDS
        )
        return (
            self._is_caught_up
            or waited
            or status.inserted >= self._restored_to_service + self._run_metrics.items
        )

    def actors_need_header(self, status: Status, header: ParameterHeader) -> bool:
        bound = header.steps_at_most(status.inserted, self._plan.advance)
        # Actors estimate the step count from the items, and extra rows would put that far too high.
        return status.inserted != header.inserted and (bound >= self._plan.steps or self._plan.has_extra_rows)

    def _count_steps(self) -> None:
        if new_steps := self._run_metrics.env_steps - int(self._progress.steps.as_float()):
            self._progress = self._progress.after_steps(new_steps)

    @property
    def _is_warming_up(self) -> bool:
        """The table counts rows toward its warm-up, and there may be more of those than steps."""
        is_unchecked = self._plan.has_extra_rows and not self._ratio
        return bool(self._replay and is_unchecked and self._run_metrics.env_steps < self._replay.warmup)

    @property
    def _is_caught_up(self) -> bool:
        """Whether the learner has made all the updates that the steps so far call for.

        A queue is never caught up, because it must be emptied. Replay with no ratio always is.
        """
        if not self._ratio:
            return self._replay is not None
        return not self._progress.updates_are_due(self._plan)


class RingFeed(StreamFeed):
    """The feed of a replay on the device. It moves items there from the service's queue, through `store`.

    Its Fetch has no items, and may be for many packs. The rate limiter counts the items that have been moved.
    """

    def __init__(
        self,
        experiment: Experiment,
        client: Client,
        run_metrics: RunMetrics,
        restored: int,
        store: Callable[[np.ndarray], None],
    ) -> None:
        super().__init__(experiment, client, run_metrics, restored)
        self._store, self._stored, self._sampled = store, restored, 0

    def move_items(self, status: Status, takes_all: bool) -> None:
        """Moves whole intakes, or all the items that wait."""
        waiting, intake = status.inserted - status.sampled, self._experiment.intake
        if count := waiting if takes_all else waiting - waiting % intake:
            items, self._stored = self._client.sample(count).items, self._stored + count
            for start in range(0, count, intake):
                self._store(items[start : start + intake])

    def take(self, status: Status, done: int) -> Fetch | None:
        self._count_steps()
        self.move_items(status, takes_all=self._budget_is_spent or not self._ratio)
        batch = self._plan.batch
        moved = status._replace(inserted=self._stored, sampled=self._sampled)
        if not (self._replay and self._ratio):
            is_due = self._table.can_sample(moved, batch) and not (
                self._is_warming_up or self._budget_is_spent
            )
            return self._make_fetch(None, None, done) if is_due else None
        allowed = self._table.batches_allowed(moved, batch)
        self._sampled += allowed * batch  # What no real steps have earned is discarded, as on the host.
        if not (packs := min(allowed, self._progress.packs_due(self._plan))):
            return None
        position, self._progress = self._progress.position, self._progress.after_updates(self._replay, packs)
        return self._make_fetch(None, None, done)._replace(updates=packs * self._plan.pack, position=position)


def choose(experiment: Experiment) -> type[Feed]:
    """Returns the Feed class for the experiment's source."""
    return Feed if experiment.plan.offline else RoundFeed if experiment.plan.synchronous else StreamFeed
