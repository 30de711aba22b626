"""REINFORCE: one gradient step on the Monte Carlo returns of whole episodes, minus a learned baseline.

Williams 1992.
"""

import dataclasses
from typing import Annotated, Any

import jax
import optax

from repertory.core import config as common
from repertory.core import optimisers
from repertory.core.actor_critic import ActorCritic, ActorCriticConfig, FeedForward
from repertory.core.agent import Agent, Report
from repertory.core.chunk import Array, Chunk
from repertory.core.config import about
from repertory.core.returns import gae
from repertory.core.sources import Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective

__all__ = ["Config", "make_agent", "reinforce_loss"]

_DEFAULT_MAX_LENGTH = 1_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ActorCriticConfig):
    """REINFORCE's settings."""

    episodes: Annotated[int, about("episodes in each update's batch", ge=1, le=100_000)] = 8
    max_length: Annotated[
        int | None,
        about(
            "truncate episodes here; if none, an episode must end by the time limit, or step 1000",
            ge=1,
            le=1_000_000,
        ),
    ] = None
    baseline: Annotated[bool, about("subtract the learned value from the return")] = True
    value_weight: common.ValueWeight = 0.5
    entropy_weight: common.EntropyWeight = 0.001
    learning_rate: common.LearningRate = 5e-3


def reinforce_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-log pi(a|s) (G - V) + value_weight (V - G)^2 - entropy_weight H. Only a time limit bootstraps G."""
    outputs = net.actor_critic(batch.obs, batch.first, batch.carry)
    surplus = gae(batch, outputs.values, config.discount, lambda_=1.0)
    returns = surplus + jax.lax.stop_gradient(outputs.values[:, :-1])
    advantage = surplus if config.baseline else returns
    return outputs.loss(batch, advantage, returns, config.value_weight, config.entropy_weight)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = reinforce_loss,
    network: FeedForward | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """REINFORCE for every action space.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `reinforce_loss`. It may call `net.actor_critic(obs, first, carry)`.
        network: a haiku function from N observations to a distrax distribution and [N] values.
        optimiser: replaces the one that the config describes.
    """
    trains = {"actor_critic": optimiser or optimisers.from_config(config, eps=1e-5)}
    model = ActorCritic(task, config, network, {"actor_critic": Objective(loss, trains)})
    length = config.max_length or task.time_limit or _DEFAULT_MAX_LENGTH
    may_cut = config.max_length is not None
    return model.agent(Queue(length=length, batch=config.episodes, episodes=True, may_cut=may_cut))
