"""Multi-agent PPO: each policy sees only its own observation, and its critic sees the whole game.

Yu et al. 2022 (arXiv 2103.01955). The critic gets the environment's `state()`, or else all agents'
observations, beside the agent's own. With only one agent, this is PPO.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from repertory.agents import ppo
from repertory.core import networks
from repertory.core.agent import Agent
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.core.nets import with_mode
from repertory.core.task import Task
from repertory.core.trainer import Loss

__all__ = ["Config", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ppo.Config):
    """MAPPO's settings."""


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = ppo.clipped_loss,
    actor: Callable[[Tree], Any] | None = None,
    critic: Callable[[Tree, Tree], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """MAPPO for every action space.

    Args:
        task: the spaces of one group of agents.
        config: the settings.
        loss: replaces `ppo.clipped_loss`.
        actor: a haiku function from N of an agent's own observations to a distrax distribution.
        critic: a haiku function from N such observations and N states to [N] values. With only one agent,
            the states are None.
        optimiser: replaces the one that the config describes.
    """
    task.require_state()
    if config.shared:
        raise UsageError("mappo's policy must not see the state, so agent.shared must be false.")
    space = task.observation_space

    def default_actor(obs: Tree) -> Any:
        x = networks.body(config, space, obs)
        return networks.action_distribution(
            task.action_space, x, config.log_std, config.full_covariance, task.action_scale
        )

    def network(obs: Tree, training: bool) -> tuple[Any, Array]:
        own, state = networks.split_state(space, obs)
        policy = with_mode(actor, training)(own) if actor else default_actor(obs)
        if critic:
            return policy, with_mode(critic, training)(own, state)
        return policy, networks.head(networks.critic_body(config, space, obs), 1)[:, 0]

    # PPO's own network gives the state to its critic too, and can also have a memory.
    replacement: Any = network if actor or critic else None
    return ppo.make_agent(task, config, loss=loss, network=replacement, optimiser=optimiser)
