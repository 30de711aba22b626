"""An agent that JAX cannot export."""

import dataclasses

import jax
import numpy as np

from repertory.agents import dqn


def make_agent(task, config=dqn.Config(hidden=(8,), warmup=50)):  # noqa: B008
    """DQN, whose observations pass unchanged through Python."""
    agent = dqn.make_agent(task, config)

    def through_python(leaf):
        return jax.pure_callback(np.copy, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), leaf)

    def act(params, carry, obs, context, key):
        return agent.policy.act(params, carry, jax.tree.map(through_python, obs), context, key)

    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, act=act))
