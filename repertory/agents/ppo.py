"""Proximal policy optimisation, for discrete and continuous actions.

Schulman et al. 2017 (arXiv 1707.06347).
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from repertory.core import config as common
from repertory.core import networks, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.maths import rlax
from repertory.core.nets import Network
from repertory.core.normalise import normalise_observations, normalise_returns
from repertory.core.returns import gae
from repertory.core.sources import Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Trainer

__all__ = ["Config", "Steps", "clipped_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.OptimiserConfig):
    """PPO's settings."""

    discount: common.Discount = 0.99
    hidden: common.Hidden = (64, 64)
    activation: common.Activation = "tanh"
    shared: Annotated[bool, about("one body for the policy and the value")] = False
    log_std: Annotated[float, about("log deviation of Box actions at first")] = -0.5
    rollouts: Annotated[int, about("rollouts in a round", ge=1)] = 8
    length: Annotated[int, about("steps in a rollout", ge=1)] = 128
    minibatch: Annotated[int, about("steps in a gradient step", ge=1)] = 128
    epochs: Annotated[int, about("passes over each round", ge=1)] = 10
    gae_lambda: Annotated[float, about("GAE's trace decay", ge=0, le=1)] = 0.95
    clip: Annotated[float, about("how far the probability ratio may leave 1", gt=0)] = 0.2
    anneal_clip: Annotated[bool, about("let the clip fall to zero over the run")] = False
    target_kl: Annotated[float | None, about("end a round's epochs at 1.5 times this KL", gt=0)] = None
    value_weight: Annotated[float, about("weight of the value's squared error", ge=0)] = 0.5
    entropy_weight: Annotated[float, about("weight of the entropy bonus", ge=0)] = 0.0
    normalise_advantages: Annotated[bool, about("standardise each round's advantages")] = True
    normalise_observations: Annotated[bool, about("standardise floating-point observations")] = True
    normalise_returns: Annotated[bool, about("scale rewards by the deviation of the return")] = True
    schedule: common.Schedule = "linear"
    max_grad_norm: common.MaxGradNorm = 0.5


class Steps(NamedTuple):
    """What PPO's loss receives: single steps, [B] each, with all that is frozen for the round."""

    obs: Tree
    action: Array
    log_prob: Array
    advantage: Array
    value_target: Array
    clip: Array
    weight: Array


def clipped_loss(config: Config, net: Any, target: Any, batch: Steps, key: Array) -> tuple[Array, Report]:
    """-min(ratio A, clip(ratio) A) + value_weight (V - R)^2 - entropy_weight H."""
    policy, value = net.actor_critic(batch.obs)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    chex.assert_equal_shape([log_ratio, value, batch.advantage])
    ratio, entropy = jnp.exp(log_ratio), policy.entropy()
    surrogate = jax.vmap(rlax.clipped_surrogate_pg_loss)(ratio[:, None], batch.advantage[:, None], batch.clip)
    value_loss = (value - batch.value_target) ** 2
    metrics = {
        "kl": ratio - 1 - log_ratio,
        "clipped": jnp.abs(ratio - 1) > batch.clip,
        "entropy": entropy,
        "value": value,
        "value_loss": value_loss,
    }
    means = {name: _mean(values, batch.weight) for name, values in metrics.items()}
    return surrogate + config.value_weight * value_loss - config.entropy_weight * entropy, Report(means)


def _mean(values: Array, weight: Array) -> Array:
    return jnp.sum(values * weight) / jnp.maximum(jnp.sum(weight), 1)


def _freeze(config: Config, chunk: Chunk, values: Array, context: Context) -> Steps:
    advantage = gae(chunk, values, config.discount, config.gae_lambda)
    value_target = advantage + values[:, :-1]
    if config.normalise_advantages:
        advantage -= _mean(advantage, chunk.weight)
        advantage /= jnp.sqrt(_mean(advantage**2, chunk.weight)) + 1e-8
    clip = jnp.full_like(advantage, config.clip * (1 - context.progress if config.anneal_clip else 1))
    obs = jax.tree.map(lambda leaf: leaf[:, :-1], chunk.obs)
    steps = Steps(obs, chunk.action, chunk.extras["log_prob"], advantage, value_target, clip, chunk.weight)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), steps)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = clipped_loss,
    network: Callable[[Tree], tuple[Any, Array]] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """PPO for every action space.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `clipped_loss`. It may call `net.actor_critic`, and reports `kl` for `target_kl`.
        network: a haiku function from N observations to a distrax distribution and [N] values.
        optimiser: replaces the one that the config describes.
    """

    def actor_critic(obs: Tree) -> tuple[Any, Array]:
        def body() -> Array:
            return networks.torso(task.observation_space, obs, config.hidden, config.activation)

        x = body()
        policy = networks.action_distribution(task.action_space, x, config.log_std)
        return policy, networks.head(x if config.shared else body(), 1)[:, 0]

    optimiser = optimiser or optimisers.from_config(config, eps=1e-5)
    trainer = Trainer(
        nets={"actor_critic": Network(network or actor_critic, task.observation)},
        objectives={"ppo": Objective(loss, trains={"actor_critic": optimiser})},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        policy, _ = trainer.bind(params, net_key).actor_critic(obs)
        action = policy.mode() if context.greedy else policy.sample(seed=key)
        return action, carry, {"log_prob": policy.log_prob(action)}

    def log_prob(params: Tree, chunk: Chunk) -> Array:
        def of_steps(obs: Tree, action: Array) -> Array:
            return trainer.bind(params).actor_critic(obs)[0].log_prob(action)

        return networks.over_time(of_steps, jax.tree.map(lambda leaf: leaf[:, :-1], chunk.obs), chunk.action)

    def update(state: Any, batches: Mapping[str, Chunk], context: Context, key: Array) -> tuple[Any, Report]:
        chunk, (net_key, key), limit = batches["rollouts"], jax.random.split(key), config.target_kl
        values = networks.over_time(
            lambda obs: trainer.bind(state.nets, net_key).actor_critic(obs)[1], chunk.obs
        )
        return trainer.epochs(
            state,
            _freeze(config, chunk, values, context),
            context,
            key,
            epochs=config.epochs,
            minibatch=config.minibatch,
            stop=None if limit is None else lambda metrics: metrics["ppo/kl"] > 1.5 * limit,
        )

    agent = Agent(
        sources={"rollouts": Queue(length=config.length, batch=config.rollouts)},
        policy=Policy(act, log_prob=log_prob),
        init=trainer.init,
        update=update,
        publish=lambda state: state.nets,
    )
    if config.normalise_returns:
        agent = normalise_returns(agent, config.discount)
    return normalise_observations(agent, task) if config.normalise_observations else agent
