"""A JAX library that Repertory does not know, wrapped in Gymnasium's FuncEnv so that it runs compiled.

repertory train ppo examples/func_env.py:Wrapped --steps 30000
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box, Discrete

import repertory


class Timestep(NamedTuple):
    position: jax.Array
    reward: jax.Array
    has_arrived: jax.Array


class Library:
    """Stands for yours: a walk along a line, to the origin. Turn off its own auto-reset, if it has one."""

    def reset(self, key):
        return Timestep(jax.random.uniform(key, (1,), minval=-1), jnp.float32(0), jnp.bool_(False))

    def step(self, timestep, action):
        position = timestep.position + 0.1 * (action - 1)
        return Timestep(position, jnp.float32(-1), jnp.abs(position[0]) < 0.1)


class Wrapped(FuncEnv):
    """Its state is whatever the library returns. Repertory batches the copies, and resets them."""

    observation_space, action_space = Box(-4, 4, (1,)), Discrete(3)
    max_episode_steps = 30  # Repertory bootstraps here. So `terminal` must leave out any time limit.
    library = Library()

    def initial(self, rng, params=None):
        return self.library.reset(rng)

    def transition(self, state, action, rng, params=None):
        return self.library.step(state, action)

    def observation(self, state, rng, params=None):
        return state.position

    def reward(self, state, action, next_state, rng, params=None):
        return next_state.reward

    def terminal(self, state, rng, params=None):
        return state.has_arrived


if __name__ == "__main__":
    repertory.train("ppo", Wrapped, steps=30_000)
