"""Deep Q-learning, with double Q, a dueling head, n-step returns and prioritised replay as settings.

Mnih et al. 2015; van Hasselt et al. 2016 (arXiv 1509.06461); Wang et al. 2016 (1511.06581);
Schaul et al. 2016 (1511.05952).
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
from repertory.core import networks, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.maths import distrax, rlax
from repertory.core.nets import Network
from repertory.core.returns import n_step
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target, Trainer

__all__ = ["Config", "make_agent", "q_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.ReplayConfig, common.OptimiserConfig):
    """DQN's settings."""

    discount: common.Discount = 0.99
    hidden: common.Hidden = (128, 128)
    activation: common.Activation = "relu"
    layer_norm: common.LayerNorm = True
    double: Annotated[bool, about("the online network picks the action that the target values")] = True
    dueling: Annotated[bool, about("separate heads for the state's value and the advantages")] = True
    huber: Annotated[float | None, about("errors above this count linearly; none squares all", gt=0)] = None
    epsilon_start: Annotated[float, about("share of random actions at first", ge=0, le=1)] = 1.0
    epsilon_end: Annotated[float, about("share of random actions in the end", ge=0, le=1)] = 0.05
    epsilon_fraction: Annotated[float, about("share of the run over which epsilon falls", gt=0, le=1)] = 0.15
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
    q_tm1, q_t = net.q(step.obs), target.q(step.next_obs)
    selector = jax.lax.stop_gradient(net.q(step.next_obs)) if config.double else q_t
    chex.assert_equal_shape([q_tm1, q_t, selector])
    error = jax.vmap(rlax.double_q_learning)(q_tm1, step.action, step.reward, step.discount, q_t, selector)
    loss = rlax.l2_loss(error) if config.huber is None else optax.huber_loss(error, delta=config.huber)
    return loss, Report({"value": jnp.max(q_tm1, axis=1)}, error)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = q_loss,
    network: Callable[[Tree], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """DQN for Discrete actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `q_loss`. It may call `net.q` and `target.q`.
        network: a haiku function from N observations to [N, actions] values.
        optimiser: replaces the one that the config describes.
    """
    task.require_actions(spaces.Discrete)

    def q_network(obs: Tree) -> Array:
        x = networks.torso(task.observation_space, obs, config.hidden, config.activation, config.layer_norm)
        q = networks.head(x, int(task.action_space.n), 0.5)
        return networks.head(x, 1, 0.5) + q - q.mean(axis=1, keepdims=True) if config.dueling else q

    trainer = Trainer(
        nets={"q": Network(network or q_network, task.observation)},
        objectives={"q": Objective(loss, trains={"q": optimiser or optimisers.from_config(config)})},
        targets={"q": Target(rate=config.target_rate, every=config.target_every)},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        q = trainer.bind(params, net_key).q(obs)
        if context.greedy:
            return jnp.argmax(q, axis=1), carry, ()
        fallen = jnp.minimum(context.progress / config.epsilon_fraction, 1.0)
        epsilon = config.epsilon_start + fallen * (config.epsilon_end - config.epsilon_start)
        return distrax.EpsilonGreedy(q, epsilon).sample(seed=key), carry, ()

    return Agent(
        sources={"replay": config.replay()},
        policy=Policy(act),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["replay"], context, key),
        publish=lambda state: state.nets,
    )
