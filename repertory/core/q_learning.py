"""What the Q-learning agents share: the head, and epsilon-greedy exploration."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from repertory.core import networks
from repertory.core.agent import Context
from repertory.core.chunk import Array
from repertory.core.config import about

__all__ = ["Dueling", "EpsilonConfig", "epsilon_greedy", "q_head"]

Dueling = Annotated[bool, about("separate heads for the state's value and the advantages")]
"""Whether the Q-network has a dueling head, for `q_head`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonConfig:
    """What `epsilon_greedy` reads."""

    epsilon_start: Annotated[float, about("share of random actions at first", ge=0, le=1)] = 1.0
    epsilon_end: Annotated[float, about("share of random actions in the end", ge=0, le=1)] = 0.05
    epsilon_fraction: Annotated[float, about("share of the run over which epsilon falls", gt=0, le=1)] = 0.15
    epsilon_per_env: Annotated[
        bool, about("instead, a fixed one for each env, 0.4 to 0.4^8, as in Ape-X")
    ] = False


def q_head(x: Array, actions: int, dueling: bool, copies: int = 1) -> Array:
    """[N, copies, actions] values from [N, F] features."""
    q = networks.head(x, copies * actions, 0.5).reshape(len(x), copies, actions)
    return networks.head(x, copies, 0.5)[..., None] + q - q.mean(axis=2, keepdims=True) if dueling else q


def epsilon_greedy(config: EpsilonConfig, q: Array, context: Context, key: Array) -> Array:
    """An action for each row of [N, actions] values, and never one that a mask has forbidden."""
    if context.greedy:
        return jnp.argmax(q, axis=1)
    fallen = jnp.minimum(context.progress / config.epsilon_fraction, 1.0)
    epsilon = config.epsilon_start + fallen * (config.epsilon_end - config.epsilon_start)
    if config.epsilon_per_env:
        epsilon = 0.4 ** (1 + 7 * context.rank)
    noise = jax.random.uniform(key, (len(q), 1 + q.shape[1]))
    at_random = jnp.argmax(jnp.where(q > networks.FORBIDDEN / 2, noise[:, 1:], -1), axis=1)
    return jnp.where(noise[:, 0] < epsilon, at_random, jnp.argmax(q, axis=1))
