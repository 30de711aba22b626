"""One seed of a compiled program, as the host sees it: its metrics, its parameters and its checkpoints."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.data.replay.on_device import DeviceReplay, Ring
from repertory.job.experiment import Experiment
from repertory.loops import learner
from repertory.loops.compiled.program import LoopState, Results
from repertory.loops.metrics import RunMetrics
from repertory.loops.progress import Counters, Progress
from repertory.runtime import seeds
from repertory.store import checkpoint
from repertory.store.checkpoint import StartPoint


class Seed(NamedTuple):
    """One of the runs that share a program: its seed, where it starts, and where its rows of metrics go.

    `env_changes` gives its curriculum's changes so far, from `changes.encode`.
    """

    seed: int
    start: StartPoint
    log: Callable[[Mapping[str, Any]], None]
    env_changes: Callable[[], str]


class OnHost(NamedTuple):
    """Functions that fetch one seed's part of what is on the device, as NumPy arrays.

    `state` leaves out the items in replay, which may take most of the memory.
    """

    results: Callable[[], Results]
    state: Callable[[], LoopState]
    params: Callable[[], Tree]
    ring: Callable[[], Ring]


def _overwrite(arrays: Tree, values: Tree) -> None:
    jax.tree.map(lambda array, value: np.copyto(array, value, "same_kind"), arrays, values)


class SeedLearner:
    """Implements the Learner interface for one seed. `step` takes in the results of the latest call.

    Attributes:
        is_waiting: whether the seed has reached its next evaluation or its budget, with all updates made.
        evaluated_at: the count of steps at its latest evaluation.
    """

    def __init__(self, experiment: Experiment, seed: Seed, replay: DeviceReplay, on_host: OnHost) -> None:
        self._experiment, self._seed, self._replay, self._on_host = experiment, seed, replay, on_host
        self._saved = Counters.from_saved(seed.start.progress())
        self.run_metrics = RunMetrics(experiment.plan, self._saved, False, True, times_parts=False)
        evaluated_at = self._saved.evaluated_at
        self.evaluated_at = self._saved.env_steps if evaluated_at is None else evaluated_at
        self.started = self.finished = self.is_waiting = False

    @property
    def first_keys(self) -> list[np.ndarray]:
        """The keys for `Program.init`. A run that goes on without its environments gets new streams."""
        seed, done = self._seed.seed, self.run_metrics.env_steps
        streams = (seeds.random_key(seed, name, done) for name in ("env", "acting", "learning"))
        return [seeds.random_key(seed, "init"), *streams]

    def key_for_evaluation(self) -> np.ndarray:
        return seeds.random_key(self._seed.seed, "evaluation", self.run_metrics.evaluations)

    def begin(self, unbounded: list[str]) -> None:
        """Takes the names of the arrays that start infinite, and so may be in a checkpoint."""
        self._unbounded, self.started = unbounded, True
        self._seed.log(self.run_metrics.row())

    def step(self) -> bool:
        """Raises if the call met a fault, such as a NaN."""
        (totals, steps, is_waiting), metrics = self._on_host.results(), self.run_metrics
        if faults := [fault for fault, happened in totals.faults.items() if happened]:
            # A NaN in an observation makes one in the action too, and the cause is the better message.
            cause = next((each for each in faults if "observation" in each), faults[0])
            raise ValueError(f"{cause} That was by step {steps.exact():,}.")
        self.is_waiting = bool(is_waiting)
        if not totals.packs and steps.exact() == metrics.env_steps:
            return False
        metrics.env_steps, ended = int(steps.exact()), int(totals.episodes.number)
        if ended:
            metrics.episodes += ended
            metrics.count_diverged(int(totals.episodes.diverged))
            returns, lengths = (float(total) / ended for total in totals.episodes[1:3])
            metrics.record({"episode_return": returns, "episode_length": lengths})
            metrics.record_info_means(totals.episodes.info.means(ended))
        if packs := int(totals.packs):
            updates = metrics.updates + packs * self._experiment.plan.pack
            sums = learner.finite(totals.metrics, updates)
            metrics.record_agent_metrics({name: total / packs for name, total in sums.items()})
            metrics.count_updates(updates)
        self._seed.log(metrics.row())
        return True

    def finish(self) -> None:
        self.run_metrics.stop_clock()
        self.finished = True

    @property
    def payload(self) -> bytes:
        return learner.as_payload(self._experiment, self._on_host.params())

    def snapshot(self) -> checkpoint.Snapshot:
        """It has all that a `Learner` needs too, so that another launcher can go on from it."""
        state, metrics = self._on_host.state(), self.run_metrics
        random = np.random.default_rng(seeds.derive(self._seed.seed, "learner", metrics.updates))
        counters = metrics.counters()
        counters.random, counters.evaluated_at = random.bit_generator.state, self.evaluated_at
        counters.envs_made_with = self._envs_made_with
        if ring := state.ring:
            counters.priority_scale = {name: float(each) for name, each in ring.scale._asdict().items()}
            counters.ring = {
                "position": int(ring.position),
                "held": int(ring.held),
                "steps_to_learn": float(state.progress.steps_to_learn),
            }
        return checkpoint.Snapshot(state.agent, counters.to_save(), self._unbounded, state.experience)

    def replay_writer(self) -> Callable[[Path], None]:
        return functools.partial(self._replay.save, self._on_host.ring())

    def restore(self, state: LoopState) -> str | None:
        """Overwrites a new state of NumPy arrays with the checkpoint's. Says why, if the envs stay new."""
        start, saved = self._seed.start, self._saved
        _overwrite(state.agent, start.state(state.agent))
        _overwrite(state.progress, Progress.at_start(self._experiment.plan, start.env_steps, start.items))
        if state.ring:
            was = saved.ring or {}
            is_whole = was.get("held") == start.items
            # A full ring gets its items back in their old places, so that the same draws find the same items.
            oldest = was["position"] if is_whole and start.items == self._experiment.table.size else 0
            self._replay.restore(state.ring, start.replay(self._experiment.items.item_bytes), oldest)
            _overwrite(state.ring.scale, state.ring.scale._replace(**saved.priority_scale or {}))
            if is_whole:
                state.progress.steps_to_learn[...] = was["steps_to_learn"]
        if not start.has_envs():
            return "the checkpoint is from another launcher" if start.env_steps else None
        if saved.envs_made_with != self._envs_made_with:
            return "env_kwargs have changed"
        try:
            _overwrite(state.experience, start.envs(state.experience))
        except UsageError:
            return "the number of environments, their state's fields or the items' layout has changed"
        return None

    @property
    def _envs_made_with(self) -> str:
        return json.dumps(self._experiment.env.maker.kwargs, sort_keys=True, default=str)
