"""A whole new agent, whose settings become flags: CrossQ (Bhatt et al. 2024, arXiv 1902.05605).

It is SAC with no target network. Batch norm keeps the critics stable, because the current and the next
steps go through one forward pass together. Plain batch norm stands in for the paper's batch renormalisation.

    repertory train examples/crossq.py:make_agent Pendulum-v1 --steps 10000 --agent.width 128
"""

import dataclasses
from typing import Annotated

import haiku as hk
import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Box

import repertory
from repertory.agents.sac import squashed
from repertory.core import (
    Agent,
    Network,
    Objective,
    Policy,
    Replay,
    Report,
    Trainer,
    about,
    distrax,
    n_step,
    torso,
)


@dataclasses.dataclass(frozen=True)
class Config:
    width: Annotated[int, about("width of the critics' hidden layers", ge=1)] = 128
    batch: Annotated[int, about("transitions in each update's batch", ge=2)] = 128
    discount: Annotated[float, about("discount factor for each step", ge=0, le=1)] = 0.99
    learning_rate: Annotated[float, about("Adam's learning rate", gt=0)] = 1e-3
    delay: Annotated[int, about("critic updates for each actor update", ge=1)] = 3


def critic_loss(config, net, target, batch, key):
    step = n_step(batch, config.discount)
    action, log_pi = squashed(net.actor(step.next_obs)).sample_and_log_prob(seed=key)
    both = jax.tree.map(
        lambda *parts: jnp.concatenate(parts), (step.obs, step.action), (step.next_obs, action)
    )
    q, q_next = jnp.split(net.critic(*both), 2)
    value = jnp.min(q_next, axis=1) - jnp.exp(net.log_alpha()) * log_pi
    error = jax.lax.stop_gradient(step.reward + step.discount * value)[:, None] - q
    return jnp.sum(error**2, axis=1) / 2, Report({"value": q})


def actor_loss(config, net, target, batch, key):
    """SAC's actor loss, plus one that raises the temperature while entropy per dimension is below -1."""
    obs, fixed = n_step(batch, config.discount).obs, jax.lax.stop_gradient
    action, log_pi = squashed(net.actor(obs)).sample_and_log_prob(seed=key)
    loss = fixed(jnp.exp(net.log_alpha())) * log_pi - jnp.min(net.critic(obs, action), axis=1)
    return loss + net.log_alpha() * fixed(action.shape[1] - log_pi), Report({"entropy": -log_pi})


def make_agent(task, config=Config()):
    task.require_actions(Box, bounded=True)

    def actor(obs):
        x = torso(task.observation_space, obs, [64, 64])
        mean, log_std = jnp.split(hk.Linear(2 * task.action.size)(x), 2, axis=1)
        return distrax.Independent(distrax.Normal(mean, jnp.exp(jnp.clip(log_std, -10, 2))), 1)

    def one_critic(x, training):
        for size in (config.width, config.width):
            x = jax.nn.relu(hk.Linear(size)(hk.BatchNorm(True, True, 0.99)(x, training)))
        return hk.Linear(1)(hk.BatchNorm(True, True, 0.99)(x, training))

    def critic(obs, action, training):  # `training` is true in the objective that trains it.
        x = jnp.concatenate([torso(task.observation_space, obs, []), action], axis=1)
        return jnp.concatenate([one_critic(x, training) for _ in range(2)], axis=1)

    adam = optax.adam(config.learning_rate, b1=0.5)
    trainer = Trainer(
        nets={
            "actor": Network(actor, task.observation),
            "critic": Network(critic, task.observation, task.action),
            "log_alpha": Network(lambda: hk.get_parameter("value", (), init=hk.initializers.Constant(-1.0))),
        },
        objectives={
            "critic": Objective(critic_loss, trains={"critic": adam}),
            "actor": Objective(actor_loss, trains={"actor": adam, "log_alpha": adam}, every=config.delay),
        },
        config=config,
    )

    def act(params, carry, obs, context, key):
        gaussian = trainer.bind(params).actor(obs)
        return jnp.tanh(gaussian.mode() if context.greedy else gaussian.sample(seed=key)), carry, ()

    inspect = trainer.declare(critic=lambda net, obs, action: net.critic(obs, action).mean(axis=1))
    return Agent(
        sources={"replay": Replay(batch=config.batch)},
        policy=Policy(act, inspect=inspect),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["replay"], context, key),
        publish=lambda state: {"actor": state.nets["actor"]},
    )


if __name__ == "__main__":
    repertory.train(make_agent, "Pendulum-v1", steps=15_000, stop_at_return=-250)
