"""What DDPG and TD3 share: a deterministic actor, its critics, and exploration noise."""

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
from repertory.core.nets import Network
from repertory.core.returns import first_obs
from repertory.core.task import Task
from repertory.core.trainer import Objective, Target, Trainer

__all__ = ["DeterministicConfig", "actor_loss", "assemble", "noisy_policy"]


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


def actor_loss(config: Any, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """-Q(s, pi(s)), where Q is the first critic."""
    obs = first_obs(batch)
    return -net.critic(obs, net.actor(obs))[:, 0], Report()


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
    """Builds an agent whose losses may call `actor` and `critic`, on `net` and on `target`.

    Args:
        task: the environment's spaces. Its actions must be a bounded Box.
        config: the settings.
        objectives: the losses, by name.
        critics: how many default critics to build.
        delay: updates between target network updates.
        actor: replaces the default actor, unless it is None.
        critic: replaces the default critics, unless it is None.
    """
    task.require_actions(spaces.Box, bounded=True)
    space, size = task.observation_space, task.action_space.shape[0]

    def default_actor(obs: Tree) -> Array:
        return jnp.tanh(networks.head(networks.body(config, space, obs), size, 0.1))

    critic = critic or functools.partial(networks.critics, config, space, critics)
    trainer = Trainer(
        nets={
            "actor": Network(actor or default_actor, task.observation),
            "critic": Network(critic, task.observation, task.action),
        },
        objectives=objectives,
        targets=dict.fromkeys(["actor", "critic"], Target(rate=config.target_rate, every=delay)),
        config=config,
    )
    return Agent(
        sources={"experience": config.replay()},
        policy=noisy_policy(config, size, lambda params, obs, key: trainer.bind(params, key).actor(obs)),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=lambda state: {"actor": state.nets["actor"]},
    )
