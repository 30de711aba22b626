"""The learner's loop. Each step dispatches at most one compiled call of `pack` updates.

The loop needs no thread, because JAX dispatches a call and returns at once. While the device works, the host
collects the previous call's results (priorities, parameters and metrics) and fetches the next call's data.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core import accelerator
from repertory.core.chunk import Array, Tree
from repertory.data.datasets.sampler import DatasetSampler
from repertory.data.replay import service
from repertory.data.replay.in_memory import MemoryClient
from repertory.data.replay.service import Client, HeldParams, ParameterHeader, PriorityScale, Status
from repertory.job.experiment import Experiment
from repertory.loops import feeds, fused_update
from repertory.loops.metrics import RunMetrics
from repertory.loops.progress import Counters
from repertory.runtime import seeds, trees
from repertory.runtime.nodes import Activity, doing
from repertory.runtime.xla import BackgroundCompile
from repertory.store import checkpoint
from repertory.store.checkpoint import StartPoint

_PUBLISH_EVERY = 64  # A busy learner publishes after this many updates. An idle one publishes at once.
_VALIDATIONS_PER_RUN = 50
_FLUSH_SECONDS = 0.1
_DEVICE_POLL_SECONDS = 0.0002


class _CallInFlight(NamedTuple):
    """A dispatched call: its outputs, its items' replay keys, and the update count once it is done."""

    outputs: fused_update.HostOutputs
    keys: Array
    updates: int

    def is_done(self) -> bool:
        return all(each.is_ready() for each in jax.tree.leaves(self.outputs) if hasattr(each, "is_ready"))


def finite(metrics: Mapping[str, Array], updates: int) -> dict[str, float]:
    """The metrics to log, as floats. Raises FloatingPointError if any metric is NaN or infinite."""
    numbers = {name: float(np.asarray(value)) for name, value in metrics.items()}
    if broken := [name for name, value in numbers.items() if not math.isfinite(value)]:
        raise FloatingPointError(f"NaN or infinity in {', '.join(broken)} by update {updates}.")
    unlogged = fused_update.ERROR_NAME, fused_update.PARAMS_NAME
    return {name: value for name, value in numbers.items() if name not in unlogged}


def as_payload(experiment: Experiment, params: Tree) -> bytes:
    """Parameters as bytes. Raises FloatingPointError if any of them is not finite."""
    payload = experiment.params.to_bytes(jax.device_get(params))
    if broken := checkpoint.not_finite(experiment.params.from_bytes(payload)):
        raise FloatingPointError(f"NaN or infinity in the parameter {broken[0]}.")
    return payload


class Learner:
    """Learns from what the actors write, or from a dataset, and ends the run when the budget is spent.

    Attributes:
        started: whether any checkpoint has been fully restored and the first parameters published.
    """

    def __init__(
        self,
        experiment: Experiment,
        log: Callable[[Mapping[str, Any]], None],
        start: StartPoint,
        sampler: DatasetSampler | None = None,
        actors_run_inline: bool = False,
        env_changes: Callable[[], str] = str,
    ) -> None:
        """`env_changes` gives a curriculum's changes so far, which the learner passes on to the actors."""
        self._env_changes = env_changes
        self._experiment, self._plan, self._log = experiment, experiment.plan, log
        self._sampler, self._actors_run_inline = sampler, actors_run_inline
        self.devices = experiment.open_devices()
        self._has_accelerator = accelerator.in_use()
        # `init` runs once, so optimising it would take more time than it saves.
        init = jax.jit(self._init, compiler_options={"xla_backend_optimization_level": 0})
        key = seeds.random_key(experiment.seed, "init")
        # The shapes come from the same trace as the state, because the state's tree structure may hold
        # objects that `init` created.
        self._start_compiling(init.eval_shape(key)[0])
        self.state, self._params = init(key)
        # Arrays that start infinite, such as an optimiser's "best so far", may stay so in a checkpoint.
        self._unbounded = set(checkpoint.not_finite(self.state))
        self._random = np.random.default_rng(seeds.derive(experiment.seed, "learner"))
        self._start, saved = start, Counters.from_saved(start.progress())
        if start.checkpoint:
            self.state = jax.tree.map(jnp.array, start.state(self.state))  # A copy, which can be donated.
            self._params = jax.jit(experiment.agent.publish)(self.state)
            self._random.bit_generator.state = saved.random  # type: ignore[assignment]
        self.state = self.devices.put(self.state)
        self._priority_scale = PriorityScale(**saved.priority_scale or {})
        self._validates = bool(sampler and sampler.validation)
        self.run_metrics = RunMetrics(self._plan, saved, self._validates, actors_run_inline)
        self._dispatched = self.run_metrics.updates
        self._validate = fused_update.jit(fused_update.validate, experiment, self.devices)
        self._saved_blocks = start.replay(experiment.items.item_bytes)
        self._in_flight: _CallInFlight | None = None
        self._status = Status(0, 0, 0, 0)
        self._publish_every = 1 if experiment.table.queue else _PUBLISH_EVERY
        self._began = self._update_seconds = 0.0
        self.started = self.finished = False

    def connect(self, client: Client) -> None:
        """Connects to the replay service. A learner uses only one service, so this is called once."""
        self._client = client
        self._feed = feeds.choose(self._experiment)(
            self._experiment, client, self.run_metrics, self._start.items
        )

    def step(self) -> bool:
        """Dispatches a call if one is due, or else collects results. Returns whether it did any work."""
        if not self.started:
            return self._restore()
        self._began, self._update_seconds = time.perf_counter(), 0.0
        self._read_events()
        if fetch := self._take():
            self._dispatch(fetch)
            did_work = True
        elif self._feed.is_exhausted(self._status, self._header, self._dispatched):
            self.finish()
            return True
        elif self._items_arrive_first():
            did_work = True
        else:
            if (did_work := self._collect_results()) and self._plan.synchronous:
                self._read_events()  # To see which actors can take the next round's slots.
            if (
                self._header.updates != self.run_metrics.updates
                or self._feed.actors_need_header(self._status, self._header)
                or self._header.env_changes != self._env_changes()
            ):
                self._publish()
                did_work = True
        if did_work:
            self.run_metrics.add_time("update", self._update_seconds)
            self.run_metrics.add_time("replay", time.perf_counter() - self._began - self._update_seconds)
        if self.run_metrics.row_is_due():
            self._log(self.run_metrics.row())
        return did_work

    def finish(self) -> None:
        """Publishes the final parameters, with a header that says that the run is finished."""
        self._collect_results()
        self._read_events()
        self._publish(finished=True)
        self.finished = True
        self._log(self.run_metrics.row())

    def snapshot(self) -> checkpoint.Snapshot:
        """Returns the state as it will be when the call in flight is done, without waiting for that call."""
        progress = self.run_metrics.counters().to_save(
            updates=self._dispatched,
            random=self._random.bit_generator.state,
            priority_scale=self._priority_scale._asdict(),
        )
        state = jax.tree.map(jnp.copy, self.state) if self._donates else self.state
        return checkpoint.Snapshot(state, progress, self._unbounded)

    @property
    def payload(self) -> bytes:
        """The parameters of the latest collected call, as bytes. Raises if any of them is not finite."""
        return as_payload(self._experiment, self._params)

    def replay_writer(self) -> Callable[[Path], None]:
        """A function that writes replay into a folder. Any thread may call it."""
        return self._client.save

    @property
    def _donates(self) -> bool:
        """Whether a call reuses the state's buffers.

        Not on the CPU: there jax 0.6 runs a call with donated arguments synchronously, so the host's work
        could not overlap it.
        """
        return self._has_accelerator

    @contextlib.contextmanager
    def _timed_as_update(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._update_seconds += time.perf_counter() - began

    def _init(self, key: np.ndarray) -> tuple[Tree, Tree]:
        state = trees.without_weak_types(self._experiment.agent.init(key))
        return state, self._experiment.agent.publish(state)

    def _start_compiling(self, state: Tree) -> None:
        self._compiled = functools.cache(functools.partial(self._compile, state))
        self._compiled(self._plan.pack)

    def _compile(self, shapes: Tree, updates: int) -> BackgroundCompile:
        inputs = fused_update.blank_inputs(
            self._experiment, self._sampler.draw(0, updates) if self._sampler else {}
        )
        return fused_update.compile_updates(self._experiment, self.devices, shapes, inputs, self._donates)

    def _restore(self) -> bool:
        """Loads some more of the saved replay. After the last of it, it publishes so that actors start."""
        if not self._client.flush(_FLUSH_SECONDS):
            return False
        if self._load_replay():
            self._read_events()
            self._publish()
            self.started = True
            self._log(self.run_metrics.row())
        return True

    def _load_replay(self) -> bool:
        """Inserts one block of saved items. With none left, it waits for compilation, and returns True.

        Otherwise actors with no rate limit would use up the step budget while the learner compiles.
        """
        with doing(Activity.LOADING):
            block = next(self._saved_blocks, None)
        if block:
            self._client.insert(*block)
        else:
            self._compiled(self._plan.pack).ready()
        return not block

    def _take(self) -> fused_update.Fetch | None:
        return self._feed.take(self._status, self._dispatched)

    def _read_events(self) -> None:
        """Reads the table's item count before the events, so that the events cover every item counted."""
        status = self._client.status()
        if status.events or status.inserted != self._status.inserted:
            for event in self._client.drain():
                self.run_metrics.record_event(service.decode_message(event)[0])
        self._status = status

    def _dispatch(self, fetch: fused_update.Fetch) -> None:
        """Starts a compiled call, collects the previous one, and validates or publishes if that is due."""
        datasets = self._sampler.draw(self._dispatched, fetch.updates) if self._sampler else {}
        context = fused_update.make_context(
            self._experiment, fetch.position, self.run_metrics.evaluations, self.run_metrics.score
        )
        inputs = fused_update.make_inputs(self._experiment, fetch, datasets, context, self._random)
        inputs = inputs.on(self.devices)  # This overlaps with the previous call.
        with self._timed_as_update():
            call = functools.partial(self._compiled(fetch.updates).ready(), self.state, inputs)
            self.state, outputs = call()
        if jax.config.jax_disable_jit and checkpoint.not_finite(outputs.metrics.by_name()):  # type: ignore[attr-defined]
            with jax.debug_nans(True):  # Under --debug, this raises at the line.
                call()
        self._follow(outputs, fetch)
        before, after = (
            _VALIDATIONS_PER_RUN * n // self._plan.steps for n in (self.run_metrics.updates, self._dispatched)
        )
        if self._validates and before != after:
            self._run_validation(inputs)
        self._publish_if_due()

    def _follow(self, outputs: fused_update.HostOutputs, fetch: fused_update.Fetch) -> None:
        """Makes a call that has just started the one in flight, and collects the previous one."""
        self._dispatched += fetch.updates
        if self._has_accelerator:  # The results then reach the host as soon as they exist.
            will_publish = self._dispatched - self._header.updates >= self._publish_every
            will_send = will_publish and not self._experiment.acts_in_learner
            jax.copy_to_host_async(outputs if will_send else outputs._replace(params=None))
        self._collect_results()
        self._in_flight = _CallInFlight(outputs, fetch.keys, self._dispatched)

    def _publish_if_due(self) -> None:
        if self.run_metrics.updates - self._header.updates >= self._publish_every:
            self._publish()

    def _items_arrive_first(self) -> bool:
        """Waits for an accelerator to finish its call, unless new items come sooner, and says if they did.

        The next batch can then be on the device before that call ends.
        """
        if not self._has_accelerator or self._actors_run_inline or self._plan.synchronous:
            return False
        with self._timed_as_update():
            while self._in_flight and not self._in_flight.is_done():
                if self._client.status().inserted != self._status.inserted:
                    return True
                time.sleep(_DEVICE_POLL_SECONDS)
        return False

    def _run_validation(self, inputs: fused_update.Inputs) -> None:
        assert self._sampler is not None
        self._collect_results()
        with self._timed_as_update():
            found = jax.device_get(
                self._validate(self.state, inputs._replace(datasets=self._sampler.validation))
            )
        metrics = finite({f"validation/{name}": value for name, value in found.items()}, self._dispatched)
        loss = sum(value for name, value in metrics.items() if name.endswith("/loss"))
        self.run_metrics.record_score(-loss)
        epoch = self._dispatched / self._sampler.updates_per_epoch(self._experiment.source_name)
        self._log({**self.run_metrics.row(), **metrics, "validation_loss": loss, "epoch": epoch})

    def _collect_results(self) -> bool:
        """Waits for the call in flight, and takes its metrics, parameters and priorities.

        Returns whether there was such a call.
        """
        if self._in_flight is None:
            return False
        is_done = self._in_flight.is_done()
        (outputs, keys, updates), self._in_flight = self._in_flight, None
        if not is_done:
            jax.block_until_ready(outputs)
            # The device was busy throughout this step, so the host's work counts as update time.
            self._update_seconds = time.perf_counter() - self._began
        # Fetch these in one transfer, and before any arithmetic, which JAX would queue behind the next call.
        metrics, errors = jax.device_get((outputs.metrics, outputs.errors))
        self.run_metrics.record_agent_metrics(finite(metrics.by_name(), updates))
        self._params = outputs.params
        self.run_metrics.count_updates(updates)
        if errors is not None:
            finite({fused_update.ERROR_NAME: np.max(errors)}, updates)
            priorities, scale = self._priority_scale.after(errors.astype(np.float64))
            self._priority_scale = PriorityScale(*map(float, scale))
            self._client.update_priorities(keys, priorities)
        return True

    def _publish(self, finished: bool = False) -> None:
        header = ParameterHeader(
            updates=self.run_metrics.updates,
            env_steps=self.run_metrics.env_steps,
            inserted=self._status.inserted,
            priority=self._priority_scale.for_new_items,
            leases=self._feed.assignments(),
            finished=finished,
            env_changes=self._env_changes(),
        )
        if self._experiment.acts_in_learner:
            as_bytes = functools.cache(functools.partial(as_payload, self._experiment, self._params))
            held = HeldParams(self._params, as_bytes)
            cast(MemoryClient, self._client).publish(service.encode_message(vars(header)), held)
        else:
            self._client.publish(service.encode_message(vars(header), self.payload))
        self._header = header
