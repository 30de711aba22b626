"""Heads that give a distribution of returns for each action, as the `network` of `dqn`.

Each result has the field `q`, the [N, actions] values by which the policy chooses. It is the distribution's
mean. For another rule, such as a risk-averse one, return `result._replace(q=...)`. The agent applies any
action mask to `q`, so a loss should choose its next action by `q` too.
"""

from collections.abc import Callable
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from repertory.core import modes
from repertory.core.chunk import Array
from repertory.core.maths import rlax

__all__ = [
    "Categorical",
    "Quantiles",
    "categorical",
    "implicit_quantiles",
    "quantile_regression",
    "quantiles",
]

_GREEDY_QUANTILES = 32


class Categorical(NamedTuple):
    """Returns on a fixed support, as in C51 (Bellemare et al. 2017, arXiv 1707.06887).

    Attributes:
        q: [N, actions] values to act by.
        log_probs: [N, atoms, actions] log-probabilities.
        support: [atoms] returns, for `returns.two_hot` to project a target onto.
    """

    q: Array
    log_probs: Array
    support: Array


class Quantiles(NamedTuple):
    """Quantiles of the returns.

    Attributes:
        q: [N, actions] values to act by.
        values: [N, K, actions] returns.
        levels: [N, K] the probability below each.
    """

    q: Array
    values: Array
    levels: Array


def categorical(logits: Array, low: float, high: float) -> Categorical:
    """From [N, atoms, actions] logits, over evenly spaced atoms from `low` to `high`."""
    log_probs, support = jax.nn.log_softmax(logits, axis=1), jnp.linspace(low, high, logits.shape[1])
    return Categorical(jnp.sum(jnp.exp(log_probs) * support[:, None], axis=1), log_probs, support)


def _midpoints(rows: int, count: int) -> Array:
    return jnp.broadcast_to((jnp.arange(count) + 0.5) / count, (rows, count))


def quantiles(values: Array) -> Quantiles:
    """From [N, K, actions] values at evenly spaced levels, as in QR-DQN."""
    return Quantiles(jnp.mean(values, axis=1), values, _midpoints(*values.shape[:2]))


def implicit_quantiles(
    x: Array, head: Callable[[Array], Array], samples: int, cosines: int = 64
) -> Quantiles:
    """IQN's head (Dabney et al. 2018, arXiv 1806.06923), at random levels, or if greedy at 32 even ones.

    Args:
        x: [N, F] features.
        head: a haiku function from [M, F] features to [M, actions] values.
        samples: how many levels to draw for each row.
        cosines: the size of a level's embedding.
    """
    is_greedy = modes.GREEDY.get()
    levels = (
        _midpoints(len(x), _GREEDY_QUANTILES)
        if is_greedy
        else jax.random.uniform(hk.next_rng_key(), (len(x), samples))
    )
    waves = jnp.cos(jnp.pi * jnp.arange(1, cosines + 1) * levels[..., None])
    mixed = x[:, None] * jax.nn.relu(hk.Linear(x.shape[1], name="cosine_embedding")(waves))
    values = head(mixed.reshape(-1, x.shape[1])).reshape(*levels.shape, -1)
    return Quantiles(jnp.mean(values, axis=1), values, levels)


def quantile_regression(z: Quantiles, action: Array, target: Array, huber: float) -> tuple[Array, Array]:
    """The [N] losses and mean errors of each row's `action`, against [N, K'] samples of its return.

    The loss is summed over the quantiles, and averaged over the samples. No gradient flows into `target`.
    With `huber` above 0, errors below that size are squared.
    """
    chosen = z.values[jnp.arange(len(action)), :, action]
    loss = jax.vmap(rlax.quantile_regression_loss, in_axes=(0, 0, 0, None))(chosen, z.levels, target, huber)
    return loss, jnp.mean(target, axis=1) - jnp.mean(chosen, axis=1)
