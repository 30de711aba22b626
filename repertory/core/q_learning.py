"""What the Q-learning agents share: the output head, and epsilon-greedy exploration."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from repertory.core import networks
from repertory.core.agent import Context
from repertory.core.chunk import Array, Tree
from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.task import Task

__all__ = ["Dueling", "EpsilonConfig", "action_values", "epsilon_greedy", "q_head"]

Dueling = Annotated[bool, about("use a dueling head: separate state value and advantages")]
"""Whether the Q-network has a dueling head, for `q_head`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonConfig:
    """The settings that `epsilon_greedy` reads."""

    epsilon_start: Annotated[float, about("initial probability of a random action", ge=0, le=1)] = 1.0
    epsilon_end: Annotated[float, about("final probability of a random action", ge=0, le=1)] = 0.05
    epsilon_fraction: Annotated[float, about("fraction of the run over which epsilon decays", gt=0, le=1)] = (
        0.15
    )
    epsilon_per_env: Annotated[
        bool, about("give each env a fixed epsilon, from 0.4 to 0.4^8 as in Ape-X, with no decay")
    ] = False


def q_head(x: Array, actions: int, dueling: bool, copies: int = 1) -> Array:
    """[N, copies, actions] Q-values from [N, F] features. The copies serve as quantiles, for example."""
    q = networks.head(x, copies * actions, 0.5).reshape(len(x), copies, actions)
    return networks.head(x, copies, 0.5)[..., None] + q - q.mean(axis=2, keepdims=True) if dueling else q


def action_values(task: Task, obs: Tree, q: Array, copies: bool = False) -> Array:
    """Checks that a network has given [N, actions] values, and forbids the masked-out actions among them.

    With `copies`, the values may also be [N, K, actions].
    """
    if q.ndim not in (2, 2 + copies) or q.shape[-1] != task.action_space.n:
        count = task.action_space.n
        raise UsageError(
            f"The Q-network gives values of shape {q.shape}. For N observations and {count} actions, it must "
            f"give [N, {count}]" + f" or [N, K, {count}]" * copies + "."
        )
    return networks.forbid(task, obs, q)


def epsilon_greedy(config: EpsilonConfig, q: Array, context: Context, key: Array) -> Array:
    """Chooses an epsilon-greedy action for each row of [N, actions] values, and never a masked-out one."""
    if context.greedy:
        return jnp.argmax(q, axis=1)
    fallen = jnp.minimum(context.progress / config.epsilon_fraction, 1.0)
    epsilon = config.epsilon_start + fallen * (config.epsilon_end - config.epsilon_start)
    if config.epsilon_per_env:
        epsilon = 0.4 ** (1 + 7 * context.rank)
    noise = jax.random.uniform(key, (len(q), 1 + q.shape[1]))
    at_random = jnp.argmax(jnp.where(q > networks.FORBIDDEN / 2, noise[:, 1:], -1), axis=1)
    return jnp.where(noise[:, 0] < epsilon, at_random, jnp.argmax(q, axis=1))
