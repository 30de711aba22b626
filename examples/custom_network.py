"""PPO with a network of your own: residual blocks, shared by the policy and the value."""

import haiku as hk
import jax
from gymnasium.spaces import Discrete

import repertory
from repertory.agents import ppo
from repertory.core import distrax


def make_agent(task, config=ppo.Config()):
    task.require_actions(Discrete)

    def network(obs):
        x = hk.Linear(32)(obs)
        for _ in range(2):
            x += hk.nets.MLP([64, 32], activation=jax.nn.gelu)(hk.LayerNorm(-1, True, True)(x))
        logits = hk.Linear(task.action_space.n, w_init=hk.initializers.Constant(0))(x)
        return distrax.Categorical(logits=logits), hk.Linear(1)(x)[:, 0]

    return ppo.make_agent(task, config, network=network)


if __name__ == "__main__":
    repertory.train(make_agent, "CartPole-v1", stop_at_return=475)
