"""Advantage-weighted regression: supervised learning of replayed actions, weighted by how well they did.

Peng et al. 2019 (arXiv 1910.00177).
"""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax

from repertory.core import config as common
from repertory.core import optimisers
from repertory.core.actor_critic import ActorCritic, ActorCriticConfig, FeedForward
from repertory.core.agent import Agent, Report
from repertory.core.chunk import Array, Chunk
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.returns import gae, standardise
from repertory.core.sources import Dataset
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective

__all__ = ["Config", "awr_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ActorCriticConfig, common.ReplayConfig):
    """AWR's settings."""

    n_step: Annotated[
        int, about("length of the sampled windows, which truncate the lambda-return", ge=1, le=100_000)
    ] = 32
    gae_lambda: common.GaeLambda = 0.95
    temperature: Annotated[
        float, about("temperature of the weights, in advantage standard deviations", gt=0)
    ] = 1.0
    max_weight: Annotated[float, about("upper limit on an action's advantage weight", gt=0)] = 20.0
    value_weight: common.ValueWeight = 0.5
    batch: common.Batch = 16
    capacity: common.Capacity = 20_000
    replay_ratio: common.ReplayRatio = 0.04
    pack: common.Pack = 2


def awr_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-log pi(a|s) min(exp(A / temperature), max_weight) + value_weight (V - R)^2, R from TD(lambda)."""
    outputs = net.actor_critic(batch.obs, batch.first, batch.carry)
    advantage = gae(batch, outputs.values, config.discount, config.gae_lambda)
    returns = advantage + jax.lax.stop_gradient(outputs.values[:, :-1])
    exponent = jnp.minimum(
        standardise(advantage, batch.weight) / config.temperature, jnp.log(config.max_weight)
    )
    return outputs.loss(batch, jnp.exp(exponent), returns, config.value_weight, entropy_weight=0.0)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = awr_loss,
    network: FeedForward | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """AWR for every action space. Given a dataset, it learns from that alone.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `awr_loss`. It may call `net.actor_critic(obs, first, carry)`.
        network: a haiku function from N observations to a distrax distribution and [N] values.
        optimiser: replaces the one that the config describes.
    """
    if task.has_dataset and config.prioritised:
        raise UsageError("agent.prioritised is for replay. A dataset is read in epochs.")
    trains = {"actor_critic": optimiser or optimisers.from_config(config, eps=1e-5)}
    model = ActorCritic(task, config, network, {"actor_critic": Objective(loss, trains)})
    if task.has_dataset:
        return model.agent(Dataset(length=config.n_step, batch=config.batch, rewards=True))
    return model.agent(config.replay(stride=config.n_step))
