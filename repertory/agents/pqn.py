"""Parallelised Q-network: Q-learning on fresh rollouts from many environments.

It has no replay and no target network. Layer normalisation keeps it stable.
Gallici et al. 2024 (arXiv 2407.04811).
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import nets, networks, optimisers, q_learning
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.maths import rlax
from repertory.core.returns import gae, real_mean
from repertory.core.sources import Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Trainer

__all__ = ["Config", "Steps", "make_agent", "q_lambda_loss", "q_lambda_returns"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(q_learning.EpsilonConfig, common.OptimiserConfig, common.NetworkConfig):
    """PQN's settings."""

    discount: common.Discount = 0.99
    rollouts: common.Rollouts = 16
    length: common.Length = 16
    minibatch: Annotated[int, about("environment steps in each minibatch", ge=1)] = 64
    epochs: Annotated[int, about("passes over each batch of rollouts", ge=1, le=10_000)] = 4
    q_lambda: common.GaeLambda = 0.65
    reward_scale: Annotated[float, about("factor by which rewards are multiplied", gt=0)] = 1.0
    hidden: common.Hidden = (128, 128)
    layer_norm: common.LayerNorm = True
    optimiser: common.Optimiser = "radam"
    schedule: common.Schedule = "linear"
    max_grad_norm: common.MaxGradNorm = 10.0


class Steps(NamedTuple):
    """The batch that PQN's loss receives: [B] steps, whose targets stay fixed throughout the epochs."""

    obs: Tree
    action: Array
    value_target: Array
    weight: Array


def q_lambda_returns(chunk: Chunk, q: Array, discount: float, lambda_: float) -> Array:
    """[B, T] returns of Peng's Q(lambda), from [B, T+1, actions] values.

    R_t = r_t + discount (lambda R_{t+1} + (1 - lambda) max Q(s_{t+1})). That is the value max Q(s_t) plus its
    generalised advantage.
    """
    values = jax.lax.stop_gradient(jnp.max(q, axis=-1))
    return values[:, :-1] + gae(chunk, values, discount, lambda_)


def q_lambda_loss(config: Config, net: Any, target: Any, batch: Steps, key: Array) -> tuple[Array, Report]:
    """(Q(s, a) - R)^2 / 2, where R is the Q(lambda) return."""
    q = net.q(batch.obs)
    chex.assert_rank([q, batch.action, batch.value_target], [2, 1, 1])
    chosen = jnp.sum(q, axis=1, where=batch.action[:, None] == jnp.arange(q.shape[1]))
    value = real_mean(jnp.max(q, axis=1), batch.weight)
    return rlax.l2_loss(batch.value_target - chosen), Report({"value": value})


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = q_lambda_loss,
    network: Callable[[Tree], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """PQN for Discrete actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `q_lambda_loss`. It may call `net.q`.
        network: a haiku function from N observations to [N, actions] values.
        optimiser: replaces the one that the config describes.
    """
    task.require_actions(spaces.Discrete)
    network = networks.for_policy(task.observation_space, network)

    def default(obs: Tree) -> Array:
        return networks.head(
            networks.body(config, task.observation_space, obs), int(task.action_space.n), 0.5
        )

    def q_network(obs: Tree, training: bool) -> Array:
        return q_learning.action_values(task, obs, nets.with_mode(network or default, training)(obs))

    trainer = Trainer(
        nets={"q": nets.Network(q_network, task.observation)},
        objectives={"q": Objective(loss, trains={"q": optimiser or optimisers.from_config(config)})},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        q = trainer.bind(params, net_key).q(obs)
        return q_learning.epsilon_greedy(config, q, context, key), carry, ()

    def update(state: Any, batches: Mapping[str, Chunk], context: Context, key: Array) -> tuple[Any, Report]:
        chunk, (net_key, key) = batches["experience"], jax.random.split(key)
        q = networks.over_time(trainer.bind(state.nets, net_key, context).q, chunk.obs)
        scaled = chunk._replace(reward=config.reward_scale * chunk.reward)
        steps = Steps(
            obs=jax.tree.map(lambda leaf: leaf[:, :-1], chunk.obs),
            action=chunk.action,
            value_target=q_lambda_returns(scaled, q, config.discount, config.q_lambda),
            weight=chunk.weight,
        )
        return trainer.epochs(
            state, networks.flat(steps), context, key, epochs=config.epochs, minibatch=config.minibatch
        )

    return Agent(
        sources={"experience": Queue(length=config.length, batch=config.rollouts)},
        policy=Policy(act, inspect=trainer.declare(q_values=lambda net, obs, carry: net.q(obs))),
        init=trainer.init,
        update=update,
        publish=lambda state: state.nets,
    )
