"""FlashSAC: soft actor-critic with batch-normalised residual networks and categorical critics.

arXiv 2604.04539. Weights are kept at unit norm, and rewards are scaled so that values fit the critics' atoms.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import networks, normalise, optimisers, unit_norm
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.maths import distrax
from repertory.core.nets import Network, with_mode
from repertory.core.networks import squashed
from repertory.core.returns import first_obs, n_step, two_hot
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target, Trainer

__all__ = ["Config", "actor_loss", "alpha_loss", "atoms", "critic_loss", "make_agent"]

_LARGEST_VALUE = 5.0
# A run stores only its size's name, so other numbers need a new name.
_SIZES = {
    "small": {"critic_width": 64, "actor_width": 64, "blocks": 2, "batch": 256},
    "medium": {"critic_width": 128, "actor_width": 96, "blocks": 1, "batch": 256},
    "paper": {"critic_width": 256, "actor_width": 128, "blocks": 2, "batch": 512},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.ReplayConfig, common.OptimiserConfig):
    """FlashSAC's settings."""

    size: Annotated[
        Literal["small", "medium", "paper"], about("sets the widths, blocks and batch; paper needs a GPU")
    ] = "medium"
    critic_width: Annotated[
        int | None, about("the critics' width; none takes it from size", ge=1, le=65_536)
    ] = None
    actor_width: Annotated[
        int | None, about("the actor's width; none takes it from size", ge=1, le=65_536)
    ] = None
    batch: Annotated[int | None, about("batch size; none takes it from size", ge=2, le=1_000_000)] = None  # type: ignore[assignment]
    blocks: Annotated[
        int | None, about("residual blocks in each network; none takes it from size", ge=0, le=256)
    ] = None
    encoder: common.Encoder = "auto"
    atoms: Annotated[int, about("number of atoms in each categorical critic", ge=2, le=10_000)] = 101
    discount: common.Discount = 0.99
    alpha: Annotated[float, about("initial temperature: the weight of the entropy", gt=0)] = 0.01
    target_std: Annotated[float, about("target entropy, as a Gaussian's standard deviation", gt=0)] = 0.15
    actor_every: common.ActorEvery = 2
    longest_hold: Annotated[int, about("most steps that exploration noise is held", ge=1, le=10_000)] = 16
    target_rate: common.TargetRate = 0.02
    pack: common.Pack = 1
    warmup: common.Warmup = 5_000
    learning_rate: common.LearningRate = 6e-4
    schedule: common.Schedule = "cosine"


def atoms(config: Config) -> Array:
    """The support of the categorical critics, in units of the scaled reward."""
    return jnp.linspace(-_LARGEST_VALUE, _LARGEST_VALUE, config.atoms)


def _stack(now: Tree, following: Tree) -> Tree:
    """Batch norm must see present and next steps in one batch, or it would treat them differently."""
    return jax.tree.map(lambda *both: jnp.concatenate(both), now, following)


def critic_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """Cross-entropy to r + discount * (Z(s', a') - alpha log pi(a'|s')), from the lower target critic."""
    step, z, count = n_step(batch, config.discount), atoms(config), len(batch.reward)
    a_t, log_pi_t = squashed(net.actor(step.next_obs)).sample_and_log_prob(seed=key)
    both = _stack((step.obs, step.action), (step.next_obs, a_t))
    log_p_tm1 = jax.nn.log_softmax(net.critic(*both)[:count])
    p_t = jax.nn.softmax(target.critic(*both, training=True)[count:])
    p_t = p_t[jnp.arange(count), jnp.argmin(p_t @ z, axis=1)]
    moved = step.reward[:, None] + step.discount[:, None] * (z - jnp.exp(net.log_alpha()) * log_pi_t[:, None])
    wanted = jax.lax.stop_gradient(two_hot(moved, p_t, z))
    q_tm1 = jnp.exp(log_p_tm1) @ z
    error = jnp.mean(jnp.abs((wanted @ z)[:, None] - q_tm1), axis=1)
    return -jnp.sum(wanted[:, None] * log_p_tm1, axis=(1, 2)), Report({"value": q_tm1}, error)


def actor_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """alpha log pi(a|s) - min Q(s, a), with gradients through the sampled action."""
    step, count = n_step(batch, config.discount), len(batch.reward)
    action, log_pi = squashed(net.actor(_stack(step.obs, step.next_obs))).sample_and_log_prob(seed=key)
    q = jnp.min(jax.nn.softmax(net.critic(step.obs, action[:count])) @ atoms(config), axis=1)
    return jnp.exp(net.log_alpha()) * log_pi[:count] - q, Report({"entropy": -log_pi[:count]})


def alpha_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """alpha * (entropy - its target), which raises alpha while the entropy is too low."""
    action, log_pi = squashed(net.actor(first_obs(batch))).sample_and_log_prob(seed=key)
    wanted = action.shape[1] / 2 * math.log(2 * math.pi * math.e * config.target_std**2)
    alpha = jnp.exp(net.log_alpha())
    return alpha * (-log_pi - wanted), Report({"value": alpha})


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    critic_loss: Loss = critic_loss,
    actor_loss: Loss = actor_loss,
    alpha_loss: Loss = alpha_loss,
    actor: Callable[..., Any] | None = None,
    critic: Callable[..., Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
    alpha_optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """FlashSAC for bounded Box actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        critic_loss: replaces the function of that name. Losses may call `net.actor`, `net.critic`,
            `net.log_alpha` and `target.critic`. Their rewards are already scaled.
        actor_loss: replaces the function of that name.
        alpha_loss: replaces the function of that name.
        actor: a haiku function from N observations to a distrax Gaussian over actions before the tanh.
        critic: a haiku function from N observations and actions to [N, critics, atoms] logits.
        optimiser: replaces the one that the config describes, for the actor, the critic and also alpha.
            After each of its steps, the layers from `unit_norm` are still rescaled.
        alpha_optimiser: trains alpha, in place of `optimiser`.
    """
    task.require_actions(spaces.Box, bounded=True)
    given = {name: getattr(config, name) for name in _SIZES[config.size]}
    sizes: Any = _SIZES[config.size] | {name: value for name, value in given.items() if value is not None}
    config, action_size = dataclasses.replace(config, **sizes), task.action_space.shape[0]
    space = task.observation_space
    actor, critic = networks.for_policy(space, actor), networks.for_critic(space, critic)

    def default_actor(obs: Tree, training: bool) -> Any:
        x = networks.features(space, obs, config.encoder)
        x = unit_norm.residual_body(x, sizes["actor_width"], sizes["blocks"], training)
        mean, raw = jnp.split(unit_norm.linear(x, 2 * action_size, with_bias=True), 2, axis=1)
        return distrax.Independent(distrax.Normal(mean, jnp.exp(6 * jnp.tanh(raw) - 4)), 1)

    def default_critic(obs: Tree, action: Array, training: bool) -> Array:
        x = jnp.concatenate([networks.critic_features(space, obs, config.encoder), action], axis=1)
        bodies = [unit_norm.residual_body(x, sizes["critic_width"], sizes["blocks"], training) for _ in "12"]
        return jnp.stack([unit_norm.linear(each, config.atoms, with_bias=True) for each in bodies], axis=1)

    def critic_in_mode(obs: Tree, action: Array, training: bool) -> Array:
        return with_mode(critic or default_critic, training)(obs, action)

    def log_alpha() -> Array:
        return hk.get_parameter("log_alpha", (), init=hk.initializers.Constant(math.log(config.alpha)))

    # The schedule ends at half the learning rate. Alpha uses Adam, as in `sac`.
    adam = optimisers.from_config(dataclasses.replace(config, optimiser="adam"), final_share=0.5)
    alpha_optimiser = alpha_optimiser or optimiser or adam
    optimiser = unit_norm.rescaling(optimiser or optimisers.from_config(config, final_share=0.5))
    trainer = Trainer(
        nets={
            "actor": Network(actor or default_actor, task.observation),
            "critic": Network(critic_in_mode, task.observation, task.action),
            "log_alpha": Network(log_alpha),
        },
        objectives={
            "actor": Objective(actor_loss, trains={"actor": optimiser}, every=config.actor_every),
            "alpha": Objective(alpha_loss, trains={"log_alpha": alpha_optimiser}, every=config.actor_every),
            "critic": Objective(critic_loss, trains={"critic": optimiser}),
        },
        targets={"critic": Target(rate=config.target_rate)},
        config=config,
    )

    def reset(count: int, key: Array) -> Tree:
        return jnp.zeros((count, action_size)), jnp.zeros(count, jnp.int32)

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        """Holds the Gaussian's noise for k steps, with a probability in proportion to 1 / k^2."""
        net_key, noise_key, hold_key, warmup_key = jax.random.split(key, 4)
        gaussian, (noise, steps_left) = trainer.bind(params, net_key).actor(obs), carry
        if context.greedy:
            return jnp.tanh(gaussian.mode()), carry, ()
        logits = -2 * np.log(np.arange(1, config.longest_hold + 1, dtype=np.float32))
        more_steps = jax.random.categorical(hold_key, logits, shape=steps_left.shape).astype(jnp.int32)
        noise = jnp.where(steps_left[:, None] > 0, noise, jax.random.normal(noise_key, noise.shape))
        carry = noise, jnp.where(steps_left > 0, steps_left - 1, more_steps)
        action = jnp.tanh(gaussian.mean() + gaussian.stddev() * noise)
        uniform = jax.random.uniform(warmup_key, action.shape, minval=-1, maxval=1)
        return jnp.where(context.steps < config.warmup, uniform, action), carry, ()

    def mean_value(net: Any, obs: Tree, action: Array) -> Array:
        return jnp.mean(jax.nn.softmax(net.critic(obs, action)) @ atoms(config), axis=1)

    agent = Agent(
        sources={"experience": config.replay()},
        policy=Policy(act, reset, carry_is_noise=True, inspect=trainer.declare(critic=mean_value)),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=lambda state: {"actor": state.nets["actor"]},
    )
    return normalise.bound_values(agent, config.discount, _LARGEST_VALUE)
