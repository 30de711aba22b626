"""Implicit Q-learning: offline RL that never asks for the value of an action outside the dataset.

Kostrikov et al. 2021 (arXiv 2110.06169).
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import chex
import jax
import jax.numpy as jnp
import optax

from repertory.core import config as common
from repertory.core import networks, normalise, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.nets import Network, with_mode
from repertory.core.returns import first_obs, n_step, regress
from repertory.core.sources import Dataset
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target, Trainer

__all__ = ["Config", "actor_loss", "critic_loss", "make_agent", "value_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.OptimiserConfig, common.NetworkConfig):
    """IQL's settings."""

    batch: common.Batch = 256
    discount: common.Discount = 0.99
    expectile: Annotated[
        float, about("expectile (tau) of V: 0.5 is the mean, near 1 the max", gt=0, lt=1)
    ] = 0.7
    beta: Annotated[float, about("inverse temperature of the weights; 0 is behaviour cloning", ge=0)] = 3.0
    max_weight: Annotated[float, about("upper limit on an action's advantage weight", gt=0)] = 100.0
    reward_scale: common.RewardScale = 1.0
    target_rate: common.TargetRate = 0.005
    learning_rate: common.LearningRate = 3e-4
    schedule: Annotated[common.Schedule, about("the actor's learning-rate schedule")] = "cosine"
    normalise_observations: common.NormaliseObservations = True


def _advantage(net: Any, target: Any, batch: Chunk) -> tuple[Array, Array]:
    """u = min Q_target(s, a) - V(s) for the dataset's actions, and V(s)."""
    obs = first_obs(batch)
    q, v = jnp.min(target.critic(obs, batch.action[:, 0]), axis=1), net.value(obs)
    chex.assert_equal_shape([q, v])
    return q - v, v


def value_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """|expectile - 1[u < 0]| u^2, which makes V an upper expectile of the values of the dataset's actions."""
    u, v = _advantage(net, target, batch)
    return jnp.abs(config.expectile - (u < 0)) * u**2, Report({"mean": v})


def actor_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-min(exp(beta u), max_weight) log pi(a|s): behaviour cloning that favours the better actions."""
    u, _ = _advantage(net, target, batch)
    weight = jnp.exp(jnp.minimum(config.beta * u, jnp.log(config.max_weight)))
    policy = net.actor(first_obs(batch))
    loss = -jax.lax.stop_gradient(weight) * policy.log_prob(batch.action[:, 0])
    return loss, Report({"weight": weight, "entropy": policy.entropy()})


def critic_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """Each critic regresses on r + discount * V(s')."""
    step = n_step(batch, config.discount)
    y = config.reward_scale * step.reward + step.discount * net.value(step.next_obs)
    return regress(net.critic(step.obs, step.action), y)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    value_loss: Loss = value_loss,
    actor_loss: Loss = actor_loss,
    critic_loss: Loss = critic_loss,
    value: Callable[[Tree], Array] | None = None,
    actor: Callable[[Tree], Any] | None = None,
    critic: Callable[[Tree, Array], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """IQL for every action space. It learns from a dataset with rewards.

    Args:
        task: the environment's spaces.
        config: the settings.
        value_loss: replaces the function of that name. Losses may call `net.value`, `net.actor`,
            `net.critic` and `target.critic`.
        actor_loss: replaces the function of that name.
        critic_loss: replaces the function of that name.
        value: a haiku function from N observations to [N] values.
        actor: a haiku function from N observations to a distrax distribution over N actions.
        critic: a haiku function from N observations and actions to [N, critics] values.
        optimiser: replaces the ones that the config describes. Each network has its own optimiser state.
    """
    space = task.observation_space
    actor = networks.for_policy(space, actor)
    value, critic = networks.for_critic(space, value), networks.for_critic(space, critic)

    def default_value(obs: Tree) -> Array:
        return networks.head(networks.critic_body(config, space, obs), 1, 0.5)[:, 0]

    def default_actor(obs: Tree) -> Any:
        return networks.action_distribution(task.action_space, networks.body(config, space, obs))

    def default_critic(obs: Tree, action: Array) -> Array:
        return networks.critics(config, space, 2, obs, networks.features(task.action_space, action, "flat"))

    def masked_actor(obs: Tree, training: bool) -> Any:
        return networks.within_mask(task, obs, with_mode(actor or default_actor, training)(obs))

    constant = optimiser or optimisers.from_config(dataclasses.replace(config, schedule="constant"))
    trainer = Trainer(
        nets={
            "value": Network(value or default_value, task.observation),
            "actor": Network(masked_actor, task.observation),
            "critic": Network(critic or default_critic, task.observation, task.action),
        },
        objectives={
            "value": Objective(value_loss, trains={"value": constant}),
            "actor": Objective(actor_loss, trains={"actor": optimiser or optimisers.from_config(config)}),
            "critic": Objective(critic_loss, trains={"critic": constant}),
        },
        targets={"critic": Target(rate=config.target_rate)},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        policy = trainer.bind(params, net_key).actor(obs)
        return policy.mode() if context.greedy else policy.sample(seed=key), carry, ()

    inspect = trainer.declare(
        distribution=lambda net, obs, carry: net.actor(obs),
        values=lambda net, obs, carry: net.value(obs),
        critic=networks.mean_of_critics,
    )
    agent = Agent(
        sources={"dataset": Dataset(batch=config.batch, rewards=True)},
        policy=Policy(act, inspect=inspect),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["dataset"], context, key),
        publish=lambda state: {"actor": state.nets["actor"]},
    )
    return normalise.normalise_observations(agent, task) if config.normalise_observations else agent
