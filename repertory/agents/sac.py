"""Soft actor-critic, with twin critics and a learned temperature.

Haarnoja et al. 2018 (arXiv 1801.01290 and 1812.05905).
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import networks, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.maths import distrax
from repertory.core.nets import Network
from repertory.core.networks import squashed
from repertory.core.returns import first_obs, n_step, regress
from repertory.core.shared_encoder import SharedEncoder
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target

__all__ = ["Config", "actor_loss", "alpha_loss", "critic_loss", "make_agent", "squashed"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.ReplayConfig, common.OptimiserConfig, common.NetworkConfig):
    """SAC's settings."""

    discount: common.Discount = 0.99
    critics: Annotated[int, about("number of critics in the ensemble", ge=1, le=1_000)] = 2
    target_critics: Annotated[
        int | None,
        about(
            "targets use the lowest of this many random critics, and the actor follows the mean of all", ge=1
        ),
    ] = None
    actor_every: common.ActorEvery = 1
    entropy_in_target: Annotated[bool, about("add the entropy bonus to the critics' target")] = True
    reward_scale: common.RewardScale = 1.0
    alpha: Annotated[float, about("initial temperature: the weight of the entropy", gt=0)] = 1.0
    learn_alpha: Annotated[bool, about("tune alpha so that the entropy meets its target")] = True
    target_entropy: Annotated[float, about("entropy that alpha is tuned toward, per action dimension")] = -1.0
    target_rate: common.TargetRate = 0.005
    target_every: common.TargetEvery = 1
    shared_encoder: common.SharedEncoder = False


def critic_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """Each critic regresses on r + discount * (min Q_target(s', a') - alpha log pi(a'|s')), for one a'."""
    step = n_step(batch, config.discount)
    a_t, log_pi_t = squashed(net.actor(step.next_obs)).sample_and_log_prob(seed=key)
    q_t = target.critic(step.next_obs, a_t)
    if config.target_critics:  # As in REDQ (Chen et al. 2021, arXiv 2101.05982).
        order = jax.random.permutation(jax.random.fold_in(key, 1), q_t.shape[1])
        q_t = q_t[:, order[: config.target_critics]]
    v_t = jnp.min(q_t, axis=1)
    if config.entropy_in_target:
        v_t -= jnp.exp(net.log_alpha()) * log_pi_t
    return regress(net.critic(step.obs, step.action), config.reward_scale * step.reward + step.discount * v_t)


def actor_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """alpha log pi(a|s) - min Q(s, a), through a sampled action. With `target_critics`, min becomes mean."""
    obs = first_obs(batch)
    action, log_pi = squashed(net.actor(obs)).sample_and_log_prob(seed=key)
    q = (jnp.mean if config.target_critics else jnp.min)(net.critic(obs, action), axis=1)
    chex.assert_equal_shape([q, log_pi])
    return jnp.exp(net.log_alpha()) * log_pi - q, Report({"entropy": -log_pi})


def alpha_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """log alpha * (entropy - its target), which raises alpha while the entropy is too low."""
    action, log_pi = squashed(net.actor(first_obs(batch))).sample_and_log_prob(seed=key)
    surplus = -log_pi - config.target_entropy * action.shape[1]
    return net.log_alpha() * surplus, Report({"value": jnp.exp(net.log_alpha())})


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    critic_loss: Loss = critic_loss,
    actor_loss: Loss = actor_loss,
    alpha_loss: Loss = alpha_loss,
    actor: Callable[[Tree], Any] | None = None,
    critic: Callable[[Tree, Array], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
    alpha_optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """SAC for bounded Box actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        critic_loss: replaces the function of that name. Losses may call `net.actor`, `net.critic`,
            `net.log_alpha` and `target.critic`.
        actor_loss: replaces the function of that name.
        alpha_loss: replaces the function of that name.
        actor: a haiku function from N observations to a distrax distribution over actions before the tanh.
        critic: a haiku function from N observations and actions to [N, critics] values.
        optimiser: replaces the one that the config describes, for the actor, the critic and also alpha. Each
            has its own optimiser state.
        alpha_optimiser: trains alpha, in place of `optimiser`. Give it if that one has weight decay.
    """
    task.require_actions(spaces.Box, bounded=True)
    if critic is None and (config.target_critics or 0) > config.critics:
        raise UsageError(
            f"agent.target_critics ({config.target_critics}) is above agent.critics ({config.critics})."
        )
    encoder = SharedEncoder(task, config, has_default_networks=not (actor or critic))
    space, size = encoder.space, task.action_space.shape[0]
    actor, critic = networks.for_policy(space, actor), networks.for_critic(space, critic)

    def default_actor(obs: Tree) -> Any:
        x = networks.body(encoder.config, space, obs)
        mean, log_std = jnp.split(networks.head(x, 2 * size, 0.1), 2, axis=1)
        return distrax.Independent(distrax.Normal(mean, jnp.exp(jnp.clip(log_std, -10, 2))), 1)

    default_critic = functools.partial(networks.critics, encoder.config, space, config.critics)

    def log_alpha() -> Array:
        return hk.get_parameter("log_alpha", (), init=hk.initializers.Constant(math.log(config.alpha)))

    # Whatever the config names, alpha uses Adam. Weight decay, or Adafactor's step in proportion to the
    # parameter, would hold log alpha at zero.
    adam = optimisers.from_config(dataclasses.replace(config, optimiser="adam"))
    alpha_optimiser = alpha_optimiser or optimiser or adam
    optimiser = optimiser or optimisers.from_config(config)
    objectives = {"critic": Objective(critic_loss, trains={"critic": optimiser})}
    # Alpha is trained before the actor, so that XLA can share one actor forward pass between the two.
    if config.learn_alpha:
        objectives["alpha"] = Objective(
            alpha_loss, trains={"log_alpha": alpha_optimiser}, every=config.actor_every
        )
    objectives["actor"] = Objective(actor_loss, trains={"actor": optimiser}, every=config.actor_every)
    trainer = encoder.trainer(
        actor or default_actor,
        critic or default_critic,
        objectives,
        targets={"critic": Target(rate=config.target_rate, every=config.target_every)},
        log_alpha=Network(log_alpha),
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, policy_key, warmup_key = jax.random.split(key, 3)
        gaussian = trainer.bind(params, net_key).actor(obs)
        if context.greedy:
            return jnp.tanh(gaussian.mode()), carry, ()
        action = jnp.tanh(gaussian.sample(seed=policy_key))
        uniform = jax.random.uniform(warmup_key, action.shape, minval=-1, maxval=1)
        return jnp.where(context.steps < config.warmup, uniform, action), carry, ()

    def log_prob(params: Tree, chunk: Chunk) -> Array:
        def of_steps(obs: Tree, action: Array) -> Array:
            return squashed(trainer.bind(params).actor(obs)).log_prob(jnp.clip(action, -0.999999, 0.999999))

        return networks.at_steps(of_steps, chunk)

    return Agent(
        sources={"experience": config.replay()},
        policy=Policy(act, log_prob=log_prob, inspect=trainer.declare(critic=networks.mean_of_critics)),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=encoder.publish,
    )
