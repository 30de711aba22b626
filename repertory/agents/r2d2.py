"""Recurrent replay distributed DQN: stored memory, burn-in, sequence priorities and value rescaling.

Kapturowski et al. 2019.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import memory, networks, optimisers, q_learning
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.maths import rlax
from repertory.core.nets import Network, with_mode
from repertory.core.returns import n_step_returns, real_mean
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target, Trainer

__all__ = ["Config", "make_agent", "sequence_loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(
    q_learning.EpsilonConfig,
    common.MemoryConfig,
    common.ReplayConfig,
    common.OptimiserConfig,
    common.NetworkConfig,
):
    """R2D2's settings."""

    discount: common.Discount = 0.99
    burn_in: Annotated[
        int, about("burn-in: initial steps that only warm up the recurrent state", ge=0, le=100_000)
    ] = 4
    sequence: Annotated[int, about("steps after the burn-in that the loss covers", ge=1, le=100_000)] = 12
    rescale: Annotated[bool, about("rescale values by a signed square root")] = True
    dueling: q_learning.Dueling = True
    target_every: common.TargetEvery = 50
    memory: common.MemoryKind = "lstm"
    hidden: common.Hidden = (64,)
    layer_norm: common.LayerNorm = True
    batch: common.Batch = 32
    replay_ratio: common.ReplayRatio = 0.05
    pack: common.Pack = 2
    n_step: common.NStep = 5
    prioritised: common.Prioritised = True
    schedule: common.Schedule = "linear"
    max_grad_norm: common.MaxGradNorm = 10.0


def _rescaling(config: Config) -> Any:
    return rlax.SIGNED_HYPERBOLIC_PAIR if config.rescale else rlax.IDENTITY_PAIR


def _unroll(q: Any, batch: Chunk, burn_in: int) -> Array:
    """Q-values at the observations after the burn-in. No gradient flows through the burn-in."""
    early, late = (
        jax.tree.map(lambda leaf, part=part: leaf[:, part], (batch.obs, batch.first))
        for part in (slice(burn_in), slice(burn_in, None))
    )
    carry = jax.lax.stop_gradient(q(*early, batch.carry)[1]) if burn_in else batch.carry
    return q(*late, carry)[0]


def sequence_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """(h(n-step return from h^-1(Q_target(s', argmax Q))) - Q(s, a))^2 / 2, after the burn-in."""
    h, skip = _rescaling(config), config.burn_in
    q, q_target = _unroll(net.q, batch, skip), _unroll(target.q, batch, skip)
    late = jax.tree.map(lambda leaf: leaf[:, skip:], batch._replace(carry=()))
    values = h.apply_inv(rlax.batched_index(q_target, jnp.argmax(q, axis=2)))
    targets = h.apply(n_step_returns(late, values, config.discount, config.n_step))
    error = jnp.pad(targets - rlax.batched_index(q[:, :-1], late.action), ((0, 0), (skip, 0)))
    return rlax.l2_loss(error), Report({"value": real_mean(values[:, :-1], late.weight)}, error)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = sequence_loss,
    body: Callable[[Tree], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """R2D2 for Discrete actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `sequence_loss`. It may call `q(obs, first, carry) -> (values, carry)` of [B, T]
            observations, on `net` and on `target`.
        body: a haiku function from N observations to the [N, F] features that the memory reads.
        optimiser: replaces the one that the config describes.
    """
    task.require_actions(spaces.Discrete)
    core, actions = memory.from_config(config), int(task.action_space.n)
    space = task.observation_space
    body = networks.for_policy(space, body) or (lambda obs: networks.body(config, space, obs))

    def head(x: Array, obs: Tree) -> Array:
        x = networks.mlp(x, config.hidden[-1:], config.activation, config.layer_norm)
        return networks.forbid(task, obs, q_learning.q_head(x, actions, config.dueling)[:, 0])

    def q_network(obs: Tree, first: Array, carry: Tree, training: bool) -> tuple[Array, Tree]:
        x, carry = core.unroll(networks.over_time(with_mode(body, training), obs), first, carry)
        return networks.over_time(head, x, obs), carry

    trainer = Trainer(
        nets={"q": Network(q_network, *memory.example(task, core.start))},
        objectives={"q": Objective(loss, trains={"q": optimiser or optimisers.from_config(config)})},
        targets={"q": Target(every=config.target_every)},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        q, carry = trainer.bind(params, net_key).q(*memory.one_step(obs), carry)
        return q_learning.epsilon_greedy(config, q[:, 0], context, key), carry, ()

    def q_values(net: Any, obs: Tree, carry: Tree) -> Array:
        return _rescaling(config).apply_inv(net.q(*memory.one_step(obs), carry)[0][:, 0])

    return Agent(
        sources={
            "experience": config.replay(length=config.burn_in + config.sequence, stride=config.sequence)
        },
        policy=Policy(act, lambda count, key: core.start(count), inspect=trainer.declare(q_values=q_values)),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=lambda state: state.nets,
    )
