"""Refuses a run that is too large for this machine, from its shapes alone and so within seconds.

Each setting's own upper limit is in its annotation. The limits here are on what settings come to together.
"""

import sys

import jax

from repertory.core.errors import UsageError
from repertory.core.sources import Replay, Source
from repertory.job.experiment import Experiment
from repertory.launch.base import memory_limit
from repertory.launch.registry import LAUNCHERS
from repertory.runtime.console import Say
from repertory.settings.run_settings import MOST_ENVS, RunSettings

_MOST_WINDOWS = 1_000_000
_REVERB_BYTES_PER_ITEM = 1500
# The least that a node's process needs for itself, beside the libraries that all of them share.
_BYTES_PER_PROCESS, _BYTES_WITHOUT_JAX = 150e6, 25e6


def check_source(source: Source) -> None:
    """An agent of the user's own may have settings with no limits, so its source is checked too."""
    for name in ("batch", "length", "pack"):
        if (size := getattr(source, name, 1)) > _MOST_WINDOWS:
            raise UsageError(
                f"{type(source).__name__}.{name} is {size:,}, and the limit is {_MOST_WINDOWS:,}."
            )


def _is_on_a_cluster(run: RunSettings) -> bool:
    has_callers_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return run.launcher == "ray" and bool(run.ray_address or has_callers_ray)


def check_actors(run: RunSettings) -> None:
    """Refuses more actors or environments than this machine can start, unless it is not alone."""
    actors, envs = run.actors or 0, (run.actors or 0) * (run.envs_per_actor or 0)
    if _is_on_a_cluster(run):
        return
    if envs > MOST_ENVS:
        raise UsageError(
            f"{actors:,} actors of {run.envs_per_actor:,} environments make {envs:,}, and the limit on one "
            f"machine is {MOST_ENVS:,}. Lower --actors or --envs-per-actor."
        )
    if not LAUNCHERS[str(run.launcher)].in_process:
        each = _BYTES_WITHOUT_JAX if run.inference == "learner" else _BYTES_PER_PROCESS
        memory_limit.require(actors * each, f"The processes of {actors:,} actors", cure="Lower --actors.")


def check_memory(experiment: Experiment, run: RunSettings, say: Say) -> None:
    """Refuses networks, batches, rollouts or a replay that cannot fit. Each estimate is a lower bound."""
    plan, item_bytes = experiment.plan, experiment.items.item_bytes + _REVERB_BYTES_PER_ITEM
    state = jax.tree.leaves(experiment.state_shapes)
    smaller_network = "Lower agent.hidden, or the number of networks."
    # An update holds the old state and the new one.
    state_bytes = 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in state)
    memory_limit.require(state_bytes, "The networks and their optimisers", cure=smaller_network)
    smaller_batch = "Lower agent.batch, agent.rollouts or agent.length."
    memory_limit.require(plan.batch * item_bytes, "One batch", share=0.25, cure=smaller_batch)
    widest = max(
        (leaf.shape[-1] for leaf in jax.tree.leaves(experiment.params.shapes) if leaf.ndim == 2), default=0
    )
    activations = 4 * widest * plan.batch * plan.source.length
    memory_limit.require(activations, "One layer's output for a batch", share=0.5, cure=smaller_batch)
    if not _is_on_a_cluster(run):
        # An actor holds each environment's rows, and the item that it makes of them.
        rollouts = 2 * plan.actors * plan.envs_per_actor * experiment.items.item_bytes
        memory_limit.require(rollouts, "The actors' rollouts", cure="Lower --actors or --envs-per-actor.")
    if isinstance(plan.source, Replay):
        when_full = plan.source.capacity // plan.advance * item_bytes
        estimate = memory_limit.describe(when_full, f"A replay of {plan.source.capacity:,} steps")
        if experiment.table.size * item_bytes > memory_limit.total_bytes():
            raise UsageError(f"{estimate} Lower agent.capacity.")
        if when_full > memory_limit.total_bytes():
            say(f"{estimate} This run is too short to fill it.")
