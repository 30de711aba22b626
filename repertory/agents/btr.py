"""Beyond the Rainbow: implicit quantiles, noisy dueling streams, and Munchausen's target for double Q's.

Clark et al. 2025 (arXiv 2411.03820). The defaults are a size that a CPU can train. The preset for Atari has
the paper's: its ResNet with spectral norm, and a batch of 256 for each step of 64 games.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import distributional, networks, optimisers, q_learning
from repertory.core.agent import Agent, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.distributional import Quantiles
from repertory.core.returns import n_step
from repertory.core.task import Task
from repertory.core.trainer import Loss, Target

__all__ = ["Config", "make_agent", "munchausen_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(q_learning.EpsilonConfig, common.ReplayConfig, common.OptimiserConfig, common.NetworkConfig):
    """BTR's settings."""

    discount: common.Discount = 0.99
    hidden: common.Hidden = (128,)
    layer_norm: common.LayerNorm = True
    stream_width: Annotated[int, about("width of each dueling stream's noisy layer", ge=1, le=65_536)] = 64
    noise_scale: Annotated[float, about("initial scale (sigma) of the noisy layers' noise", ge=0)] = 0.5
    samples: Annotated[int, about("quantile levels drawn for each observation", ge=1, le=10_000)] = 8
    huber: Annotated[float, about("threshold (kappa) of the quantile Huber loss", ge=0)] = 1.0
    temperature: Annotated[float, about("temperature (tau) of the target's softmax policy", gt=0)] = 0.03
    # At the paper's 0.9, a small network with this learning rate keeps to its first choices.
    munchausen: Annotated[float, about("weight (alpha) of the log-policy bonus", ge=0, le=1)] = 0.5
    bonus_floor: Annotated[
        float, about("least value of the log-policy bonus, before its weight", le=0)
    ] = -1.0
    target_every: common.TargetEvery = 100
    batch: common.Batch = 64
    replay_ratio: common.ReplayRatio = 0.125
    n_step: common.NStep = 3
    prioritised: common.Prioritised = True
    importance_exponent: common.ImportanceExponent = 0.45
    epsilon_end: q_learning.EpsilonEnd = 0.03
    schedule: common.Schedule = "linear"
    max_grad_norm: common.MaxGradNorm = 10.0


def munchausen_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """Quantile regression of Z(s, a) on r + alpha [tau log pi(a|s)] + discount * E[Z(s', .) - tau log pi].

    The mean E is over pi(.|s'), and pi = softmax(Q / tau). At s' both pi and Z are the target network's.
    """
    step, tau, rows = n_step(batch, config.discount), config.temperature, jnp.arange(len(batch.reward))
    z_tm1, z_t = net.q(step.obs), target.q(step.next_obs)
    log_pi_tm1, log_pi_t = (jax.nn.log_softmax(z.q / tau) for z in (z_tm1, z_t))
    bonus = config.munchausen * jnp.maximum(tau * log_pi_tm1[rows, step.action], config.bonus_floor)
    soft_z_t = jnp.sum(jnp.exp(log_pi_t)[:, None] * (z_t.values - tau * log_pi_t[:, None]), axis=2)
    y = (step.reward + bonus)[:, None] + step.discount[:, None] * soft_z_t
    loss, error = distributional.quantile_regression(z_tm1, step.action, y, config.huber)
    return loss, Report({"value": jnp.max(z_tm1.q, axis=1)}, error)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = munchausen_loss,
    network: Callable[[Tree], Quantiles] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """BTR for Discrete actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `munchausen_loss`. It may call `net.q` and `target.q`, which give `Quantiles`.
        network: a haiku function from N observations to `distributional.Quantiles`.
        optimiser: replaces the one that the config describes.
    """
    task.require_actions(spaces.Discrete)
    space, actions = task.observation_space, int(task.action_space.n)

    def streams(x: Array) -> Array:
        return q_learning.noisy_head(x, actions, [config.stream_width], sigma=config.noise_scale)[:, 0]

    def default(obs: Tree) -> Quantiles:
        return distributional.implicit_quantiles(networks.body(config, space, obs), streams, config.samples)

    return q_learning.assemble(
        task,
        config,
        networks.for_policy(space, network) or default,
        loss,
        optimiser or optimisers.from_config(config, eps=0.005 / config.batch),
        Target(every=config.target_every),
        config.replay(),
    )
