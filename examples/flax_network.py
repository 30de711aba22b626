"""Flax networks in the place of haiku ones: an NNX module for PPO, and a Linen module for DQN.

It needs the extra flax.
"""

import functools

from flax import linen, nnx

import repertory
from repertory.agents import dqn, ppo
from repertory.core import distrax, nets


class PolicyAndValue(nnx.Module):
    def __init__(self, inputs, actions, rngs):
        def mlp(outputs):
            return nnx.Sequential(
                nnx.Linear(inputs, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, outputs, rngs=rngs)
            )

        self.logits, self.value = mlp(actions), mlp(1)

    def __call__(self, obs):
        return distrax.Categorical(logits=self.logits(obs)), self.value(obs)[:, 0]


class QValues(linen.Module):
    actions: int

    @linen.compact
    def __call__(self, x):
        for _ in range(2):
            x = linen.relu(linen.LayerNorm()(linen.Dense(128)(x)))
        return linen.Dense(self.actions)(x)


def nnx_ppo(task, config=ppo.Config()):
    # With `rngs` left open, the first weights come from the run's seed.
    module = functools.partial(PolicyAndValue, task.observation_space.shape[0], int(task.action_space.n))
    return ppo.make_agent(task, config, network=nets.from_flax(module))


def linen_dqn(task, config=dqn.Config()):  # noqa: B008
    return dqn.make_agent(task, config, network=QValues(int(task.action_space.n)))


if __name__ == "__main__":
    repertory.train(nnx_ppo, "CartPole-v1", steps=200_000, stop_at_return=475)
    repertory.train(linen_dqn, "CartPole-v1", stop_at_return=475)
