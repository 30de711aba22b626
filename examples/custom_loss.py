"""Munchausen DQN (Vieillard et al. 2020, arXiv 2007.14430): DQN with one function replaced."""

import functools

import jax
import jax.numpy as jnp

import repertory
from repertory.agents import dqn
from repertory.core import Report, n_step


def munchausen_loss(config, net, target, batch, key, tau=0.03, alpha=0.9):
    step, rows = n_step(batch, config.discount), jnp.arange(len(batch.reward))
    log_pi = jax.nn.log_softmax(target.q(step.obs) / tau)[rows, step.action]
    soft_value = tau * jax.nn.logsumexp(target.q(step.next_obs) / tau, axis=1)
    goal = step.reward + alpha * jnp.clip(tau * log_pi, -1, 0) + step.discount * soft_value
    error = goal - net.q(step.obs)[rows, step.action]
    return error**2 / 2, Report(error=error)


make_agent = functools.partial(dqn.make_agent, loss=munchausen_loss)

if __name__ == "__main__":
    # Actors step Gymnasium's CartPole in Python.
    repertory.train(make_agent, "CartPole-v1", stop_at_return=475)
    # The same loss and gymnax's CartPole are one XLA program. This needs the extra jax-envs.
    repertory.train(make_agent, "gymnax/CartPole-v1", stop_at_return=475)
