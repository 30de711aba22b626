"""Adversarial inverse RL: the discriminator is built from a reward, a shaping term and the policy.

Fu et al. 2018 (arXiv 1710.11248).
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import optax

from repertory.core import adversarial
from repertory.core.adversarial import Pair, Steps, discriminator_loss
from repertory.core.agent import Agent
from repertory.core.chunk import Array
from repertory.core.config import Discount
from repertory.core.errors import UsageError
from repertory.core.nets import with_mode
from repertory.core.task import Task
from repertory.core.trainer import Loss

__all__ = ["Config", "Pair", "Steps", "add_on", "discriminator_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(adversarial.AdversarialConfig):
    """AIRL's settings. If the wrapped agent also has a `discount`, the two share one value."""

    discount: Discount = 0.99
    reward_form: adversarial.RewardForm = "logit"


def add_on(
    agent: Agent,
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = discriminator_loss,
    network: Callable[[Steps], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """Replaces every reward with the logit f - log pi(a|s), where f = g(s, a) + discount h(s') - h(s).

    Args:
        agent: any agent that gathers its own experience, and whose policy has a `log_prob`.
        task: the environment's spaces.
        config: the settings.
        loss: replaces `discriminator_loss`. It receives a `Pair`, and may call `net.discriminator(steps)`.
        network: a haiku function from `Steps` to [N] values of f.
        optimiser: replaces the discriminator's Adam.
    """
    if agent.policy.log_prob is None:
        raise UsageError(
            "+airl needs the log-probabilities of a stochastic policy, which this agent does not give. "
            "Use +gail, or an agent such as ppo or sac."
        )

    def default(steps: Steps, training: bool) -> Array:
        g = adversarial.scalar(config, jnp.concatenate([steps.obs, steps.action], axis=1), training)
        h = adversarial.scalar(config, jnp.concatenate([steps.obs, steps.next_obs]), training)
        h_tm1, h_t = jnp.split(h, 2)
        return g + config.discount * (1 - steps.terminal) * h_t - h_tm1

    def discriminator(steps: Steps, training: bool) -> Array:
        return with_mode(network or default, training)(steps) - steps.log_prob

    return adversarial.imitate(agent, task, config, discriminator, loss, optimiser)
