"""The learner's compiled function, which runs `pack` updates in one `lax.scan`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core import accelerator
from repertory.core.agent import Context
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import UsageError
from repertory.core.sources import Queue
from repertory.core.trainer import with_last_weight_norms
from repertory.job.experiment import Experiment
from repertory.runtime import cpu_kernels
from repertory.runtime.devices import Devices
from repertory.runtime.trees import without_weak_types
from repertory.runtime.xla import BackgroundCompile

# Among a call's metrics, these are only checked, and never logged.
ERROR_NAME, PARAMS_NAME = "the Report's error", "the parameters"
_LEAST_PACK_TO_JOIN = 8
_MAX_ERROR_WEIGHT = 0.9  # An item's priority mixes its largest error with its mean, as in R2D2.


class Inputs(NamedTuple):
    """The data for one compiled call. Update k takes window `(k + offsets[i]) % pack` of item i.

    Attributes:
        items: [B, span] packed windows, or None offline. For an accelerator, they cross as [B, item_bytes].
        offsets: [B] random offsets, so that an item that is sampled twice gives different windows.
        importance: [B] importance weights.
        datasets: by name, [pack, batch, T] windows.
        context: the Context of all the call's updates.
        key: the call's random key.
    """

    items: Chunk | Array | None
    offsets: Array
    importance: Array
    datasets: Mapping[str, Chunk]
    context: Context
    key: Array

    def on(self, devices: Devices) -> "Inputs":
        """Starts moving the data to the devices, with the batch dimension split among them."""
        split, whole = devices.put(self[:3], axis=0), devices.put(self[4:])
        return Inputs._make([*split, devices.put(self.datasets, axis=1), *whole])


class Outputs(NamedTuple):
    """Mean metrics, [B] errors of the items (None without priorities), and the parameters to publish."""

    metrics: Mapping[str, Array]
    errors: Array | None
    params: Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Metrics as one array, which takes one transfer."""

    values: Array
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(metrics: Mapping[str, Array]) -> "Packed":
        names = tuple(sorted(metrics))
        return Packed(jnp.array([metrics[name] for name in names], float), names)

    def by_name(self) -> dict[str, Array]:
        return dict(zip(self.names, self.values, strict=True))


class HostOutputs(NamedTuple):
    """Outputs in as few arrays as the host needs. `params` may be one buffer, from `TreeLayout.to_buffer`."""

    metrics: Packed
    errors: Array | None
    params: Tree


def for_host(experiment: Experiment, outputs: Outputs) -> HostOutputs:
    """Parameters that stay on the device, for its inference server, are checked there."""
    metrics, params = dict(outputs.metrics), outputs.params
    if experiment.acts_in_learner:
        is_finite = jnp.array(
            [jnp.isfinite(each).all() for each in accelerator.joined(params)[0]], bool
        ).all()
        metrics[PARAMS_NAME] = jnp.where(is_finite, 0, jnp.nan)
    elif accelerator.in_use():
        params = experiment.params.to_buffer(params)
    return HostOutputs(Packed.of(metrics), outputs.errors, params)


class Fetch(NamedTuple):
    """The data that a feed provides for one compiled call.

    Attributes:
        updates: how many updates to run.
        position: the step count that schedules should follow. Offline, it counts updates.
        items: [B, item_bytes], or None offline.
        importance: [B] importance weights.
        keys: [B] the items' keys in replay.
    """

    updates: int
    position: float
    items: Array = None
    importance: Array = None
    keys: Array = None


def make_context(experiment: Experiment, position: float, evaluations: int, score: float) -> Context:
    """Builds an update's Context with fixed dtypes, so that no call needs a recompilation."""
    return Context(
        steps=np.float32(position),
        progress=np.float32(min(1.0, position / experiment.plan.steps)),
        evaluations=np.int32(evaluations),
        score=np.float32(score),
    )


def make_inputs(
    experiment: Experiment,
    fetch: Fetch,
    datasets: Mapping[str, Chunk],
    context: Context,
    random: np.random.Generator,
) -> Inputs:
    """Views a fetch's items as a Chunk, and draws the call's key and offsets."""
    key = random.integers(2**32, size=2, dtype=np.uint32)
    if fetch.items is None:
        return Inputs(None, None, None, datasets, context, key)
    offsets = random.integers(experiment.plan.pack, size=len(fetch.items), dtype=np.int32)
    items = fetch.items if accelerator.in_use() else experiment.items.chunk(fetch.items)
    return Inputs(items, offsets, fetch.importance.astype(np.float32), datasets, context, key)


def blank_inputs(experiment: Experiment, datasets: Mapping[str, Chunk]) -> Inputs:
    """Inputs of the right shapes, to trace and compile with."""
    plan, fetch = experiment.plan, Fetch(experiment.plan.pack, 0)
    if not plan.offline:
        fetch = fetch._replace(items=experiment.items.empty(plan.batch), importance=np.ones(plan.batch))
    return make_inputs(
        experiment, fetch, datasets, make_context(experiment, 0, 0, 0), np.random.default_rng(0)
    )


def bound(function: Callable[..., Any], experiment: Experiment, devices: Devices) -> Callable[..., Any]:
    """`updates` or `validate` for this experiment, in the form that suits these devices."""
    function = functools.partial(function, experiment)
    may_convolve = any(leaf.ndim >= 3 for leaf in jax.tree.leaves(experiment.state_shapes))
    is_on_cpu = devices.used[0].platform == "cpu"
    return cpu_kernels.with_fast_kernels(function) if may_convolve and is_on_cpu else function


def jit(function: Callable[..., Any], experiment: Experiment, devices: Devices, **options: Any) -> Any:
    """Jits `updates` or `validate` for this experiment and these devices."""
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return functools.partial(function, experiment)
    return devices.jit(bound(function, experiment, devices), **options)


def optimisation_if_small(experiment: Experiment, devices: Devices) -> int | None:
    """The `small` of BackgroundCompile, for the experiment's updates."""
    if not (experiment.is_small and [each.platform for each in devices.used] == ["cpu"]):
        return None
    # An on-policy run spends little of its time on updates, and full optimisation is slow to compile.
    return 1 if isinstance(experiment.plan.source, Queue) else 3


def _updates_for_host(experiment: Experiment, state: Tree, inputs: Inputs) -> tuple[Tree, HostOutputs]:
    state, outputs = updates(experiment, state, inputs)
    return state, for_host(experiment, outputs)


def compile_updates(
    experiment: Experiment, devices: Devices, state: Tree, inputs: Inputs, donate: bool
) -> BackgroundCompile:
    """Starts compiling `updates` in the background, with HostOutputs. Only `state`'s shapes are used."""
    function = jit(_updates_for_host, experiment, devices, donate_argnums=(0,) * donate)
    small = optimisation_if_small(experiment, devices)
    return BackgroundCompile(function, devices.shapes(state), inputs.on(devices), small=small)


def _with_initial_carry(
    experiment: Experiment, datasets: Mapping[str, Chunk], key: Array
) -> dict[str, Chunk]:
    """Gives each dataset window the policy's initial carry, because a dataset does not record one."""
    reset = experiment.agent.policy.reset
    return {name: chunk._replace(carry=reset(len(chunk.first), key)) for name, chunk in datasets.items()}


def validate(experiment: Experiment, state: Tree, inputs: Inputs) -> dict[str, Array]:
    """Returns the mean metrics of an update on each held-out batch. The updated state is discarded."""
    context = dataclasses.replace(inputs.context, validating=True)

    def one(datasets: Mapping[str, Chunk]) -> dict[str, Array]:
        batches = _with_initial_carry(experiment, datasets, inputs.key)
        metrics = experiment.agent.update(state, batches, context, inputs.key)[1].metrics
        return {name: value for name, value in metrics.items() if not name.endswith("_norm")}

    return jax.tree.map(jnp.mean, jax.lax.map(one, inputs.datasets))


def updates(experiment: Experiment, state: Tree, inputs: Inputs) -> tuple[Tree, Outputs]:
    """Runs `pack` updates, each on a different window of every item."""
    agent, pack = experiment.agent, experiment.plan.pack
    context = dataclasses.replace(inputs.context, precision=experiment.precision)
    if inputs.items is None:
        pack = len(inputs.datasets[experiment.source_name].first)  # A run's last call may be shorter.
    elif not isinstance(inputs.items, Chunk):
        inputs = inputs._replace(items=experiment.items.traced_chunk(inputs.items))

    def one(state: Tree, step: Any) -> tuple[Tree, Any]:
        k, key, datasets = step
        batches = _with_initial_carry(experiment, datasets, key)
        if inputs.items is not None:
            index = (k + inputs.offsets) % pack
            batches[experiment.source_name] = experiment.items.window(inputs.items, index, inputs.importance)
        state, report = agent.update(state, batches, context, key)
        chunk = batches[experiment.source_name]
        errors = None if experiment.table.exponent is None else _real_errors(report.error, chunk)
        return state, (dict(report.metrics), errors)

    steps = jnp.arange(pack), jax.random.split(inputs.key, pack), inputs.datasets
    state, (metrics, errors) = accelerator.scan(one, state, steps, joins_carry=pack >= _LEAST_PACK_TO_JOIN)
    if errors is not None:
        error, real = errors
        mean = jnp.sum(error, (0, 2)) / jnp.maximum(jnp.sum(real, (0, 2)), 1)
        errors = _MAX_ERROR_WEIGHT * jnp.max(error, (0, 2)) + (1 - _MAX_ERROR_WEIGHT) * mean
    metrics = with_last_weight_norms(jax.tree.map(jnp.mean, metrics), state)
    return without_weak_types(state), Outputs(metrics, errors, agent.publish(state))


def _real_errors(error: Array | None, chunk: Chunk) -> tuple[Array, Array]:
    """Returns a Report's absolute errors as [B, T], zero at steps that are not real, and the real flags."""
    batch, length = chunk.reward.shape
    if error is None:
        raise UsageError("Prioritised replay needs an error in the loss's Report. Give one, or turn it off.")
    if error.shape[:1] != (batch,) or error.ndim > 2 or error.size > batch * length:
        raise UsageError(f"A Report's error has shape {error.shape}, not {(batch,)} or {(batch, length)}.")
    error = error.reshape(batch, -1)
    real = ~chunk.first[:, 1 : 1 + error.shape[1]]
    return jnp.where(real, jnp.abs(error), 0.0), real
