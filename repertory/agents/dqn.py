"""Deep Q-learning, with double Q, a dueling head, n-step returns and prioritised replay as settings.

Mnih et al. 2015; van Hasselt et al. 2016 (arXiv 1509.06461); Wang et al. 2016 (1511.06581);
Schaul et al. 2016 (1511.05952); Dabney et al. 2018 (1710.10044).
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import chex
import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import distributional, nets, networks, optimisers, q_learning
from repertory.core.agent import Agent, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.maths import rlax
from repertory.core.q_learning import mean_values
from repertory.core.returns import n_step
from repertory.core.sources import Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Target

__all__ = ["Config", "make_agent", "q_loss", "quantile_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(q_learning.EpsilonConfig, common.ReplayConfig, common.OptimiserConfig, common.NetworkConfig):
    """DQN's settings."""

    discount: common.Discount = 0.99
    hidden: common.Hidden = (128, 128)
    layer_norm: common.LayerNorm = True
    double: Annotated[bool, about("double Q-learning: the online network picks the next action")] = True
    dueling: q_learning.Dueling = True
    quantiles: Annotated[
        int | None, about("learn this many quantiles of the return, as in QR-DQN", ge=1, le=10_000)
    ] = None
    online: Annotated[
        bool, about("use no replay or target network: learn once from one step of each of `batch` envs")
    ] = False
    huber: Annotated[float | None, about("threshold of the Huber loss; none is squared error", gt=0)] = None
    target_rate: common.TargetRate = 1.0
    target_every: common.TargetEvery = 100
    batch: common.Batch = 64
    replay_ratio: common.ReplayRatio = 0.5
    n_step: common.NStep = 3
    prioritised: common.Prioritised = True
    schedule: common.Schedule = "linear"
    max_grad_norm: common.MaxGradNorm = 10.0


def q_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """huber(r + discount * Q_target(s', a*) - Q(s, a)), where a* is greedy in Q, or in Q_target."""
    step = n_step(batch, config.discount)
    q_tm1, q_t = mean_values(net.q(step.obs)), mean_values(target.q(step.next_obs))
    selector = jax.lax.stop_gradient(mean_values(net.q(step.next_obs))) if config.double else q_t
    chex.assert_equal_shape([q_tm1, q_t, selector])
    error = jax.vmap(rlax.double_q_learning)(q_tm1, step.action, step.reward, step.discount, q_t, selector)
    loss = rlax.l2_loss(error) if config.huber is None else optax.huber_loss(error, delta=config.huber)
    return loss, Report({"value": jnp.max(q_tm1, axis=1)}, error)


def _as_quantiles(output: Any) -> distributional.Quantiles:
    return output if isinstance(output, distributional.Quantiles) else distributional.quantiles(output)


def quantile_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """Quantile regression of Z(s, a) on r + discount * Z_target(s', a*)."""
    step = n_step(batch, config.discount)
    z_tm1, z_t = _as_quantiles(net.q(step.obs)), _as_quantiles(target.q(step.next_obs))
    a_t = jnp.argmax(mean_values(net.q(step.next_obs) if config.double else z_t), axis=1)
    rows = jnp.arange(len(a_t))
    y = step.reward[:, None] + step.discount[:, None] * z_t.values[rows, :, a_t]
    loss, error = distributional.quantile_regression(z_tm1, step.action, y, config.huber or 0.0)
    return loss, Report({"value": z_tm1.values[rows, :, step.action]}, error)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss | None = None,
    network: Callable[[Tree], Any] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """DQN for Discrete actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `q_loss` or `quantile_loss`. It may call `net.q` and `target.q`, which give the
            network's output in the network's own shape.
        network: a haiku function from N observations to [N, actions] values, or to [N, K, actions], as the
            default one gives with `quantiles`. The policy then acts on the mean over K. It may instead end
            in a head of `distributional`, whose result has its own rule for acting.
        optimiser: replaces the one that the config describes.
    """
    task.require_actions(spaces.Discrete)
    network = networks.for_policy(task.observation_space, network)

    def default(obs: Tree) -> Array:
        x = networks.body(config, task.observation_space, obs)
        q = q_learning.q_head(x, int(task.action_space.n), config.dueling, config.quantiles or 1)
        return q if config.quantiles else q[:, 0]

    def q_network(obs: Tree, training: bool) -> Any:
        q = nets.with_mode(network or default, training)(obs)
        if config.quantiles and getattr(q, "ndim", 3) != 3:
            raise UsageError(f"With quantiles, the network must give [N, quantiles, actions], not {q.shape}.")
        return q

    return q_learning.assemble(
        task,
        config,
        q_network,
        loss or (quantile_loss if config.quantiles else q_loss),
        optimiser or optimisers.from_config(config),
        Target() if config.online else Target(rate=config.target_rate, every=config.target_every),
        Queue(length=1, batch=config.batch) if config.online else config.replay(),
    )
