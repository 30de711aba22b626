"""Returns over a Chunk. They bootstrap at a time limit, not at a termination, and never cross either."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.maths import rlax


class Transition(NamedTuple):
    """A window folded into one step, whose target is `reward + discount * value(next_obs)`. All [B]."""

    obs: Tree
    action: Array
    reward: Array
    discount: Array
    next_obs: Tree


def n_step(chunk: Chunk, discount: float) -> Transition:
    """The n-step transition that starts at each window's first step, cut short where its episode ends.

    With m <= T steps left in the episode, reward = sum_{k<m} discount^k r_k, next_obs = obs[m], and the
    discount is discount^m, or zero after a termination.
    """
    chex.assert_rank([chunk.reward, chunk.terminal, chunk.first], 2)
    inside = jnp.cumsum(chunk.first[:, 1:], axis=1) == 0
    discount_t = jnp.where(inside, discount * (1.0 - chunk.terminal), 1.0)
    r_t = jnp.where(inside, chunk.reward, 0.0)
    reward = jax.vmap(rlax.discounted_returns, in_axes=(0, 0, None))(r_t, discount_t, 0.0)[:, 0]
    rows, steps = jnp.arange(len(reward)), jnp.sum(inside, axis=1)
    return Transition(
        obs=jax.tree.map(lambda leaf: leaf[:, 0], chunk.obs),
        action=chunk.action[:, 0],
        reward=reward,
        discount=jnp.prod(discount_t, axis=1),
        next_obs=jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows, steps], chunk.obs),
    )


def gae(chunk: Chunk, values: Array, discount: float, lambda_: float) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016, arXiv 1506.02438).

    Args:
        chunk: T steps.
        values: [B, T+1], one for each observation.
        discount: for each step.
        lambda_: 0 gives one-step errors, and 1 whole returns less the value.

    Returns:
        [B, T] advantages, zero where the step is not real, through which no gradient flows.
    """
    chex.assert_equal_shape([values, chunk.first])
    real = 1.0 - chunk.first[:, 1:]
    lambda_t = lambda_ * jnp.pad(real[:, 1:], ((0, 0), (0, 1)))
    discount_t = discount * (1.0 - chunk.terminal)
    advantages = jax.vmap(rlax.truncated_generalized_advantage_estimation)(
        chunk.reward, discount_t, lambda_t, values
    )
    return jax.lax.stop_gradient(advantages * real)
