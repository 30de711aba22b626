"""Synchronous advantage actor-critic, with or without memory.

Mnih et al. 2016 (arXiv 1602.01783).
"""

import dataclasses
from typing import Any

import jax
import optax

from repertory.core import config as common
from repertory.core import optimisers
from repertory.core.actor_critic import ActorCritic, ActorCriticConfig, FeedForward
from repertory.core.agent import Agent, Report
from repertory.core.chunk import Array, Chunk
from repertory.core.returns import gae
from repertory.core.sources import Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective

__all__ = ["Config", "a2c_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ActorCriticConfig):
    """A2C's settings."""

    rollouts: common.Rollouts = 16
    length: common.Length = 16
    gae_lambda: common.GaeLambda = 0.95
    value_weight: common.ValueWeight = 0.5
    entropy_weight: common.EntropyWeight = None
    learning_rate: common.LearningRate = 2e-3


def a2c_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-log pi(a|s) A + value_weight (V - (A + V))^2 - entropy_weight H, with A and A + V held fixed."""
    outputs = net.actor_critic(batch.obs, batch.first, batch.carry)
    advantage = gae(batch, outputs.values, config.discount, config.gae_lambda)
    targets = advantage + jax.lax.stop_gradient(outputs.values[:, :-1])
    return outputs.loss(batch, advantage, targets, config.value_weight, config.entropy_weight)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = a2c_loss,
    network: FeedForward | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """A2C for every action space.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `a2c_loss`. It may call `net.actor_critic(obs, first, carry)`.
        network: a haiku function from N observations to a distrax distribution and [N] values.
        optimiser: replaces the one that the config describes.
    """
    trains = {"actor_critic": optimiser or optimisers.from_config(config, eps=1e-5)}
    model = ActorCritic(task, config, network, {"actor_critic": Objective(loss, trains)})
    return model.agent(Queue(length=config.length, batch=config.rollouts))
