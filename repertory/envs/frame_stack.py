"""Stores each frame of a frame stack only once, and rebuilds the stacks in the learner."""

import gymnasium
import numpy as np

from repertory.core.chunk import Array
from repertory.envs import vector_envs


def squeeze(stacks: np.ndarray) -> np.ndarray:
    """Reduces [rows, N, depth, ...] stacks to the [depth - 1 + rows, N, ...] distinct frames in them."""
    return np.concatenate([stacks[0, :, :-1].swapaxes(0, 1), stacks[:, :, -1]])


def restack(frames: Array, first: Array, start: Array, size: int) -> Array:
    """Rebuilds the stacks of `size` rows of one item, from row `start`. This is the inverse of `squeeze`.

    At the start of an episode, the stack is padded with the episode's first frame.
    """
    import jax  # An actor uses the rest of this module, and may have to go without JAX.
    import jax.numpy as jnp

    depth, rows = len(frames) - len(first) + 1, jnp.arange(len(first))
    oldest = jax.lax.cummax(jnp.where(first, rows + depth - 1, 0))
    picks = jnp.maximum(rows[:, None] + jnp.arange(depth), oldest[:, None])
    return frames[jax.lax.dynamic_slice_in_dim(picks, start, size)]


def is_stacked(env: gymnasium.Env) -> bool:
    """Whether observations come straight from Gymnasium's frame stack, padded as `restack` expects."""
    stack, env = gymnasium.wrappers.FrameStackObservation, vector_envs.plain_member(env)
    if not isinstance(env, stack) or not isinstance(env.observation_space, gymnasium.spaces.Box):
        return False
    return env.padding_type == "reset"
