"""Twin delayed DDPG: the lower of two critics, a smoothed target, and an actor that learns less often.

Fujimoto et al. 2018 (arXiv 1802.09477).
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import optax

from repertory.core import deterministic, optimisers
from repertory.core.agent import Agent
from repertory.core.chunk import Array, Tree
from repertory.core.config import about
from repertory.core.deterministic import actor_loss
from repertory.core.deterministic import smoothed_critic_loss as critic_loss
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective

__all__ = ["Config", "actor_loss", "critic_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(deterministic.DeterministicConfig):
    """TD3's settings."""

    critics: Annotated[int, about("number of critics; targets use their minimum", ge=1, le=1_000)] = 2
    delay: deterministic.Delay = 2
    target_noise: deterministic.TargetNoise = 0.2
    target_noise_clip: deterministic.TargetNoiseClip = 0.5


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
    """TD3 for bounded Box actions.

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
        "actor": Objective(actor_loss, trains={"actor": optimiser}, every=config.delay),
    }
    return deterministic.assemble(
        task, config, objectives, critics=config.critics, delay=config.delay, actor=actor, critic=critic
    )
