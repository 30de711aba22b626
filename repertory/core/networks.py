"""Default networks, as haiku functions of a batch of observations."""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Array, Tree
from repertory.core.maths import distrax
from repertory.core.spaces import leaves


def _features(space: Any, value: Array) -> Array:
    flat = value.reshape(len(value), -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return jnp.concatenate([jax.nn.one_hot(flat[:, i], int(n)) for i, n in enumerate(sizes)], axis=1)
    if space.dtype == np.uint8:
        return flat / np.maximum(space.high.ravel(), 1).astype(np.float32)
    return flat.astype(jnp.float32)


def features(space: spaces.Space, obs: Tree) -> Array:
    """[N, F] floats from any observations: choices one-hot, bytes scaled to [0, 1], parts side by side."""
    parts = zip(leaves(space), jax.tree.leaves(obs), strict=True)
    return jnp.concatenate([_features(leaf, value) for (_, leaf), value in parts], axis=1)


def mlp(x: Array, hidden: Sequence[int], activation: str = "relu", layer_norm: bool = False) -> Array:
    """Hidden layers alone, each ending in its activation."""
    # tanh saturates, so it needs weights that keep the signal's scale; the others start well from small ones.
    scale = 2.0 if activation == "tanh" else 1 / 3
    for width in hidden:
        bound = x.shape[-1] ** -0.5
        x = hk.Linear(
            width,
            w_init=hk.initializers.VarianceScaling(scale, "fan_in", "uniform"),
            b_init=None if activation == "tanh" else hk.initializers.RandomUniform(-bound, bound),
        )(x)
        if layer_norm:
            x = hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)
        x = getattr(jax.nn, activation)(x)
    return x


def torso(
    space: spaces.Space, obs: Tree, hidden: Sequence[int], activation: str = "relu", layer_norm: bool = False
) -> Array:
    """The default body of a network: [N, hidden[-1]] features from N observations of any space."""
    return mlp(features(space, obs), hidden, activation, layer_norm)


def head(x: Array, size: int, gain: float = 1.0) -> Array:
    """An output layer. A small gain starts its outputs near zero."""
    return hk.Linear(size, w_init=hk.initializers.VarianceScaling(gain**2, "fan_in", "uniform"))(x)


def action_distribution(space: Any, x: Array, log_std: float = 0.0) -> Any:
    """A distribution over N whole actions, near uniform at first. A Box's scale does not depend on `x`."""
    if isinstance(space, spaces.Discrete):
        return distrax.Categorical(logits=head(x, int(space.n), 0.01))
    if isinstance(space, spaces.Box):
        mean = head(x, space.shape[0], 0.01)
        log_scale = hk.get_parameter("log_std", space.shape, init=hk.initializers.Constant(log_std))
        return distrax.Independent(distrax.Normal(mean, jnp.exp(log_scale)), 1)
    sizes = space.nvec if isinstance(space, spaces.MultiDiscrete) else np.full(space.shape, 2)
    widest = int(sizes.max())
    logits = head(x, sizes.size * widest, 0.01).reshape(len(x), *sizes.shape, widest)
    logits = jnp.where(np.arange(widest) < sizes[..., None], logits, -1e9)
    return distrax.Independent(distrax.Categorical(logits=logits), sizes.ndim)


def over_time(function: Any, *trees: Tree) -> Tree:
    """Applies a function of [N, ...] arrays to [B, T, ...] ones."""
    leading = jax.tree.leaves(trees)[0].shape[:2]
    output = function(*jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), trees))
    return jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), output)
