"""The learner's loop, one fused call at a time.

It needs no thread. JAX dispatches a call and returns, so the host settles the call before it
(priorities, parameters, metrics) and fetches for the next while the device works.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from repertory.core import fused, messages, seeds
from repertory.core.chunk import Tree
from repertory.core.experiment import Experiment
from repertory.core.messages import Notice
from repertory.core.priorities import PriorityScale, importance_weights
from repertory.core.replay import Client, Sample, Status, Unavailable
from repertory.core.sources import Replay
from repertory.core.tally import Tally

_PUBLISH_EVERY = 64  # Updates, while the learner is the bottleneck. An idle one publishes at once.


class _Call(NamedTuple):
    outputs: fused.Outputs
    keys: np.ndarray
    updates: int


class Learner:
    """Learns from what the actors write, and ends the run when the budget is spent."""

    def __init__(
        self, experiment: Experiment, client: Client, log: Callable[[Mapping[str, Any]], None]
    ) -> None:
        self._experiment, self._plan, self._client, self._log = experiment, experiment.plan, client, log
        source = self._plan.source
        self._ratio = source.ratio if isinstance(source, Replay) else None
        self._warmup = source.warmup if isinstance(source, Replay) else 0
        self._priority = source.priority if isinstance(source, Replay) else None
        self._random = np.random.default_rng(seeds.derive(experiment.seed, "learner"))
        self._scale = PriorityScale()
        self.state, self._params = jax.jit(self._init)(seeds.random_key(experiment.seed, "init"))
        # On the CPU, jax 0.6 runs a call with donated arguments before it returns, and nothing would overlap.
        donated = () if jax.default_backend() == "cpu" else (0,)
        self._updates: Any = jax.jit(functools.partial(fused.updates, experiment), donate_argnums=donated)
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # Before the first parameters go out, or actors with no limit would spend the budget meanwhile.
            self._updates = self._updates.lower(self.state, fused.blank_inputs(experiment)).compile()
        self.tally = Tally(self._plan.steps)
        self.finished = False
        self._dispatched = self._inserted = self._steps_before = 0
        self._running: _Call | None = None
        self._publish()

    def step(self) -> bool:
        """Starts a call if the limiter allows one, and otherwise catches up. Says whether anything moved."""
        status = self._listen()
        spent = self.tally.env_steps >= self._plan.steps
        ready = self._experiment.table.can_sample(status, self._plan.batch)
        if ready and not (spent and self._has_done_enough()):
            sample = self._client.sample(self._plan.batch)
            # The limiter counts rows, of which some lie between episodes. Letting a fetch go keeps the
            # ratio one of updates to real steps.
            if self._ratio is None or not self._has_done_enough():
                self._dispatch(sample)
            moved = True
        elif spent and (ready or self._all_items_are_in(status)):
            self.finish()
            return True
        else:
            moved = self._settle()
            if self._notice.updates != self.tally.updates or self._actors_await_the_count():
                self._publish()
                moved = True
        if self.tally.row_is_due():
            self._log(self.tally.row())
        return moved

    def finish(self) -> None:
        """Publishes the last parameters, marked as such."""
        self._settle()
        with contextlib.suppress(Unavailable):  # One slow answer must not cost the last parameters.
            self._listen()
        self.finished = True
        self._publish()
        self._log(self.tally.row())

    @property
    def payload(self) -> bytes:
        """The latest settled parameters, which are refused if they are not finite."""
        for name, leaf in messages.named_leaves(jax.device_get(self._params)).items():
            if not np.isfinite(leaf).all():
                raise FloatingPointError(f"NaN or infinity in the parameter {name}.")
        return self._experiment.params.to_bytes(self._params)

    def _init(self, key: np.ndarray) -> tuple[Tree, Tree]:
        state = fused.strong(self._experiment.agent.init(key))
        return state, self._experiment.agent.publish(state)

    def _listen(self) -> Status:
        """Reads the table's count first and the events after, so that the events cover that count."""
        status = self._client.status()
        if status.events or status.inserted != self._inserted:
            for event in self._client.drain():
                self.tally.hear(messages.decode(event)[0])
        self._inserted = status.inserted
        return status

    def _has_done_enough(self) -> bool:
        """For the steps so far. A queue is always emptied, and replay with no ratio owes nothing."""
        if self._ratio is None:
            return isinstance(self._plan.source, Replay)
        return self._dispatched >= self._ratio * (min(self.tally.env_steps, self._plan.steps) - self._warmup)

    def _all_items_are_in(self, status: Status) -> bool:
        if self._plan.synchronous:
            return self._dispatched > self._notice.updates  # The round that spent the budget is complete.
        return status.inserted >= self.tally.items

    def _actors_await_the_count(self) -> bool:
        if self._plan.synchronous or self._inserted == self._notice.inserted:
            return False
        return self._notice.steps_at_most(self._inserted, self._plan.advance) >= self._plan.steps

    def _dispatch(self, sample: Sample) -> None:
        items, labels = sample.items, self._experiment.items.labels(sample.items)
        if self._plan.synchronous:
            items = items[np.argsort(labels["slot"])]
        # Schedules follow the learner's own place in the run, which actors are always somewhat ahead of.
        position = self._warmup + self._dispatched / self._ratio if self._ratio else self._steps_before
        self._steps_before = self.tally.env_steps
        importance = np.ones(len(items))
        if self._priority:
            progress = min(1.0, position / self._plan.steps)
            importance = importance_weights(sample.probabilities, self._priority.importance, progress)
        evaluated = self.tally.evaluations, self.tally.eval_return
        inputs = fused.make_inputs(self._experiment, items, importance, position, self._random, *evaluated)
        self.state, outputs = self._updates(self.state, inputs)
        versions = [actor["version"] for actor in self.tally.actors.values()]
        lag = self._dispatched - np.mean(labels["version"] if self._experiment.table.queue else versions)
        self.tally.note({"policy_lag": float(lag)})
        self._dispatched += self._plan.pack
        self._settle()
        self._running = _Call(outputs, sample.keys, self._dispatched)
        if self.tally.updates - self._notice.updates >= (
            1 if self._experiment.table.queue else _PUBLISH_EVERY
        ):
            self._publish()

    def _settle(self) -> bool:
        """Waits for the call in flight, if there is one, and passes on what it found."""
        if self._running is None:
            return False
        (outputs, keys, updates), self._running = self._running, None
        metrics = {name: float(np.asarray(value)) for name, value in outputs.metrics.items()}
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        if broken:
            raise FloatingPointError(f"NaN or infinity in {', '.join(broken)} by update {updates}.")
        if outputs.errors is not None:
            self._client.update_priorities(keys, self._scale.priorities(np.asarray(outputs.errors)))
        self._params = outputs.params
        self.tally.note(metrics)
        self.tally.count_updates(updates)
        return True

    def _publish(self) -> None:
        self._notice = Notice(
            updates=self.tally.updates,
            env_steps=self.tally.env_steps,
            inserted=self._inserted,
            priority=self._scale.for_new_items,
            leases=self._plan.leases(self.tally.updates) if self._plan.synchronous else [],
            finished=self.finished,
        )
        self._client.publish(messages.encode(dataclasses.asdict(self._notice), self.payload))
