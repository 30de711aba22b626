"""PPO with a small NNX network, for Box actions of one dimension."""

import functools

import jax.numpy as jnp
from flax import nnx

from repertory.agents import ppo
from repertory.core import distrax, nets


class PolicyAndValue(nnx.Module):
    def __init__(self, inputs, rngs):
        self.torso, self.heads = nnx.Linear(inputs, 7, rngs=rngs), nnx.Linear(7, 2, rngs=rngs)

    def __call__(self, obs):
        mean, value = jnp.split(self.heads(nnx.tanh(self.torso(obs))), 2, axis=1)
        return distrax.MultivariateNormalDiag(nnx.tanh(mean), jnp.ones_like(mean)), value[:, 0]


def nnx_ppo(task, config=ppo.Config()):
    module = functools.partial(PolicyAndValue, task.observation_space.shape[0])
    return ppo.make_agent(task, config, network=nets.from_flax(module))
