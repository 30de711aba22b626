"""Proximal policy optimisation, for discrete and continuous actions.

Schulman et al. 2017 (arXiv 1707.06347).
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from repertory.core import config as common
from repertory.core import networks, optimisers
from repertory.core.actor_critic import ActorCritic, ActorCriticConfig, FeedForward
from repertory.core.agent import Agent, Context, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.maths import rlax
from repertory.core.returns import gae, real_mean, standardise
from repertory.core.sources import Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, parts_of

__all__ = ["Config", "Steps", "clipped_loss", "make_agent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ActorCriticConfig):
    """PPO's settings."""

    rollouts: common.Rollouts = 8
    length: common.Length = 256
    learning_rate: common.LearningRate = 3e-4
    minibatch: Annotated[int, about("environment steps in each minibatch", ge=1)] = 128
    sequence: Annotated[int, about("with memory: length of a minibatch's sequences", ge=1)] = 16
    epochs: Annotated[int, about("passes over each batch of rollouts", ge=1, le=10_000)] = 10
    gae_lambda: common.GaeLambda = 0.95
    clip: Annotated[float, about("clip range of the probability ratio around 1", gt=0)] = 0.2
    anneal_clip: Annotated[bool, about("decay the clip range to zero over the run")] = False
    target_kl: Annotated[
        float | None,
        about("epochs stop at 1.5 times this KL; or the adaptive schedule's aim, where none is 0.01", gt=0),
    ] = None
    value_weight: common.ValueWeight = 0.5
    entropy_weight: common.EntropyWeight = None
    normalise_advantages: Annotated[bool, about("standardise the advantages of each batch")] = True


class Steps(NamedTuple):
    """The batch that PPO's loss receives: [B, T] steps, and a [B] carry.

    The log-probabilities, advantages and value targets are computed before the epochs, and stay fixed. T is
    `sequence` for a network with memory, and otherwise 1. `info` is the Chunk's.
    """

    obs: Tree
    first: Array
    action: Array
    log_prob: Array
    advantage: Array
    value_target: Array
    clip: Array
    weight: Array
    carry: Tree
    info: Mapping[str, Array] = {}


def clipped_loss(config: Config, net: Any, target: Any, batch: Steps, key: Array) -> tuple[Array, Report]:
    """-min(ratio A, clip(ratio) A) + value_weight (V - R)^2 - entropy_weight H."""
    outputs = net.actor_critic(batch.obs, batch.first, batch.carry)
    log_ratio, entropy = outputs.log_prob(batch.action) - batch.log_prob, outputs.entropy()
    chex.assert_equal_shape([log_ratio, outputs.values, batch.advantage])
    ratio = jnp.exp(log_ratio)
    each_step = jax.vmap(jax.vmap(rlax.clipped_surrogate_pg_loss))
    surrogate = each_step(ratio[..., None], batch.advantage[..., None], batch.clip)
    value_loss = (outputs.values - batch.value_target) ** 2
    metrics = {
        "kl": ratio - 1 - log_ratio,
        "clipped": jnp.abs(ratio - 1) > batch.clip,
        "entropy": entropy,
        "value": outputs.values,
        "value_loss": value_loss,
    }
    means = {name: real_mean(values, batch.weight) for name, values in metrics.items()}
    bonus = (config.entropy_weight or 0) * entropy
    return surrogate + config.value_weight * value_loss - bonus, Report(means)


def _prepare_steps(config: Config, net: Any, chunk: Chunk, context: Context, length: int) -> Steps:
    """Computes the round's advantages, and cuts its rollouts into sequences of `length` steps."""
    values = net.actor_critic(chunk.obs, chunk.first, chunk.carry).values
    advantage = gae(chunk, values, config.discount, config.gae_lambda)
    steps = Steps(
        obs=jax.tree.map(lambda leaf: leaf[:, :-1], chunk.obs),
        first=chunk.first[:, :-1],
        action=chunk.action,
        log_prob=chunk.extras["log_prob"],
        advantage=standardise(advantage, chunk.weight) if config.normalise_advantages else advantage,
        value_target=advantage + values[:, :-1],
        clip=jnp.full_like(advantage, config.clip * (1 - context.progress if config.anneal_clip else 1)),
        weight=chunk.weight,
        carry=(),
        info=chunk.info,
    )
    # [sequences in a rollout, rollouts, length, ...]
    steps = jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf), -1, length, *leaf.shape[2:]).swapaxes(0, 1), steps
    )
    carries = chunk.carry
    # The parameters are still the actors', so unrolling recovers the carry at the start of each sequence.
    if config.memory:
        _, carries = jax.lax.scan(
            lambda carry, part: (net.actor_critic(part.obs, part.first, carry).carry, carry),
            chunk.carry,
            steps,
        )
    return networks.flat(steps._replace(carry=carries))


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    loss: Loss = clipped_loss,
    network: FeedForward | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """PPO for every action space.

    Args:
        task: the environment's spaces.
        config: the settings.
        loss: replaces `clipped_loss`. It may call `net.actor_critic(obs, first, carry)`, and
            reports `kl` for `target_kl`.
        network: a haiku function from N observations to a distrax distribution and [N] values.
        optimiser: replaces the one that the config describes.
    """
    length = config.sequence if config.memory else 1
    limit = None if config.schedule == "adaptive" else config.target_kl
    if config.length % length:
        raise UsageError(f"agent.length ({config.length}) must be a multiple of agent.sequence ({length}).")
    trains = {"actor_critic": optimiser or optimisers.from_config(config, eps=1e-5)}
    model = ActorCritic(task, config, network, {"actor_critic": Objective(loss, trains)})

    def update(state: Any, chunk: Chunk, context: Context, key: Array) -> tuple[Any, Report]:
        net_key, key = jax.random.split(key)
        state, report = model.trainer.epochs(
            state,
            _prepare_steps(config, model.trainer.bind(state.nets, net_key, context), chunk, context, length),
            context,
            key,
            epochs=config.epochs,
            minibatch=max(1, config.minibatch // length),
            stop=None if limit is None else lambda metrics: metrics["actor_critic/kl"] > 1.5 * limit,
        )
        rates = (each._asdict() for each in parts_of(state, optimisers.AdaptiveRate))
        return state, Report({**report.metrics, **next(rates, {})})

    return model.agent(Queue(length=config.length, batch=config.rollouts), update)
