"""The learner's loop, one fused call at a time.

The loop needs no thread. JAX dispatches a call and returns, so the host settles the call before it
(priorities, parameters, metrics) and fetches for the next while the device works.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Tree
from repertory.core.compute import seeds
from repertory.core.compute.activity import Activity, doing
from repertory.core.compute.background_compile import BackgroundCompile
from repertory.core.compute.devices import Devices
from repertory.core.loops import feeds, fused_update
from repertory.core.loops.metrics import RunMetrics
from repertory.core.replay import messages
from repertory.core.replay.messages import ParameterHeader
from repertory.core.replay.priorities import PriorityScale
from repertory.core.replay.service import Client, Status
from repertory.core.run.dataset_sampler import DatasetSampler
from repertory.core.run.experiment import Experiment
from repertory.core.storage import checkpoint
from repertory.core.storage.checkpoint import StartPoint

_PUBLISH_EVERY = 64  # Updates, while the learner is the bottleneck. An idle one publishes at once.
_VALIDATIONS_A_RUN = 50
_FLUSH_SECONDS = 0.1


class _Call(NamedTuple):
    outputs: fused_update.Outputs
    keys: Array
    updates: int


def _finite(metrics: Mapping[str, Array], updates: int) -> dict[str, float]:
    numbers = {name: float(np.asarray(value)) for name, value in metrics.items()}
    if broken := [name for name, value in numbers.items() if not math.isfinite(value)]:
        raise FloatingPointError(f"NaN or infinity in {', '.join(broken)} by update {updates}.")
    return numbers


class Learner:
    """Learns from what the actors write, or from a dataset, and ends the run when the budget is spent.

    Attributes:
        started: all of a checkpoint is back in place, and the first parameters are out.
    """

    def __init__(
        self,
        experiment: Experiment,
        log: Callable[[Mapping[str, Any]], None],
        start: StartPoint,
        sampler: DatasetSampler | None = None,
        in_turn: bool = False,
    ) -> None:
        self._experiment, self._plan, self._log = experiment, experiment.plan, log
        self._sampler = sampler
        self._devices = Devices(experiment.devices, experiment.batches)
        # It runs once, so optimising it would take longer than it saves.
        init = jax.jit(self._init, compiler_options={"xla_backend_optimization_level": 0})
        key = seeds.random_key(experiment.seed, "init")
        # From the same trace as the state, whose structure may hold objects that `init` made.
        self._compiled = functools.cache(functools.partial(self._compile, init.eval_shape(key)[0]))
        self._compiled(self._plan.pack)
        self.state, self._params = init(key)
        # An optimiser may well start a "best so far" at infinity.
        self._unbounded = set(checkpoint.not_finite(self.state))
        self._random = np.random.default_rng(seeds.derive(experiment.seed, "learner"))
        self._start, saved = start, start.progress()
        if saved:
            self.state = jax.device_put(start.state(self.state))
            self._params = jax.jit(experiment.agent.publish)(self.state)
            self._random.bit_generator.state = saved["random"]
        self.state = self._devices.put(self.state)
        self._scale = PriorityScale(**saved.get("priority_scale", {}))
        self._validates = bool(sampler and sampler.validation)
        self.run_metrics = RunMetrics(self._plan, saved, self._validates, in_turn)
        self._dispatched = self.run_metrics.updates
        self._validate = fused_update.jit(fused_update.validate, experiment, self._devices)
        self._returning = start.replay(experiment.items.item_bytes)
        self._running: _Call | None = None
        self._status = Status(0, 0, 0, 0)
        self._began = self._updating = 0.0
        self.started = self.finished = False

    def join(self, client: Client) -> None:
        """Takes the replay service, which is the same one for as long as this learner lives."""
        self._client = client
        self._feed = feeds.choose(self._experiment)(
            self._experiment, client, self.run_metrics, self._start.items
        )

    def step(self) -> bool:
        """Starts a call if one is due, and otherwise catches up. Says whether anything moved."""
        if not self.started:
            return self._restore()
        self._began, self._updating = time.perf_counter(), 0.0
        self._listen()
        if fetch := self._feed.take(self._status, self._dispatched):
            self._dispatch(fetch)
            moved = True
        elif self._feed.is_exhausted(self._status, self._notice, self._dispatched):
            self.finish()
            return True
        else:
            if (moved := self._settle()) and self._plan.synchronous:
                self._listen()  # For who is there to take the next round's leases.
            if self._notice.updates != self.run_metrics.updates or self._feed.actors_await(
                self._status, self._notice
            ):
                self._publish()
                moved = True
        if moved:
            self.run_metrics.spend("update", self._updating)
            self.run_metrics.spend("replay", time.perf_counter() - self._began - self._updating)
        if self.run_metrics.row_is_due():
            self._log(self.run_metrics.row())
        return moved

    def finish(self) -> None:
        """Publishes the last parameters, marked as such."""
        self._settle()
        self._listen()
        self._publish(finished=True)
        self.finished = True
        self._log(self.run_metrics.row())

    def snapshot(self) -> checkpoint.Snapshot:
        """The state as it will be once the call in flight is done. Taking it waits for nothing."""
        progress = {
            **self.run_metrics.to_save(),
            "updates": self._dispatched,
            "random": self._random.bit_generator.state,
            "priority_scale": dataclasses.asdict(self._scale),
        }
        state = jax.tree.map(jnp.copy, self.state) if self._donates else self.state
        return checkpoint.Snapshot(state, progress, self._unbounded)

    @property
    def payload(self) -> bytes:
        """The latest settled parameters, which are refused if they are not finite."""
        self._params = jax.device_get(self._params)
        if broken := checkpoint.not_finite(self._params):
            raise FloatingPointError(f"NaN or infinity in the parameter {broken[0]}.")
        return self._experiment.params.to_bytes(self._params)

    @property
    def hardware(self) -> str:
        return f"{len(self._devices.used)} x {self._devices.used[0].device_kind}"

    @property
    def _donates(self) -> bool:
        """On the CPU, jax 0.6 runs a call with donated arguments before it returns, and nothing overlaps."""
        return jax.default_backend() != "cpu"

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._updating += time.perf_counter() - began

    def _init(self, key: np.ndarray) -> tuple[Tree, Tree]:
        state = fused_update.strong(self._experiment.agent.init(key))
        return state, self._experiment.agent.publish(state)

    def _compile(self, shapes: Tree, updates: int) -> BackgroundCompile:
        inputs = fused_update.blank_inputs(
            self._experiment, self._sampler.draw(0, updates) if self._sampler else {}
        )
        return fused_update.compile_updates(self._experiment, self._devices, shapes, inputs, self._donates)

    def _restore(self) -> bool:
        """Puts one more block of saved replay back. After the last, lets the actors begin."""
        if not self._client.flush(_FLUSH_SECONDS):
            return False
        with doing(Activity.LOADING):
            block = next(self._returning, None)
        if block:
            self._client.insert(*block)
        else:
            # Before the first parameters go out, or actors with no limit would spend the budget meanwhile.
            self._compiled(self._plan.pack).ready()
            self._listen()
            self._publish()
            self.started = True
            self._log(self.run_metrics.row())
        return True

    def _listen(self) -> None:
        """Reads the table's count first and the events after, so that the events cover that count."""
        status = self._client.status()
        if status.events or status.inserted != self._status.inserted:
            for event in self._client.drain():
                self.run_metrics.hear(messages.decode(event)[0])
        self._status = status

    def _dispatch(self, fetch: fused_update.Fetch) -> None:
        datasets = self._sampler.draw(self._dispatched, fetch.updates) if self._sampler else {}
        context = fused_update.make_context(
            self._experiment, fetch.position, self.run_metrics.evaluations, self.run_metrics.score
        )
        inputs = fused_update.make_inputs(self._experiment, fetch, datasets, context, self._random)
        inputs = inputs.on(self._devices)  # While the call before is still running.
        with self._on_device():
            self.state, outputs = self._compiled(fetch.updates).ready()(self.state, inputs)
        self._dispatched += fetch.updates
        self._settle()
        self._running = _Call(outputs, fetch.keys, self._dispatched)
        before, after = (
            _VALIDATIONS_A_RUN * n // self._plan.steps for n in (self.run_metrics.updates, self._dispatched)
        )
        if self._validates and before != after:
            self._run_validation(inputs)
        if self.run_metrics.updates - self._notice.updates >= (
            1 if self._experiment.table.queue else _PUBLISH_EVERY
        ):
            self._publish()

    def _run_validation(self, inputs: fused_update.Inputs) -> None:
        assert self._sampler is not None
        self._settle()
        with self._on_device():
            found = jax.device_get(
                self._validate(self.state, inputs._replace(datasets=self._sampler.validation))
            )
        metrics = _finite({f"validation/{name}": value for name, value in found.items()}, self._dispatched)
        loss = sum(value for name, value in metrics.items() if name.endswith("/loss"))
        self.run_metrics.scored(-loss)
        epoch = self._dispatched / self._sampler.updates_per_epoch(self._experiment.source_name)
        self._log({**self.run_metrics.row(), **metrics, "validation_loss": loss, "epoch": epoch})

    def _settle(self) -> bool:
        """Waits for the call in flight, if there is one, and passes on what it found."""
        if self._running is None:
            return False
        (outputs, keys, updates), self._running = self._running, None
        if not all(each.is_ready() for each in jax.tree.leaves(outputs) if hasattr(each, "is_ready")):
            jax.block_until_ready(outputs)
            self._updating = time.perf_counter() - self._began  # It has hidden the host's work in this step.
        # In one transfer, and before any arithmetic, which JAX would queue behind the next call.
        metrics, errors = jax.device_get((outputs.metrics, outputs.errors))
        self.run_metrics.note(_finite(metrics, updates))
        self._params = outputs.params
        self.run_metrics.count_updates(updates)
        if errors is not None:
            _finite({"the Report's error": np.max(errors)}, updates)
            self._client.update_priorities(keys, self._scale.priorities(errors))
        return True

    def _publish(self, finished: bool = False) -> None:
        notice = ParameterHeader(
            updates=self.run_metrics.updates,
            env_steps=self.run_metrics.env_steps,
            inserted=self._status.inserted,
            priority=self._scale.for_new_items,
            leases=self._feed.leases(),
            finished=finished,
        )
        self._client.publish(messages.encode(dataclasses.asdict(notice), self.payload))
        self._notice = notice
