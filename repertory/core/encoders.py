"""From observations of any space to flat features, as haiku functions."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Array, Tree
from repertory.core.envs import masks
from repertory.core.envs.spaces import leaves
from repertory.core.errors import UsageError

__all__ = ["features"]

_SMALLEST_IMAGE = 8
_SMALLEST_FOR_NATURE = 36  # Its three unpadded layers leave nothing of a smaller image.


def _small(x: Array) -> Array:
    """One layer, as for MinAtar (Young and Tian 2019), and a strided one for each doubling beyond that."""
    x = jax.nn.relu(hk.Conv2D(16, 3, padding="VALID")(x))
    while min(x.shape[1:3]) > 12:
        x = jax.nn.relu(hk.Conv2D(32, 3, 2)(x))
    return x


def _nature(x: Array) -> Array:
    """Mnih et al. 2015."""
    if min(x.shape[1:3]) < _SMALLEST_FOR_NATURE:
        raise UsageError(
            f"The nature encoder needs sides of {_SMALLEST_FOR_NATURE} or more, not {x.shape[1:3]}."
        )
    for channels, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
        x = jax.nn.relu(hk.Conv2D(channels, kernel, stride, padding="VALID")(x))
    return x


def _resnet(x: Array) -> Array:
    """IMPALA's deep network (Espeholt et al. 2018)."""
    for channels in 16, 32, 32:
        x = hk.max_pool(hk.Conv2D(channels, 3)(x), (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for _ in range(2):
            inner = hk.Conv2D(channels, 3)(jax.nn.relu(x))
            x += hk.Conv2D(channels, 3)(jax.nn.relu(inner))
    return jax.nn.relu(x)


def _as_image(space: Any, x: Array, asked: bool) -> Array | None:
    """[N, height, width, channels], or None for what is no image. Channels are the shorter end."""
    if x.ndim == 3 and (asked or space.dtype == np.uint8):
        x = x[..., None]
    elif x.ndim == 5:  # A stack of colour frames.
        x = jnp.moveaxis(x, 2, 4) if x.shape[2] < x.shape[4] else x
        x = jnp.moveaxis(x, 1, 3).reshape(len(x), *x.shape[2:4], -1)
    elif x.ndim != 4:
        return None
    elif x.shape[1] < x.shape[3]:
        x = jnp.moveaxis(x, 1, 3)
    return x if min(x.shape[1:3]) >= (3 if asked else _SMALLEST_IMAGE) else None


def _encode(space: Any, value: Array, encoder: str) -> Array:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        flat = value.reshape(len(value), -1)
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return jnp.concatenate([jax.nn.one_hot(flat[:, i], int(n)) for i, n in enumerate(sizes)], axis=1)
    x = value.astype(jnp.float32)
    if space.dtype == np.uint8:
        x = x / np.maximum(space.high, 1).astype(np.float32)
    if encoder != "flat" and (image := _as_image(space, x, asked=encoder != "auto")) is not None:
        if encoder == "auto":
            encoder = "nature" if min(image.shape[1:3]) >= 64 else "small"
        x = {"small": _small, "nature": _nature, "resnet": _resnet}[encoder](image)
    return x.reshape(len(x), -1)


def features(space: spaces.Space, obs: Tree, encoder: str) -> Array:
    """[N, F] floats: choices one-hot, bytes scaled to [0, 1], images convolved, and parts side by side."""
    if masks.is_folded(space):
        return features(space["observation"], obs["observation"], encoder)  # type: ignore[index]
    if encoder not in ("auto", "flat") and not any(len(leaf.shape) > 1 for _, leaf in leaves(space)):
        raise UsageError(f"The {encoder} encoder needs an image, and the observations have none.")
    parts = zip(leaves(space), jax.tree.leaves(obs), strict=True)
    return jnp.concatenate([_encode(leaf, value, encoder) for (_, leaf), value in parts], axis=1)
