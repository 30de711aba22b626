"""TD3+BC: offline RL by TD3, with an actor that is also pulled toward the dataset's actions.

Fujimoto and Gu 2021 (arXiv 2106.06860).
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax

from repertory.core import config as common
from repertory.core import deterministic, networks, normalise, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.deterministic import smoothed_critic_loss as critic_loss
from repertory.core.returns import first_obs, real_mean
from repertory.core.sources import Dataset
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective

__all__ = ["Config", "actor_loss", "critic_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.OptimiserConfig, common.NetworkConfig):
    """TD3+BC's settings."""

    batch: common.Batch = 256
    discount: common.Discount = 0.99
    alpha: Annotated[
        float, about("weight of the Q term against the BC term; 0 is behaviour cloning", ge=0)
    ] = 2.5
    delay: deterministic.Delay = 2
    target_noise: deterministic.TargetNoise = 0.2
    target_noise_clip: deterministic.TargetNoiseClip = 0.5
    target_rate: common.TargetRate = 0.005
    learning_rate: common.LearningRate = 3e-4
    normalise_observations: common.NormaliseObservations = True


def actor_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-lambda Q(s, pi(s)) + mean (pi(s) - a)^2, where lambda = alpha / mean |Q| passes no gradient."""
    obs = first_obs(batch)
    action = net.actor(obs)
    q, cloning = net.critic(obs, action)[:, 0], jnp.mean((action - batch.action[:, 0]) ** 2, axis=1)
    lambda_ = config.alpha / jax.lax.stop_gradient(real_mean(jnp.abs(q), batch.weight[:, 0]) + 1e-8)
    return cloning - lambda_ * q, Report({"cloning": cloning})


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    critic_loss: Loss = critic_loss,
    actor_loss: Loss = actor_loss,
    actor: Callable[[Tree], Array] | None = None,
    critic: Callable[[Tree, Array], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """TD3+BC for bounded Box actions. It learns from a dataset with rewards.

    Args:
        task: the environment's spaces.
        config: the settings.
        critic_loss: replaces TD3's. Losses may call `actor` and `critic`, on `net` and on `target`.
        actor_loss: replaces the function of that name.
        actor: a haiku function from N observations to actions in [-1, 1].
        critic: a haiku function from N observations and actions to [N, critics] values.
        optimiser: replaces the one that the config describes. Each network has its own optimiser state.
    """
    optimiser = optimiser or optimisers.from_config(config)
    objectives = {
        "critic": Objective(critic_loss, trains={"critic": optimiser}),
        "actor": Objective(actor_loss, trains={"actor": optimiser}, every=config.delay),
    }
    trainer = deterministic.make_trainer(
        task, config, objectives, critics=2, delay=config.delay, actor=actor, critic=critic
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        return trainer.bind(params, key).actor(obs), carry, ()

    agent = Agent(
        sources={"dataset": Dataset(batch=config.batch, rewards=True)},
        policy=Policy(act, inspect=trainer.declare(critic=networks.mean_of_critics)),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["dataset"], context, key),
        publish=lambda state: {"actor": state.nets["actor"]},
    )
    return normalise.normalise_observations(agent, task) if config.normalise_observations else agent
