"""The distribution of a policy whose actions have both continuous and discrete parts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from repertory.core.chunk import Array

__all__: list[str] = []  # Agents get one from `networks.action_distribution`.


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
