"""Stacked frames, stored once each."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array


def squeeze(stacks: np.ndarray) -> np.ndarray:
    """From [rows, N, depth, ...] stacks to the [depth - 1 + rows, N, ...] frames that they show."""
    return np.concatenate([stacks[0, :, :-1].swapaxes(0, 1), stacks[:, :, -1]])


def restack(frames: Array, first: Array, start: Array, size: int) -> Array:
    """The inverse, for `size` rows of one item from `start`. An episode's first frame fills its stack."""
    depth, rows = len(frames) - len(first) + 1, jnp.arange(len(first))
    oldest = jax.lax.cummax(jnp.where(first, rows + depth - 1, 0))
    picks = jnp.maximum(rows[:, None] + jnp.arange(depth), oldest[:, None])
    return frames[jax.lax.dynamic_slice_in_dim(picks, start, size)]


def is_stacked(env: gymnasium.Env) -> bool:
    """Whether observations come straight from Gymnasium's frame stack, padded as `restack` expects."""
    stack = gymnasium.wrappers.FrameStackObservation
    if not isinstance(env, stack) or not isinstance(env.observation_space, gymnasium.spaces.Box):
        return False
    return env.padding_type == "reset"
