"""Maximum a posteriori policy optimisation, with separate trust regions for the mean and the scale.

Abdolmaleki et al. 2018 (arXiv 1806.06920 and 1812.02256).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces

from repertory.core import config as common
from repertory.core import networks, optimisers
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import about
from repertory.core.maths import distrax
from repertory.core.nets import Network
from repertory.core.returns import first_obs, n_step, regress
from repertory.core.task import Task
from repertory.core.trainer import Loss, Objective, Target, Trainer

__all__ = ["Config", "actor_loss", "critic_loss", "make_agent"]

_MIN_LOG_DUAL, _MAX_DUAL_GRADIENT = -10.0, 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.ReplayConfig, common.OptimiserConfig, common.NetworkConfig):
    """MPO's settings."""

    discount: common.Discount = 0.99
    samples: Annotated[int, about("actions sampled in each state for the E-step", ge=2, le=10_000)] = 16
    target_samples: Annotated[int, about("actions averaged in the critic's target", ge=1, le=10_000)] = 4
    kl_weights: Annotated[float, about("KL bound on the E-step's weights, from uniform", gt=0)] = 0.1
    kl_mean: Annotated[float, about("KL bound on the policy's mean, per dimension", gt=0)] = 0.01
    kl_scale: Annotated[float, about("KL bound on the policy's scale, per dimension", gt=0)] = 1e-4
    bound_weight: Annotated[float, about("weight of the penalty on means outside [-1, 1]", ge=0)] = 1.0
    dual_learning_rate: Annotated[
        float, about("learning rate of the temperature and the KL multipliers", gt=0)
    ] = 0.01
    target_every: common.TargetEvery = 50
    hidden: common.Hidden = (128, 128)
    layer_norm: common.LayerNorm = True
    batch: common.Batch = 128
    n_step: common.NStep = 3
    replay_ratio: common.ReplayRatio = 0.5
    schedule: common.Schedule = "linear"
    # When a scale is near zero, the KL's gradient is huge. One such step would stall Adam permanently.
    max_grad_norm: common.MaxGradNorm = 40.0


def _values(critic: Any, obs: Tree, actions: Array) -> Array:
    """[M, B] values of [M, B, D] actions, which are clipped as the environment would receive them."""
    return jax.vmap(lambda action: critic(obs, jnp.clip(action, -1, 1))[:, 0])(actions)


def critic_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """The critic regresses on r + discount * mean Q_target(s', a'), over a' from the target policy."""
    step = n_step(batch, config.discount)
    actions = target.actor(step.next_obs).sample(seed=key, sample_shape=config.target_samples)
    v_t = jnp.mean(_values(target.critic, step.next_obs, actions), axis=0)
    return regress(net.critic(step.obs, jnp.clip(step.action, -1, 1)), step.reward + step.discount * v_t)


def actor_loss(config: Config, net: Any, target: Any, batch: Chunk, key: Array) -> tuple[Array, Report]:
    """Weights the target policy's actions by value (E-step), and fits them within the KL bounds (M-step)."""
    obs, fixed = first_obs(batch), jax.lax.stop_gradient
    old, new, (temperature, mean_dual, scale_dual) = target.actor(obs), net.actor(obs), net.duals()
    actions = old.sample(seed=key, sample_shape=config.samples)
    q = _values(target.critic, obs, actions)
    weights = fixed(jax.nn.softmax(q / temperature, axis=0))
    loss = temperature * (
        config.kl_weights + jax.nn.logsumexp(q / temperature, axis=0) - jnp.log(config.samples)
    )
    metrics = {"temperature": temperature, "scale": new.scale}
    for name, moved, dual, bound in (
        ("mean", distrax.Normal(new.loc, old.scale), mean_dual, config.kl_mean),
        ("scale", distrax.Normal(old.loc, new.scale), scale_dual, config.kl_scale),
    ):
        metrics[f"{name}_kl"] = kl = old.kl_divergence(moved)
        loss -= jnp.sum(weights * jnp.sum(moved.log_prob(actions), axis=2), axis=0)
        loss += jnp.sum(fixed(dual) * kl + dual * (bound - fixed(kl)), axis=1)
    excess = jnp.sum(jax.nn.relu(jnp.abs(new.loc) - 1) ** 2, axis=1)
    return loss + config.bound_weight * excess, Report(metrics)


def _dual_optimiser(config: Config) -> optax.GradientTransformation:
    """Adam with a floor on the log duals. Without it, a slack constraint's dual sinks too far to recover."""
    floor = optax.stateless_with_tree_map(lambda update, log: jnp.maximum(update, _MIN_LOG_DUAL - log))  # type: ignore[operator]
    return optax.chain(optax.clip(_MAX_DUAL_GRADIENT), optax.adam(config.dual_learning_rate), floor)


def make_agent(
    task: Task,
    config: Config = Config(),
    *,
    critic_loss: Loss = critic_loss,
    actor_loss: Loss = actor_loss,
    actor: Callable[[Tree], Any] | None = None,
    critic: Callable[[Tree, Array], Array] | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Agent:
    """MPO for bounded Box actions.

    Args:
        task: the environment's spaces.
        config: the settings.
        critic_loss: replaces the function of that name. Losses may call `actor` and `critic`, on `net`
            and on `target`, and `net.duals`.
        actor_loss: replaces the function of that name. It trains the duals too.
        actor: a haiku function from N observations to a `distrax.Normal` of shape [N, dimensions].
        critic: a haiku function from N observations and actions to [N, 1] values.
        optimiser: replaces the one that the config describes, for the actor and the critic.
    """
    task.require_actions(spaces.Box, bounded=True)
    space, size = task.observation_space, task.action_space.shape[0]
    actor, critic = networks.for_policy(space, actor), networks.for_critic(space, critic)

    def default_actor(obs: Tree) -> Any:
        mean, raw = jnp.split(networks.head(networks.body(config, space, obs), 2 * size, 0.01), 2, axis=1)
        return distrax.Normal(mean, jax.nn.softplus(raw) + 1e-4)

    def duals() -> list[Array]:
        starts = {"temperature": ((), 0.0), "mean": ((size,), 0.0), "scale": ((size,), 3.0)}
        return [
            jnp.exp(hk.get_parameter(name, shape, init=hk.initializers.Constant(log)))
            for name, (shape, log) in starts.items()
        ]

    optimiser = optimiser or optimisers.from_config(config)
    critic = critic or functools.partial(networks.critics, config, space, 1)
    trainer = Trainer(
        nets={
            "actor": Network(actor or default_actor, task.observation),
            "critic": Network(critic, task.observation, task.action),
            "duals": Network(duals),
        },
        objectives={
            "critic": Objective(critic_loss, trains={"critic": optimiser}),
            "actor": Objective(actor_loss, {"actor": optimiser, "duals": _dual_optimiser(config)}),
        },
        targets=dict.fromkeys(["actor", "critic"], Target(every=config.target_every)),
        config=config,
    )

    def act(params: Tree, carry: Tree, obs: Tree, context: Context, key: Array) -> tuple[Array, Tree, Tree]:
        net_key, key = jax.random.split(key)
        policy = trainer.bind(params, net_key).actor(obs)
        return policy.mode() if context.greedy else policy.sample(seed=key), carry, ()

    def log_prob(params: Tree, chunk: Chunk) -> Array:
        return networks.at_steps(
            lambda obs, a: jnp.sum(trainer.bind(params).actor(obs).log_prob(a), 1), chunk
        )

    return Agent(
        sources={"experience": config.replay()},
        policy=Policy(act, log_prob=log_prob, inspect=trainer.declare(critic=networks.mean_of_critics)),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=lambda state: {"actor": state.nets["actor"]},
    )
