"""Bootstrapped DQN with random priors: deep exploration by following one ensemble member per episode.

Osband et al. 2016 (arXiv 1602.04621) and 2018 (1806.03335).
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import networks, optimisers, q_learning
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.maths import rlax
from repertory.core.nets import Network, with_mode
from repertory.core.returns import n_step
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target, Trainer

__all__ = ["Config", "ensemble_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.ReplayConfig, common.OptimiserConfig, common.NetworkConfig):
    """Bootstrapped DQN's settings."""

    discount: common.Discount = 0.99
    members: Annotated[int, about("number of Q-networks in the ensemble", ge=1, le=1_000)] = 10
    prior_scale: Annotated[float, about("weight of each member's fixed random prior", ge=0)] = 5.0
    keep: Annotated[
        float, about("bootstrap mask: probability that a member learns from a step", gt=0, le=1)
    ] = 0.8
    reward_noise: Annotated[float, about("standard deviation of each member's reward noise", ge=0)] = 0.0
    target_every: common.TargetEvery = 10
    hidden: common.Hidden = (50, 50)
    batch: common.Batch = 64
    warmup: common.Warmup = 200
    replay_ratio: common.ReplayRatio = 0.5
    pack: common.Pack = 4


def _ensemble(function: Callable[[Tree], Array], count: int, obs: Tree) -> Array:
    """[N, count, actions] values from `count` copies of a haiku function, run together under vmap."""
    member, key = hk.transform_with_state(function), hk.maybe_next_rng_key()
    keys = None if key is None else jax.random.split(key, count)
    init, updater = hk.lift_with_state(jax.vmap(member.init, in_axes=(0, None)), name="members")
    q, state = jax.vmap(member.apply, in_axes=(0, 0, 0, None))(*init(keys, obs), keys, obs)
    updater.update(state)
    return q.swapaxes(0, 1)


def _values(config: Config, learned: Any, net: Any, obs: Tree) -> Array:
    """[B, members, actions] values, with the prior added. The online and target networks share one prior."""
    return learned.q(obs) + config.prior_scale * net.prior(obs)


def ensemble_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """Each member's squared Q-learning error against its own target, on the steps that its mask keeps."""
    step = n_step(batch, config.discount)
    q_tm1, q_t = _values(config, net, net, step.obs), _values(config, target, net, step.next_obs)
    reward = step.reward[:, None] + config.reward_noise * batch.extras["noise"][:, 0]
    each_member = jax.vmap(rlax.q_learning, in_axes=(0, None, 0, None, 0))
    error = jax.vmap(each_member)(q_tm1, step.action, reward, step.discount, q_t)
    loss = jnp.mean(batch.extras["keep"][:, 0] * error**2, axis=1)
    return loss, Report({"value": jnp.max(q_tm1, axis=2)}, jnp.mean(jnp.abs(error), axis=1))


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = ensemble_loss,
    network: Callable[[Tree], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """Bootstrapped DQN for Discrete actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `ensemble_loss`. It may call `net.q`, `target.q` and `net.prior`.
        network: a haiku function from N observations to [N, actions] values, for one member. The priors
            keep the default shape.
        optimiser: replaces the one that the config describes. The priors are never trained.
    """
    task.require_actions(spaces.Discrete)
    network = networks.for_policy(task.observation_space, network)
    if network and config.members > 1:
        Network(network, task.observation).require_random_weights("An ensemble's members must start apart.")

    def default(obs: Tree) -> Array:
        return networks.head(networks.body(config, task.observation_space, obs), int(task.action_space.n))

    def q_network(obs: Tree, training: bool) -> Array:
        member = with_mode(network or default, training)
        return q_learning.action_values(task, obs, _ensemble(member, config.members, obs), copies=True)

    trainer = Trainer(
        nets={
            "q": Network(q_network, task.observation),
            "prior": Network(lambda obs: _ensemble(default, config.members, obs), task.observation),
        },
        objectives={"q": Objective(loss, trains={"q": optimiser or optimisers.from_config(config)})},
        targets={"q": Target(every=config.target_every)},
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, keep_key, noise_key = jax.random.split(key, 3)
        net = trainer.bind(params, net_key)
        q = _values(config, net, net, obs)
        chosen = jnp.mean(q, axis=1) if context.greedy else q[jnp.arange(len(q)), carry]
        # The bootstrap mask is drawn once and stored with the step, so each member has its own dataset.
        keep = jax.random.bernoulli(keep_key, config.keep, q.shape[:2])
        return (
            jnp.argmax(chosen, axis=1),
            carry,
            {"keep": keep, "noise": jax.random.normal(noise_key, q.shape[:2])},
        )

    inspect = trainer.declare(q_values=lambda net, obs, carry: _values(config, net, net, obs).mean(axis=1))
    return Agent(
        sources={"experience": config.replay()},
        policy=Policy(
            act, lambda count, key: jax.random.randint(key, (count,), 0, config.members), inspect=inspect
        ),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=lambda state: state.nets,
    )
