"""What GAIL and AIRL share: a discriminator of the expert's steps from the agent's, which gives the reward.

The expert is labelled 1. The environment's reward is overwritten before the wrapped agent sees its batch.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import networks
from repertory.core.agent import Agent, Context, Report, datasets, main_source
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.nets import Network
from repertory.core.normalise import Moments
from repertory.core.returns import real_mean
from repertory.core.sources import RUNNING_RETURN, Dataset, Queue
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Trainer

__all__ = [
    "REWARDS",
    "AdversarialConfig",
    "Pair",
    "RewardForm",
    "Steps",
    "discriminator_loss",
    "imitate",
    "scalar",
]

REWARDS = {
    "positive": jax.nn.softplus,
    "negative": lambda logit: -jax.nn.softplus(-logit),
    "logit": lambda logit: logit,
    "fairl": lambda logit: -logit * jnp.exp(logit),
}
"""For each `RewardForm`, the function that turns the discriminator's logit into a reward."""
RewardForm = Annotated[
    Literal["positive", "negative", "logit", "fairl"],
    about("reward for logit x: positive softplus(x), negative -softplus(-x), logit x, fairl -x exp(x)"),
]
"""The type of the setting that chooses one of `REWARDS`."""
_SOURCE = "demonstrations"
_LARGEST_LOGIT = 10.0
_TERMINATION_RATE_DECAY = 0.99


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarialConfig:
    """The settings of an adversarial imitation add-on. They are listed beside the wrapped agent's own."""

    reads_dataset = True

    reward_form: RewardForm = "positive"
    discriminator_hidden: common.Hidden = (64, 64)
    discriminator_learning_rate: common.LearningRate = 1e-3
    discriminator_batch: Annotated[
        int, about("steps from each of the expert and the agent in a discriminator batch", ge=1, le=1_000_000)
    ] = 128
    discriminator_steps: Annotated[
        int | None,
        about(
            "discriminator gradient steps per update; none is 1, or one pass over an on-policy batch",
            ge=1,
            le=100_000,
        ),
    ] = None
    gradient_penalty: Annotated[float, about("weight of the discriminator's gradient penalty", ge=0)] = 0.1
    spectral_norm: Annotated[bool, about("spectrally normalise the discriminator's hidden layers")] = False
    absorbing: Annotated[bool, about("treat a termination as an absorbing state, as in DAC")] = True


class Steps(NamedTuple):
    """A discriminator's input: N steps, as flat float features with standardised observations.

    `log_prob` is the action's log-probability under the agent's current policy. It is zero if the policy has
    no density.
    """

    obs: Array
    action: Array
    next_obs: Array
    terminal: Array
    log_prob: Array


class Pair(NamedTuple):
    """The batch that a discriminator's loss receives: equal numbers of the expert's and the agent's steps."""

    expert: Steps
    agent: Steps


class _State(NamedTuple):
    """`inputs` holds the observations' moments, and `endings` the expert's and agent's termination rates."""

    inner: Tree
    discriminator: Tree
    inputs: Moments
    endings: Array


class _Layer(hk.Module):
    """A ReLU layer with optional spectral normalisation. Checkpoints use its name as a key."""

    def __call__(self, x: Array, width: int, spectral: bool, training: bool) -> Array:
        w = hk.get_parameter("w", (x.shape[1], width), init=hk.initializers.VarianceScaling())
        if spectral:
            w = hk.SpectralNorm()(w, update_stats=training)
        return jax.nn.relu(x @ w + hk.get_parameter("b", (width,), init=jnp.zeros))


def scalar(config: AdversarialConfig, x: Array, training: bool) -> Array:
    """An MLP with the discriminator's settings, as a haiku function from [N, F] features to [N] numbers."""
    for width in config.discriminator_hidden:
        x = _Layer()(x, width, config.spectral_norm, training)
    return networks.head(x, 1)[:, 0]


def discriminator_loss(config: Any, net: Any, target: Any, batch: Pair, key: Array) -> tuple[Array, Report]:
    """softplus(-expert's logit) + softplus(agent's logit) + gradient_penalty (|gradient| - 1)^2.

    The gradient is the logit's, with respect to an input interpolated between the expert's and the agent's.
    """
    expert, agent = jnp.split(net.discriminator(jax.tree.map(lambda *both: jnp.concatenate(both), *batch)), 2)
    loss = jax.nn.softplus(-expert) + jax.nn.softplus(agent)
    if config.gradient_penalty:
        share = jax.random.uniform(key, (len(loss), 1))
        blend = jax.tree.map(
            lambda ours, theirs: ours + share * (theirs - ours), batch.agent[:3], batch.expert[:3]
        )

        def total(inputs: Tree) -> Array:
            return jnp.sum(net.discriminator(Steps._make([*inputs, *batch.agent[3:]]), training=False))

        gradients = jax.grad(total)(blend)
        gradient_norm = jnp.sqrt(sum(jnp.sum(gradient**2, axis=1) for gradient in gradients) + 1e-12)
        loss += config.gradient_penalty * (gradient_norm - 1) ** 2
    return loss, Report({"accuracy": (1.0 * (expert > 0) + (agent < 0)) / 2})


def _steps(task: Task, agent: Agent, params: Tree, chunk: Chunk) -> Steps:
    """Flattens a chunk into [B x T] discriminator inputs.

    The expert's and the agent's steps are prepared alike, with actions clipped as the environment received
    them.
    """
    space = task.action_space
    if isinstance(space, spaces.Box):
        chunk = chunk._replace(action=jnp.clip(chunk.action, space.low, space.high))
    x = networks.over_time(lambda obs: networks.features(task.observation_space, obs, "flat"), chunk.obs)
    action = networks.over_time(lambda action: networks.features(space, action, "flat"), chunk.action)
    log_prob = agent.policy.log_prob(params, chunk) if agent.policy.log_prob else jnp.zeros_like(chunk.reward)
    floor = -_LARGEST_LOGIT * max(1, task.action.size)
    steps = Steps(x[:, :-1], action, x[:, 1:], 1.0 * chunk.terminal, jnp.maximum(log_prob, floor))
    return networks.flat(steps)


def _rewards(config: AdversarialConfig, logits: Array, endings: Array) -> Array:
    """Turns logits into rewards, measured relative to the reward of the absorbing state.

    As in DAC (Kostrikov et al. 2019, arXiv 1809.02925), a termination enters an absorbing state. That state's
    logit is the log ratio of the expert's termination rate to the agent's. Agents value a termination at
    zero, so the absorbing state's reward is subtracted from every reward. Otherwise the sign of the reward
    would decide whether the agent ends its episodes, whatever the expert does.
    """

    def reward(logit: Array) -> Array:
        return REWARDS[config.reward_form](jnp.clip(logit, -_LARGEST_LOGIT, _LARGEST_LOGIT))

    return reward(logits) - config.absorbing * reward(jnp.log((endings[0] + 1e-6) / (endings[1] + 1e-6)))


def imitate(
    agent: Agent,
    task: Task,
    config: AdversarialConfig,
    discriminator: Callable[..., Array],
    loss: Loss,
    optimiser: optax.GradientTransformation | None,
) -> Agent:
    """Wraps an agent so that its rewards come from a discriminator, which is trained in the same update.

    Args:
        agent: any agent that gathers its own experience.
        task: the environment's spaces.
        config: the settings.
        discriminator: a haiku function from `Steps` to [N] logits.
        loss: the discriminator's loss, which receives a `Pair`.
        optimiser: the discriminator's optimiser. None means Adam.
    """
    name, source = main_source(agent)
    if isinstance(source, Dataset) or any(each.rewards for each in datasets(agent).values()):
        raise UsageError(
            "Adversarial imitation needs an agent that gathers its own experience. "
            "It cannot replace the rewards that an agent reads from a dataset."
        )
    if _SOURCE in agent.sources:
        raise UsageError(f"Adversarial imitation adds the source {_SOURCE!r}, which this agent has already.")
    size = config.discriminator_batch
    steps_per_pass = max(1, source.batch * source.length // size) if isinstance(source, Queue) else 1
    count = config.discriminator_steps or steps_per_pass
    obs, action = (
        np.zeros(
            jax.eval_shape(lambda x, space=space: networks.features(space, x, "flat"), blank).shape,
            np.float32,
        )
        for space, blank in ((task.observation_space, task.observation), (task.action_space, task.action))
    )
    optimiser = optimiser or optax.adam(config.discriminator_learning_rate)
    trainer = Trainer(
        nets={"discriminator": Network(discriminator, Steps(obs, action, obs, obs[:, 0], obs[:, 0]))},
        objectives={"discriminator": Objective(loss, {"discriminator": optimiser})},
        config=config,
    )

    def init(key: Array) -> _State:
        inner_key, key = jax.random.split(key)
        return _State(agent.init(inner_key), trainer.init(key), Moments.start(obs.shape[1:]), jnp.zeros(2))

    def update(
        state: _State, batches: Mapping[str, Chunk], context: Context, key: Array
    ) -> tuple[_State, Report]:
        others, (inner_key, pick_key, key, reward_key) = dict(batches), jax.random.split(key, 4)
        chunk, params = batches[name], agent.publish(state.inner)
        expert, own = (_steps(task, agent, params, each) for each in (others.pop(_SOURCE), chunk))
        real = 1.0 * (chunk.weight > 0).ravel()
        picks = jax.random.choice(
            pick_key, len(real), (count * size,), p=(real + 1e-9) / jnp.sum(real + 1e-9)
        )
        both = jnp.stack([expert.obs, own.obs[picks]])
        inputs = state.inputs.add(both, jnp.ones(both.shape[:2], bool))
        expert, own = (
            each._replace(
                obs=inputs.scale(each.obs - inputs.mean), next_obs=inputs.scale(each.next_obs - inputs.mean)
            )
            for each in (expert, own)
        )
        pair = Pair(expert, jax.tree.map(lambda leaf: leaf[picks], own))
        rates = jnp.stack([jnp.mean(each.terminal) for each in pair])
        endings = rates + _TERMINATION_RATE_DECAY**count * (state.endings - rates)
        learned, metrics = jax.lax.scan(
            lambda state, step: trainer.step(state, step[0], context, step[1]),
            state.discriminator,
            (
                jax.tree.map(lambda leaf: leaf.reshape(count, size, *leaf.shape[1:]), pair),
                jax.random.split(key, count),
            ),
        )
        # Rewards come from the discriminator as it was before this update, so that no step is scored by a
        # discriminator that has just been fitted to it.
        logits = trainer.bind(state.discriminator.nets, reward_key, context).discriminator(own)
        reward = (_rewards(config, logits, endings) * real).reshape(chunk.reward.shape)
        rewarded = chunk._replace(reward=reward)
        # The actors have computed any running return from the true reward.
        if getattr(source, "running_return", None) is not None:
            rewarded = rewarded._replace(extras={**chunk.extras, RUNNING_RETURN: reward})
        inner, report = agent.update(state.inner, {**others, name: rewarded}, context, inner_key)
        logged = {
            **jax.tree.map(jnp.mean, metrics.metrics),
            "discriminator/reward": real_mean(reward, chunk.weight),
        }
        return _State(inner, learned, inputs, endings), Report({**report.metrics, **logged}, report.error)

    return dataclasses.replace(
        agent,
        sources={**agent.sources, _SOURCE: Dataset(batch=count * size, terminals=config.absorbing)},
        init=init,
        update=update,
        publish=lambda state: agent.publish(state.inner),
    )
