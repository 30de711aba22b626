"""Action distributions beyond distrax's: with an action mask, and with continuous and discrete parts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.core.maths import distrax
from repertory.core.spaces import MASK_KEY, choice_sizes, is_masked
from repertory.core.task import Task

__all__: list[str] = []  # Agents reach these through `networks`.

FORBIDDEN = -1e9


def _join(continuous: Array, choices: Array) -> Array:
    return jnp.concatenate([continuous, choices.astype(continuous.dtype)], axis=-1)


class MixedPolicy(NamedTuple):
    """Two independent distrax distributions, which act as one over the vectors of a MixedActions space."""

    continuous: Any
    discrete: Any

    def sample(self, *, seed: Array) -> Array:
        continuous_key, discrete_key = jax.random.split(seed)
        return _join(self.continuous.sample(seed=continuous_key), self.discrete.sample(seed=discrete_key))

    def mode(self) -> Array:
        return _join(self.continuous.mode(), self.discrete.mode())

    def log_prob(self, action: Array) -> Array:
        continuous, choices = jnp.split(action, [self.continuous.event_shape[0]], axis=-1)
        return self.continuous.log_prob(continuous) + self.discrete.log_prob(choices.astype(jnp.int32))

    def sample_and_log_prob(self, *, seed: Array) -> tuple[Array, Array]:
        action = self.sample(seed=seed)
        return action, self.log_prob(action)

    def entropy(self) -> Array:
        return self.continuous.entropy() + self.discrete.entropy()

    def kl_divergence(self, other: "MixedPolicy") -> Array:
        return self.continuous.kl_divergence(other.continuous) + self.discrete.kl_divergence(other.discrete)


def _allowed(task: Task, obs: Tree) -> Array | None:
    """[N, choices, options] flags, padded with false to the widest choice. None if there is no mask."""
    sizes = task.combined_choices or choice_sizes(task.action_space)
    if not (task.action_masks and is_masked(task.observation_space, sizes)):
        return None
    options, starts = np.arange(max(sizes)), np.cumsum([0, *sizes[:-1]])
    exists = options < np.array(sizes)[:, None]
    allowed = (obs[MASK_KEY] != 0)[:, starts[:, None] + options * exists] & exists
    # A mask that allows nothing, as at the end of a game, is ignored.
    return allowed | (exists & ~jnp.any(allowed, axis=2, keepdims=True))


def forbid(task: Task, obs: Tree, preferences: Array) -> Array:
    """Sets the [N, ..., actions] values or logits of masked-out Discrete actions to `FORBIDDEN`.

    If the observations hold no action mask, it returns them unchanged. For other actions, see `within_mask`.
    """
    if (allowed := _allowed(task, obs)) is None:
        return preferences
    if not isinstance(task.action_space, spaces.Discrete):
        raise UsageError(f"`forbid` is for Discrete actions, not {task.action_space}. Use `within_mask`.")
    sizes = task.combined_choices or choice_sizes(task.action_space)
    option_in_each_choice = np.indices(sizes).reshape(len(sizes), -1)
    allowed = jnp.all(allowed[:, np.arange(len(sizes))[:, None], option_in_each_choice], axis=1)
    return jnp.where(jnp.expand_dims(allowed, range(1, preferences.ndim - 1)), preferences, FORBIDDEN)


def within_mask(task: Task, obs: Tree, policy: Any) -> Any:
    """Returns the distribution `policy`, changed so that masked-out actions have probability zero."""
    if (allowed := _allowed(task, obs)) is None:
        return policy
    if isinstance(task.action_space, spaces.Discrete):
        return distrax.Categorical(logits=forbid(task, obs, policy.logits))
    if isinstance(policy, MixedPolicy):
        return policy._replace(discrete=_mask_each_choice(policy.discrete, allowed))
    return _mask_each_choice(policy, allowed)


def _mask_each_choice(policy: Any, allowed: Array) -> Any:
    choices = getattr(policy, "distribution", None)
    if isinstance(choices, distrax.Bernoulli):
        logits = jnp.stack([jnp.zeros_like(choices.logits), choices.logits], axis=-1)
    elif isinstance(choices, distrax.Categorical):
        logits = choices.logits
    else:
        raise UsageError(
            "To honour action masks for several choices, the policy must be a distrax.Independent of a "
            f"Categorical, as `networks.action_distribution` gives. It is a {type(policy).__name__}."
        )
    masked = distrax.Categorical(logits=jnp.where(allowed.reshape(logits.shape), logits, FORBIDDEN))
    return distrax.Independent(masked, logits.ndim - 2)
