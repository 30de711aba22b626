"""PPO for Atari, with a network that a CPU can train: a seventh of the Nature CNN's multiplications."""

import haiku as hk
import jax
import jax.numpy as jnp

from repertory.agents import ppo
from repertory.core import Agent, Array, Task, networks

ATARI = ppo.Config(
    rollouts=16,
    length=128,
    minibatch=256,
    epochs=4,
    learning_rate=1e-3,
    clip=0.15,
    normalise_observations=False,
)


def make_agent(task: Task, config: ppo.Config = ATARI) -> Agent:
    def network(frames: Array) -> tuple[object, Array]:
        x = frames.astype(jnp.float32)
        x = (x[..., ::2, ::2] + x[..., 1::2, ::2] + x[..., ::2, 1::2] + x[..., 1::2, 1::2]) / (4 * 255)
        x = jnp.moveaxis(x, 1, 3)
        # Each earlier frame becomes its difference from the latest, in which only what moves is left.
        x = 4 * jnp.concatenate(
            [x[..., :-1] - x[..., -1:], x[..., -1:] - x[..., -1:].mean((1, 2), keepdims=True)], 3
        )
        start = hk.initializers.VarianceScaling(2.0)
        for channels in 16, 32:
            x = jax.nn.relu(hk.Conv2D(channels, 4, 2, padding="VALID", w_init=start)(x))
        x = jax.nn.relu(hk.Linear(128, w_init=start)(x.reshape(len(x), -1)))
        return networks.action_distribution(task.action_space, x), networks.head(x, 1)[:, 0]

    return ppo.make_agent(task, config, network=network)
