"""Reinforcement learning with prior data: an add-on that fills half of each batch from a dataset.

Ball et al. 2023 (arXiv 2302.02948). The paper's large ensemble of layer-normed critics is a setting of `sac`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from repertory.core.agent import Agent, Context, Report, datasets, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.returns import real_mean
from repertory.core.sources import Dataset, Replay, Source
from repertory.core.task import Task

__all__ = ["Config", "add_on"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """RLPD's settings. They are listed beside the wrapped agent's own."""

    reads_dataset = True

    prior_share: Annotated[float, about("fraction of each batch that is from the dataset", gt=0, lt=1)] = 0.5


def _mixed(own: Chunk, prior: Chunk) -> Chunk:
    """One batch, with the agent's own windows first."""
    # Importance weights are at most 1, and would leave the agent's part with less than its share of the loss.
    own = own._replace(weight=own.weight / jnp.maximum(real_mean(own.weight, own.weight), 1e-8))
    extras = jax.tree.unflatten(jax.tree.structure(own.extras), jax.tree.leaves(prior.extras))
    return jax.tree.map(lambda *both: jnp.concatenate(both), own, prior._replace(extras=extras))


def _count_extras(agent: Agent, task: Task) -> int:
    def extras(key: Array) -> Tree:
        params, carry = agent.publish(agent.init(key)), agent.policy.reset(1, key)
        return agent.policy.act(
            params, carry, jax.tree.map(jnp.asarray, task.observation), Context(rank=jnp.zeros(1)), key
        )[2]

    return len(jax.tree.leaves(jax.eval_shape(extras, jax.ShapeDtypeStruct((2,), jnp.uint32))))


def add_on(agent: Agent, task: Task, config: Config = Config()) -> Agent:
    """Mixes the run's dataset into every batch, whose size stays the same. There is no pre-training.

    Args:
        agent: an agent that learns from replay, such as `sac`. Its losses see one batch, as before.
        task: the environment's spaces.
        config: the settings.
    """
    name, replay = main_source(agent)
    if not isinstance(replay, Replay) or datasets(agent):
        raise UsageError("+rlpd needs an agent that learns from replay alone, such as sac or dqn.")
    if _count_extras(agent, task) > (replay.running_return is not None):
        raise UsageError("+rlpd cannot serve an agent whose policy records extras, since a dataset has none.")
    prior = round(config.prior_share * replay.batch)
    if not 0 < prior < replay.batch:
        raise UsageError(
            f"A share of {config.prior_share} of a batch of {replay.batch} leaves one part empty. "
            "Raise agent.batch, or change agent.prior_share."
        )

    def update(state: Tree, batches: Mapping[str, Chunk], context: Context, key: Array) -> tuple[Any, Report]:
        state, report = agent.update(state, {name: _mixed(batches[name], batches["rlpd"])}, context, key)
        return state, Report(report.metrics, None if report.error is None else report.error[:-prior])

    sources: dict[str, Source] = {
        name: dataclasses.replace(replay, batch=replay.batch - prior),
        "rlpd": Dataset(
            length=replay.length, batch=prior, rewards=True, running_return=replay.running_return
        ),
    }
    return dataclasses.replace(agent, sources=sources, update=update)
