"""IMPALA: actors that never wait for parameters, and V-trace to correct for their lag.

Espeholt et al. 2018 (arXiv 1802.01561).
"""

import dataclasses
from typing import Annotated, Any

import optax

from repertory.core import config as common
from repertory.core import optimisers
from repertory.core.actor_critic import ActorCritic, ActorCriticConfig, FeedForward
from repertory.core.agent import Agent, Report
from repertory.core.chunk import Array, Chunk
from repertory.core.config import about
from repertory.core.returns import vtrace
from repertory.core.sources import Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective

__all__ = ["Config", "make_agent", "vtrace_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ActorCriticConfig):
    """IMPALA's settings."""

    rollouts: common.Rollouts = 16
    length: common.Length = 16
    max_lag: Annotated[
        int, about("batches that may wait for the learner before actors pause", ge=1, le=1_000_000)
    ] = 2
    gae_lambda: common.GaeLambda = 0.95
    value_weight: common.ValueWeight = 0.5
    entropy_weight: common.EntropyWeight = None
    learning_rate: common.LearningRate = 2e-3


def vtrace_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-log pi(a|s) rho (r + discount v' - V) + value_weight (V - v)^2 - entropy_weight H, v from V-trace."""
    outputs = net.actor_critic(batch.obs, batch.first, batch.carry)
    log_ratio = outputs.log_prob(batch.action) - batch.extras["log_prob"]
    targets, advantage = vtrace(batch, outputs.values, log_ratio, config.discount, config.gae_lambda)
    return outputs.loss(batch, advantage, targets, config.value_weight, config.entropy_weight)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = vtrace_loss,
    network: FeedForward | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """IMPALA for every action space.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `vtrace_loss`. It may call `net.actor_critic(obs, first, carry)`.
        network: a haiku function from N observations to a distrax distribution and [N] values.
        optimiser: replaces the one that the config describes.
    """
    trains = {"actor_critic": optimiser or optimisers.from_config(config, eps=1e-5)}
    model = ActorCritic(task, config, network, {"actor_critic": Objective(loss, trains)})
    return model.agent(Queue(length=config.length, batch=config.rollouts, max_lag=config.max_lag))
