"""Deep deterministic policy gradient.

Lillicrap et al. 2016 (arXiv 1509.02971).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from repertory.core import deterministic, optimisers
from repertory.core.agent import Agent, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.deterministic import actor_loss
from repertory.core.returns import n_step, regress
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective

__all__ = ["Config", "actor_loss", "critic_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(deterministic.DeterministicConfig):
    """DDPG's settings."""


def critic_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """The critic regresses on r + discount * Q_target(s', pi_target(s'))."""
    step = n_step(batch, config.discount)
    v_t = target.critic(step.next_obs, target.actor(step.next_obs))[:, 0]
    return regress(net.critic(step.obs, step.action), step.reward + step.discount * v_t)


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
    """DDPG for bounded Box actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        critic_loss: replaces the function of that name. Losses may call `actor` and `critic`, on `net`
            and on `target`.
        actor_loss: replaces the function of that name.
        actor: a haiku function from N observations to actions in [-1, 1].
        critic: a haiku function from N observations and actions to [N, critics] values.
        optimiser: replaces the one that the config describes. Each network has its own optimiser state.
    """
    optimiser = optimiser or optimisers.from_config(config)
    objectives = {
        "critic": Objective(critic_loss, trains={"critic": optimiser}),
        "actor": Objective(actor_loss, trains={"actor": optimiser}),
    }
    return deterministic.assemble(task, config, objectives, critics=1, delay=1, actor=actor, critic=critic)
