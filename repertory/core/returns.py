"""Returns and advantages over a Chunk.

They bootstrap at a time limit but not at a termination, and never reach into the next episode.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from repertory.core import accelerator
from repertory.core.agent import Report
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.errors import UsageError
from repertory.core.maths import rlax

__all__ = [
    "Transition",
    "first_obs",
    "gae",
    "n_step",
    "n_step_returns",
    "real_mean",
    "regress",
    "standardise",
    "two_hot",
    "vtrace",
]


class Transition(NamedTuple):
    """A window reduced to one transition, whose target is `reward + discount * value(next_obs)`.

    Every field has a leading dimension of B.
    """

    obs: Tree
    action: Array
    reward: Array
    discount: Array
    next_obs: Tree


def n_step(chunk: Chunk, discount: float, n: Array = None) -> Transition:
    """The n-step transition that starts at each window's first step, cut short where its episode ends.

    With m <= n steps left in the episode, reward = sum_{k<m} discount^k r_k, next_obs = obs[m], and the
    discount is discount^m, or zero after a termination. `n` is by default the window's length, T. A shorter
    one may be traced, as from a schedule, and is then rounded and kept from 1 to T.
    """
    chex.assert_rank([chunk.reward, chunk.terminal, chunk.first], 2)
    inside = jnp.cumsum(chunk.first[:, 1:], axis=1) == 0
    if n is not None:
        length = chunk.reward.shape[1]
        if isinstance(n, int | float) and not 1 <= n <= length:
            raise UsageError(f"n_step needs an n from 1 to the window's {length}, not {n}. See agent.n_step.")
        inside &= jnp.arange(length) < jnp.maximum(jnp.round(n), 1)
    discount_t = jnp.where(inside, discount * (1.0 - chunk.terminal), 1.0)
    r_t = jnp.where(inside, chunk.reward, 0.0)
    if accelerator.in_use():
        reward = accelerator.recurrence(discount_t, r_t, reverse=True)[:, 0]
    else:
        reward = jax.vmap(rlax.discounted_returns, in_axes=(0, 0, None))(r_t, discount_t, 0.0)[:, 0]
    rows, steps = jnp.arange(len(reward)), jnp.sum(inside, axis=1)
    return Transition(
        obs=first_obs(chunk),
        action=chunk.action[:, 0],
        reward=reward,
        discount=jnp.prod(discount_t, axis=1),
        next_obs=jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows, steps], chunk.obs),
    )


def _continues(chunk: Chunk) -> Array:
    """[B, T] flags that are one where the chunk's next step is a real step of the same episode."""
    return jnp.pad(1.0 - chunk.first[:, 2:], ((0, 0), (0, 1)))


def n_step_returns(chunk: Chunk, values: Array, discount: float, n: int) -> Array:
    """[B, T] fixed n-step returns from [B, T+1] values, shorter where the episode or the chunk ends."""
    returns = jax.vmap(rlax.n_step_bootstrapped_returns, in_axes=(0, 0, 0, None, 0))
    discount_t = discount * (1.0 - chunk.terminal)
    return jax.lax.stop_gradient(returns(chunk.reward, discount_t, values[:, 1:], n, _continues(chunk)))


def gae(chunk: Chunk, values: Array, discount: float, lambda_: float) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016, arXiv 1506.02438).

    Args:
        chunk: B sequences of T steps.
        values: [B, T+1] state values, one for each observation.
        discount: the discount factor, gamma.
        lambda_: 0 gives one-step TD errors, and 1 gives whole returns minus the value.

    Returns:
        [B, T] advantages, zero where the step is not real, through which no gradient flows.
    """
    chex.assert_equal_shape([values, chunk.first])
    real, lambda_t = 1.0 - chunk.first[:, 1:], lambda_ * _continues(chunk)
    discount_t = discount * (1.0 - chunk.terminal)
    if accelerator.in_use():
        errors = chunk.reward + discount_t * values[:, 1:] - values[:, :-1]
        advantages = accelerator.recurrence(discount_t * lambda_t, errors, reverse=True)
    else:
        advantages = jax.vmap(rlax.truncated_generalized_advantage_estimation)(
            chunk.reward, discount_t, lambda_t, values
        )
    return jax.lax.stop_gradient(advantages * real)


def vtrace(
    chunk: Chunk, values: Array, log_ratio: Array, discount: float, lambda_: float = 1.0
) -> tuple[Array, Array]:
    """V-trace (Espeholt et al. 2018, arXiv 1802.01561), with both importance ratios clipped at 1.

    Args:
        chunk: B sequences of T steps.
        values: [B, T+1] state values, one for each observation.
        log_ratio: [B, T] log pi - log mu, where pi is the learner's policy and mu is the actor's.
        discount: the discount factor, gamma.
        lambda_: further decay of the traces.

    Returns:
        [B, T] value targets and policy advantages, through which no gradient flows.
    """
    # At a step that is not real, a ratio of zero removes the step's error and also cuts the trace.
    ratio = jnp.where(chunk.first[:, 1:], 0.0, jnp.exp(jnp.minimum(log_ratio, 0.0)))
    discount_t = discount * (1.0 - chunk.terminal)
    if accelerator.in_use():
        errors = ratio * (chunk.reward + discount_t * values[:, 1:] - values[:, :-1])
        errors = accelerator.recurrence(discount_t * lambda_ * ratio, errors, reverse=True)
    else:
        errors = jax.vmap(functools.partial(rlax.vtrace, lambda_=1.0 * lambda_))(
            values[:, :-1], values[:, 1:], chunk.reward, discount_t, ratio
        )
    targets = values[:, :-1] + errors
    v_t = jnp.concatenate([targets[:, 1:], values[:, -1:]], axis=1)
    return jax.lax.stop_gradient((targets, ratio * (chunk.reward + discount_t * v_t - values[:, :-1])))


def standardise(values: Array, weight: Array) -> Array:
    """Shifts and scales `values` to zero mean and unit standard deviation over the real steps."""
    values = values - real_mean(values, weight)
    return values / (jnp.sqrt(real_mean(values**2, weight)) + 1e-8)


def real_mean(values: Array, weight: Array) -> Array:
    """The mean of `values` over the real steps, which are those whose weight is above zero."""
    return jnp.sum(values * (weight > 0)) / jnp.maximum(jnp.sum(weight > 0), 1)


def first_obs(chunk: Chunk) -> Tree:
    """The [B, ...] first observations of a chunk's windows."""
    return jax.tree.map(lambda leaf: leaf[:, 0], chunk.obs)


def two_hot(values: Array, probabilities: Array, atoms: Array) -> Array:
    """Projects B distributions over [B, K] values onto evenly spaced atoms, as [B, atoms] probabilities.

    A value is clipped to the atoms' range. Its probability is then split between its two neighbours, so
    that the mean stays the same (Bellemare et al. 2017, arXiv 1707.06887).
    """
    last, rows = len(atoms) - 1, jnp.arange(len(values))[:, None]
    place = jnp.clip((values - atoms[0]) / (atoms[-1] - atoms[0]), 0, 1) * last
    below = jnp.minimum(place.astype(jnp.int32), last - 1)
    upper = probabilities * (place - below)
    projected = jnp.zeros((len(values), len(atoms)), upper.dtype)
    return projected.at[rows, below].add(probabilities - upper).at[rows, below + 1].add(upper)


def regress(q_tm1: Array, target: Array) -> tuple[Array, Report]:
    """Half the squared error of [B, critics] values against one [B] target, summed over the critics.

    No gradient flows into the target. The Report holds the mean absolute error, for prioritised replay.
    """
    chex.assert_shape(q_tm1, (len(target), None))
    error = jax.lax.stop_gradient(target)[:, None] - q_tm1
    return jnp.sum(rlax.l2_loss(error), axis=1), Report({"value": q_tm1}, jnp.mean(jnp.abs(error), axis=1))
