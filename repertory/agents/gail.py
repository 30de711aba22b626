"""Generative adversarial imitation: an add-on that rewards any agent for acting like the expert.

Ho and Ermon 2016 (arXiv 1606.03476).
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import optax

from repertory.core import adversarial
from repertory.core.adversarial import Pair, Steps, discriminator_loss
from repertory.core.agent import Agent
from repertory.core.chunk import Array
from repertory.core.task import Task
from repertory.core.trainer import Loss

__all__ = ["Config", "Pair", "Steps", "add_on", "discriminator_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(adversarial.AdversarialConfig):
    """GAIL's settings."""


def add_on(
    agent: Agent,
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = discriminator_loss,
    network: Callable[[Steps], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """Replaces every reward in the learner with one from a discriminator of observations and actions.

    Args:
        agent: any agent that gathers its own experience.
        task: the environment's spaces.
        config: the settings.
        loss: replaces `discriminator_loss`. It receives a `Pair`, and may call `net.discriminator(steps)`.
        network: a haiku function from `Steps` to [N] logits.
        optimiser: replaces the discriminator's Adam.
    """

    def default(steps: Steps, training: bool) -> Array:
        return adversarial.scalar(config, jnp.concatenate([steps.obs, steps.action], axis=1), training)

    return adversarial.imitate(agent, task, config, network or default, loss, optimiser)
