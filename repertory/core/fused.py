"""`pack` updates in one scan: the learner's only compiled function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.agent import Context
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import UsageError
from repertory.core.experiment import Experiment
from repertory.core.sources import Dataset

_MAX_SHARE = 0.9  # An item's priority mixes its largest error with its mean, as in R2D2.


class Inputs(NamedTuple):
    """One call's worth of data. Update k takes window `(k + offsets[i]) % pack` of item i.

    Attributes:
        items: [B, span] packed windows.
        offsets: [B] random, so that an item drawn twice gives different windows.
        importance: [B] importance weights.
        datasets: by name, [pack, batch, T] windows.
        context: where the run stands.
        key: the call's random key.
    """

    items: Chunk
    offsets: Array
    importance: Array
    datasets: Mapping[str, Chunk]
    context: Context
    key: Array


class Outputs(NamedTuple):
    """Mean metrics, [B] errors of the items (None without priorities), and the parameters to publish."""

    metrics: Mapping[str, Array]
    errors: Array | None
    params: Tree


def make_inputs(
    experiment: Experiment,
    items: np.ndarray,
    importance: np.ndarray,
    env_steps: float,
    random: np.random.Generator,
    evaluations: int = 0,
    eval_return: float = 0.0,
) -> Inputs:
    """Draws all that a call needs beside its items."""
    plan, datasets = experiment.plan, {}
    for name, source in experiment.agent.sources.items():
        if isinstance(source, Dataset):
            picks = random.integers(len(source.windows.first), size=(plan.pack, source.batch))
            datasets[name] = jax.tree.map(lambda leaf, picks=picks: leaf[picks], source.windows)
    return Inputs(
        items=experiment.items.chunk(items),
        offsets=random.integers(plan.pack, size=len(items), dtype=np.int32),
        importance=importance.astype(np.float32),
        datasets=datasets,
        context=Context(
            steps=np.float32(env_steps),
            progress=np.float32(min(1.0, env_steps / plan.steps)),
            evaluations=np.int32(evaluations),
            eval_return=np.float32(eval_return),
        ),
        key=random.integers(2**32, size=2, dtype=np.uint32),
    )


def blank_inputs(experiment: Experiment) -> Inputs:
    """Inputs of the right shapes, to trace and compile with."""
    batch = experiment.plan.batch
    return make_inputs(experiment, experiment.items.empty(batch), np.ones(batch), 0, np.random.default_rng(0))


def strong(tree: Tree) -> Tree:
    """Drops JAX's weak types, so that a state has the same type before and after an update."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def updates(experiment: Experiment, state: Tree, inputs: Inputs) -> tuple[Tree, Outputs]:
    """Runs `pack` updates, each on a different window of every item."""
    agent, pack = experiment.agent, experiment.plan.pack

    def one(state: Tree, step: Any) -> tuple[Tree, Any]:
        k, key, datasets = step
        chunk = experiment.items.window(inputs.items, (k + inputs.offsets) % pack, inputs.importance)
        state, report = agent.update(state, {experiment.source_name: chunk, **datasets}, inputs.context, key)
        errors = None if experiment.table.exponent is None else _real_errors(report.error, chunk)
        return state, (dict(report.metrics), errors)

    steps = jnp.arange(pack), jax.random.split(inputs.key, pack), inputs.datasets
    state, (metrics, errors) = jax.lax.scan(one, state, steps)
    if errors is not None:
        error, real = errors
        mean = jnp.sum(error, (0, 2)) / jnp.maximum(jnp.sum(real, (0, 2)), 1)
        errors = _MAX_SHARE * jnp.max(error, (0, 2)) + (1 - _MAX_SHARE) * mean
    return strong(state), Outputs(jax.tree.map(jnp.mean, metrics), errors, agent.publish(state))


def _real_errors(error: Array | None, chunk: Chunk) -> tuple[Array, Array]:
    batch, length = chunk.reward.shape
    if error is None:
        raise UsageError("Prioritised replay needs an error in the loss's Report. Give one, or turn it off.")
    if error.shape[:1] != (batch,) or error.ndim > 2 or error.size > batch * length:
        raise UsageError(f"A Report's error has shape {error.shape}, not {(batch,)} or {(batch, length)}.")
    error = error.reshape(batch, -1)
    real = ~chunk.first[:, 1 : 1 + error.shape[1]]
    return jnp.where(real, jnp.abs(error), 0.0), real
