"""What DDPG, TD3 and TD3+BC share: a deterministic actor, its critics, and exploration noise."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import networks
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.returns import first_obs, n_step, regress
from repertory.core.shared_encoder import SharedEncoder
from repertory.core.task import Task
from repertory.core.trainer import Objective, Target, Trainer

__all__ = [
    "Delay",
    "DeterministicConfig",
    "TargetNoise",
    "TargetNoiseClip",
    "actor_loss",
    "assemble",
    "make_trainer",
    "noisy_policy",
    "smoothed_critic_loss",
]

Delay = Annotated[int, about("critic updates for each actor and target update", ge=1, le=1_000_000_000)]
"""The number of critic updates for each update of the actor and of the target networks."""
TargetNoise = Annotated[float, about("standard deviation of the target policy smoothing noise", ge=0)]
"""The scale of the noise that `smoothed_critic_loss` adds to the target's action."""
TargetNoiseClip = Annotated[float, about("clip range of the target policy smoothing noise", ge=0)]
"""The size at which that noise is clipped."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeterministicConfig(common.ReplayConfig, common.OptimiserConfig, common.NetworkConfig):
    """The settings of an agent with a deterministic actor."""

    discount: common.Discount = 0.99
    noise: Annotated[
        float, about("standard deviation of the exploration noise, for actions in [-1, 1]", ge=0)
    ] = 0.2
    noise_correlation: Annotated[
        float, about("step-to-step correlation of the noise; above 0 is Ornstein-Uhlenbeck", ge=0, lt=1)
    ] = 0.0
    target_rate: common.TargetRate = 0.005
    shared_encoder: common.SharedEncoder = False


def actor_loss(config: Any, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-Q(s, pi(s)), where Q is the first critic."""
    obs = first_obs(batch)
    return -net.critic(obs, net.actor(obs))[:, 0], Report()


def smoothed_critic_loss(
    config: Any, net: Any, target: Any, batch: Chunk, key: Array
) -> tuple[Array, Report]:
    """TD3's: each critic regresses on r + discount * min Q_target(s', pi_target(s') + clipped noise)."""
    step, limit = n_step(batch, config.discount), config.target_noise_clip
    noise = jnp.clip(config.target_noise * jax.random.normal(key, step.action.shape), -limit, limit)
    a_t = jnp.clip(target.actor(step.next_obs) + noise, -1, 1)
    v_t = jnp.min(target.critic(step.next_obs, a_t), axis=1)
    return regress(net.critic(step.obs, step.action), step.reward + step.discount * v_t)


def noisy_policy(
    config: DeterministicConfig, size: int, choose: Callable[[Tree, Tree, Array], Array]
) -> Policy:
    """A Policy that adds Gaussian noise to the `size`-dimensional actions of `choose(params, obs, key)`.

    The noise has a constant standard deviation. During the warm-up, actions are uniformly distributed.
    """
    correlation = config.noise_correlation

    def reset(count: int, key: Array) -> Tree:
        return jax.random.normal(key, (count, size)) if correlation else ()

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, noise_key = jax.random.split(key)
        action = choose(params, obs, net_key)
        if context.greedy:
            return action, carry, ()
        noise = jax.random.normal(noise_key, action.shape)
        if correlation:
            carry = noise = correlation * carry + (1 - correlation**2) ** 0.5 * noise
        # The action is clipped here, so that replay holds the action that was applied.
        action = jnp.clip(action + config.noise * noise, -1, 1)
        # The uniform warm-up actions are made from the same noise. Independent ones would defeat the purpose
        # of correlating it.
        uniform = jax.scipy.special.erf(noise / 2**0.5)
        return jnp.where(context.steps < config.warmup, uniform, action), carry, ()

    return Policy(act, reset)


def make_trainer(
    task: Task,
    config: Any,
    objectives: Mapping[str, Objective],
    *,
    critics: int,
    delay: int,
    actor: Callable[[Tree], Array] | None,
    critic: Callable[[Tree, Array], Array] | None,
) -> Trainer:
    """Builds a Trainer whose losses may call `actor` and `critic`, on `net` and on `target`.

    Args:
        task: the environment's spaces. Its actions must be a bounded Box.
        config: the settings: those of a NetworkConfig, and `target_rate`.
        objectives: the losses, by name.
        critics: how many default critics to build.
        delay: updates between target network updates.
        actor: replaces the default actor, unless it is None.
        critic: replaces the default critics, unless it is None.
    """
    task.require_actions(spaces.Box, bounded=True)
    encoder = SharedEncoder(task, config, has_default_networks=not (actor or critic))
    space, size = encoder.space, task.action_space.shape[0]

    def default_actor(obs: Tree) -> Array:
        return jnp.tanh(networks.head(networks.body(encoder.config, space, obs), size, 0.1))

    default_critic = functools.partial(networks.critics, encoder.config, space, critics)
    return encoder.trainer(
        networks.for_policy(space, actor) or default_actor,
        networks.for_critic(space, critic) or default_critic,
        objectives,
        targets=dict.fromkeys(["actor", "critic"], Target(rate=config.target_rate, every=delay)),
    )


def assemble(
    task: Task,
    config: DeterministicConfig,
    objectives: Mapping[str, Objective],
    *,
    critics: int,
    delay: int,
    actor: Callable[[Tree], Array] | None,
    critic: Callable[[Tree, Array], Array] | None,
) -> Agent:
    """An agent that explores with noise and learns from replay. It takes `make_trainer`'s arguments."""
    trainer = make_trainer(task, config, objectives, critics=critics, delay=delay, actor=actor, critic=critic)
    size = task.action_space.shape[0]
    policy = noisy_policy(config, size, lambda params, obs, key: trainer.bind(params, key).actor(obs))
    return Agent(
        sources={"experience": config.replay()},
        policy=dataclasses.replace(policy, inspect=trainer.declare(critic=networks.mean_of_critics)),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=SharedEncoder.publish,
    )
