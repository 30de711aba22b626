"""Rainbow and IQN, each as a head and a loss on `dqn`. That has double Q, n-step returns and priorities."""

import dataclasses

import jax.numpy as jnp

import repertory
from repertory.agents import dqn
from repertory.core import Report, distributional, n_step, networks, q_learning, returns


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(dqn.Config):
    atoms: int = 51
    largest_value: float = 100.0  # For Atari's clipped rewards, the paper has 10.
    epsilon_start: float = 0.0  # The noisy layers explore.
    epsilon_end: float = 0.0


def c51_loss(config, net, target, batch, key):
    """Cross-entropy to r + discount * Z_target(s', a*), projected onto the atoms."""
    step, rows = n_step(batch, config.discount), jnp.arange(len(batch.reward))
    z_t, a_t = target.q(step.next_obs), jnp.argmax(net.q(step.next_obs).q, axis=1)
    moved = step.reward[:, None] + step.discount[:, None] * z_t.support
    wanted = returns.two_hot(moved, jnp.exp(z_t.log_probs[rows, :, a_t]), z_t.support)
    loss = -jnp.sum(wanted * net.q(step.obs).log_probs[rows, :, step.action], axis=1)
    return loss, Report(error=loss)


def rainbow(task, config=Config()):
    def network(obs):
        x = networks.body(config, task.observation_space, obs)
        logits = q_learning.noisy_head(x, task.action_space.n, [64], copies=config.atoms)
        return distributional.categorical(logits, -config.largest_value, config.largest_value)

    return dqn.make_agent(task, config, loss=c51_loss, network=network)


def iqn(task, config=dqn.Config(huber=1.0)):  # noqa: B008
    def head(x):
        return networks.head(networks.mlp(x, [64]), task.action_space.n)

    def network(obs):
        return distributional.implicit_quantiles(networks.body(config, task.observation_space, obs), head, 8)

    return dqn.make_agent(task, config, loss=dqn.quantile_loss, network=network)


if __name__ == "__main__":
    repertory.train(rainbow, "CartPole-v1", steps=20_000)
