"""The learner under `--replay-on device`. Each item crosses to the device once, and the host only feeds it.

New items earn a burst of updates. The clock decides how many calls a burst is cut into, and nothing else. So
an inline run still gives one result for one seed.
"""

import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Chunk, Tree
from repertory.data.replay import saved_replay
from repertory.data.replay.on_device import Ring
from repertory.data.replay.service import Client, PriorityScale
from repertory.loops import feeds, fused_update
from repertory.loops.device_updates import DeviceUpdates, Keys, next_limit
from repertory.loops.learner import Learner
from repertory.runtime import trees
from repertory.runtime.nodes import Activity, doing
from repertory.runtime.xla import BackgroundCompile
from repertory.store import checkpoint

# How long a call should take. Acting may have to wait for one, if it is on the same device.
_CALL_SECONDS, _CALL_SECONDS_BESIDE_ACTING = 0.1, 0.02
# All that the host tells a call, as one transfer. The call runs the packs `start` to `stop` of a burst. The
# burst begins at the step `position`, and each of its packs is `stride` steps further on.
_ORDERS = np.dtype(
    [
        *((name, np.int32) for name in ("start", "stop", "evaluations")),
        *((name, np.float32) for name in ("position", "stride", "score")),
        ("key", np.uint32, (2,)),
    ]
)


class RingLearner(Learner):
    """Keeps replay in the compiled loop's ring. The replay service is only a queue of new items."""

    _feed: feeds.RingFeed

    def connect(self, client: Client) -> None:
        self._client = client
        self._feed = feeds.RingFeed(
            self._experiment, client, self.run_metrics, self._start.items, self._send_to_ring
        )

    def finish(self) -> None:
        """The items that still wait belong in the last checkpoint."""
        self._read_events()
        self._feed.move_items(self._status, takes_all=True)
        super().finish()

    def snapshot(self) -> checkpoint.Snapshot:
        self._collect_results()  # This raises if the call in flight has made any priority NaN.
        self._priority_scale = PriorityScale(*map(float, jax.device_get(self._ring.scale)))
        return super().snapshot()

    def replay_writer(self) -> Callable[[Path], None]:
        """The items are copied a block at a time, while learning goes on.

        If an item is evicted during the save, the item that replaced it is saved instead.
        """
        size = min(
            self._experiment.table.size, saved_replay.items_in_a_write(self._experiment.items.item_bytes)
        )

        def read(places: np.ndarray) -> Chunk:
            padded = self.devices.place(np.resize(places, size).astype(np.int32))  # One size compiles once.
            with self._storing:
                items = self._rows(self._items, padded)
            return jax.tree.map(lambda leaf: leaf[: len(places)], jax.device_get(items))

        return functools.partial(self._updates.replay.save, trees.to_host(self._ring), read=read)

    @property
    def _donates(self) -> bool:
        return True

    def _start_compiling(self, state: Tree) -> None:
        experiment, devices = self._experiment, self.devices
        self._updates = DeviceUpdates(experiment, devices)
        self._datasets = devices.place(self._sampler.for_device() if self._sampler else ())
        self._orders, self._most_packs, self._packs_in_burst = np.zeros(1, _ORDERS), 1, 0
        self._storing, self._whole_block = threading.Lock(), devices.place(np.int32(experiment.intake))
        self._rows = devices.jit(lambda items, places: jax.tree.map(lambda leaf: leaf[places], items))
        ring = devices.shapes(jax.eval_shape(self._updates.replay.empty))
        arguments = ring._replace(items=None), ring.items, self._datasets, self._orders_on_device()
        learn = devices.jit(self._learn, donate_argnums=(0, 1))
        small = fused_update.optimisation_if_small(experiment, devices)
        self._compiled_learn = BackgroundCompile(learn, devices.shapes(state), *arguments, small=small)
        block = devices.shapes(experiment.items.empty(experiment.intake))
        self._compiled_insert = BackgroundCompile(
            devices.jit(self._insert, donate_argnums=0), ring, block, self._whole_block
        )

    def _insert(self, ring: Ring, block: Array, count: Array) -> Ring:
        items = self._experiment.items.traced_chunk(block)
        return self._updates.replay.insert(ring, items, jnp.arange(len(block)) < count)

    def _learn(self, agent: Tree, ring: Ring, items: Chunk, datasets: Tree, raw_orders: Array) -> Any:
        """The ring comes without its items, which are only read, and so are neither donated nor returned."""
        orders = dict(zip(_ORDERS.names or (), trees.record_fields(raw_orders, _ORDERS), strict=True))

        def pack(index: Array, agent: Tree, ring: Ring) -> tuple[Tree, Ring, fused_update.Packed]:
            position = orders["position"] + index.astype(jnp.float32) * orders["stride"]
            context = self._updates.context(
                position, evaluations=orders["evaluations"], score=orders["score"]
            )
            keys = Keys.of(jax.random.fold_in(orders["key"], index))
            agent, ring, metrics = self._updates.from_ring(
                agent, ring._replace(items=items), datasets, context, keys
            )
            return agent, ring._replace(items=None), fused_update.Packed.of(metrics)  # type: ignore[arg-type]

        def adding_up(index: Array, carry: Any) -> Any:
            agent, ring, metrics = pack(index, *carry[:2])
            return agent, ring, jax.tree.map(jnp.add, carry[2], metrics)

        totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(pack, orders["start"], agent, ring)[2])
        agent, ring, totals = jax.lax.fori_loop(
            orders["start"], orders["stop"], adding_up, (agent, ring, totals)
        )
        means = jax.tree.map(lambda sums: sums / (orders["stop"] - orders["start"]), totals).by_name()
        outputs = fused_update.Outputs(means, None, self._experiment.agent.publish(agent))
        return agent, ring, fused_update.for_host(self._experiment, outputs)

    def _load_replay(self) -> bool:
        replay = self._updates.replay
        if self._start.items:
            with doing(Activity.LOADING):
                shapes = jax.eval_shape(replay.empty)
                ring = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
                replay.restore(ring, self._saved_blocks, oldest=0)
                ring = ring._replace(scale=jax.tree.map(np.float32, self._priority_scale))
                self._set_ring(self.devices.place(trees.from_host(ring, shapes)))
        else:
            self._set_ring(self.devices.jit(replay.empty)())
        for compiled in self._compiled_learn, self._compiled_insert:
            compiled.ready()
        return True

    def _set_ring(self, ring: Ring) -> None:
        self._items, self._ring = ring.items, ring._replace(items=None)  # type: ignore[arg-type]

    def _send_to_ring(self, items: np.ndarray) -> None:
        """Adds up to `Experiment.intake` items to the ring."""
        count, size = self._whole_block, self._experiment.intake
        if len(items) < size:
            count, items = self.devices.place(np.int32(len(items))), np.resize(items, (size, items.shape[1]))
        block = self.devices.place(items)
        with self._storing:  # A checkpoint's thread must not read the items that this call takes over.
            self._set_ring(
                self._compiled_insert.ready()(self._ring._replace(items=self._items), block, count)
            )

    def _orders_on_device(self) -> Array:
        return self.devices.place(self._orders.view(np.uint8).copy())

    def _take(self) -> fused_update.Fetch | None:
        """The next part of the present burst, or else the first part of a new one."""
        orders, pack = self._orders[0], self._plan.pack
        if orders["stop"] == self._packs_in_burst:
            if (burst := super()._take()) is None:
                return None
            follows_clock = not (self._plan.limited or self._actors_run_inline)
            self._packs_in_burst = self._most_packs if follows_clock else burst.updates // pack
            orders["stop"], orders["position"], orders["stride"] = (
                0,
                burst.position,
                self._plan.steps_of_a_pack,
            )
            orders["key"] = self._random.integers(2**32, size=2, dtype=np.uint32)
        start = int(orders["stop"])
        orders["start"], orders["stop"] = start, min(start + self._most_packs, self._packs_in_burst)
        return fused_update.Fetch((int(orders["stop"]) - start) * pack, float(orders["position"]))

    def _dispatch(self, fetch: fused_update.Fetch) -> None:
        self._orders["evaluations"], self._orders["score"] = (
            self.run_metrics.evaluations,
            self.run_metrics.score,
        )
        orders = self._orders_on_device()
        self._collect_results()  # With one call at a time on the device, acting waits for one at most.
        self._timing = time.perf_counter(), fetch.updates // self._plan.pack
        with self._timed_as_update():
            self.state, self._ring, outputs = self._compiled_learn.ready()(
                self.state, self._ring, self._items, self._datasets, orders
            )
        self._follow(outputs, fetch)
        self._publish_if_due()

    def _collect_results(self) -> bool:
        if has_collected := super()._collect_results():
            (began, packs), is_shared = self._timing, self._experiment.acts_in_learner
            wanted = _CALL_SECONDS_BESIDE_ACTING if is_shared else _CALL_SECONDS
            self._most_packs = next_limit(self._most_packs, packs, time.perf_counter() - began, wanted)
        return has_collected
