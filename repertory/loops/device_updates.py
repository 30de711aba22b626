"""Packs of updates whose data is drawn on the device, for the compiled loop and for `--replay-on device`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.agent import Context
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.sources import Replay
from repertory.data.datasets import sampler
from repertory.data.replay.on_device import DeviceReplay, Ring
from repertory.data.replay.service import importance_weights
from repertory.job.experiment import Experiment
from repertory.loops import fused_update
from repertory.runtime import devices

_MOST_GROWTH = 8


class Keys(NamedTuple):
    """The keys for a pack of updates, and the one from which the next pack's come."""

    following: Array
    items: Array
    offsets: Array
    datasets: Array
    updates: Array

    @staticmethod
    def of(key: Array) -> "Keys":
        return Keys(*jax.random.split(key, len(Keys._fields)))


def next_limit(limit: int, used: int, seconds: float, wanted_seconds: float) -> int:
    """How much of some work the next call may do, given that the latest one did `used` in `seconds`."""
    if not used:
        return limit
    fits = used * wanted_seconds / max(seconds, 1e-6)
    return max(1, int(min(fits, max(limit, _MOST_GROWTH * used), 2**30)))


class DeviceUpdates:
    """Pure functions that run one pack of updates. `datasets` is from `DatasetSampler.for_device`.

    The metrics that they return have the largest error too, so that it is checked. That is never logged.
    """

    def __init__(self, experiment: Experiment, used: devices.Devices) -> None:
        self._experiment, self._plan = experiment, experiment.plan
        self.replay = DeviceReplay(experiment.table, experiment.items)
        # A loop traces a pack once to learn its metrics' names. With jit, its body reuses that trace.
        self._updates = jax.jit(fused_update.bound(fused_update.updates, experiment, used))

    def context(self, position: Array, **others: Array) -> Context:
        progress = jnp.minimum(position / np.float32(self._plan.steps), 1)
        return Context(steps=position, progress=progress, **others)

    def on_items(
        self, agent: Tree, items: Chunk, importance: Array, datasets: Tree, context: Context, keys: Keys
    ) -> tuple[Tree, fused_update.Outputs]:
        plan = self._plan
        offsets = (jax.random.bits(keys.offsets, (plan.batch,), jnp.uint32) % plan.pack).astype(jnp.int32)
        windows = sampler.draw_on_device(datasets, self._experiment.agent, plan.pack, keys.datasets)
        inputs = fused_update.Inputs._make(
            [*devices.split((items, offsets, importance)), windows, context, keys.updates]
        )
        agent, outputs = self._updates(agent, inputs)
        largest = {} if outputs.errors is None else {fused_update.ERROR_NAME: jnp.max(outputs.errors)}
        return agent, outputs._replace(metrics={**outputs.metrics, **largest})

    def from_ring(
        self, agent: Tree, ring: Ring, datasets: Tree, context: Context, keys: Keys, is_active: Array = True
    ) -> tuple[Tree, Ring, dict[str, Array]]:
        """Samples a batch, learns from it, and sets its new priorities."""
        source = self._plan.source
        assert isinstance(source, Replay)
        places, items, importance = self.replay.sample(ring, self._plan.batch, keys.items)
        if source.priority:
            importance = importance_weights(importance, source.priority.importance, context.progress)
        agent, outputs = self.on_items(agent, items, importance, datasets, context, keys)
        if outputs.errors is not None:
            ring = self.replay.update_priorities(ring, places, outputs.errors, is_active)
        return agent, ring, dict(outputs.metrics)
