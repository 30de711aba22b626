"""Haiku functions that turn observations of any space into flat features."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.core import critic_keys, modes
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError
from repertory.core.spaces import MixedActions, is_float_image, is_folded, leaves, pick

__all__ = ["critic_features", "features", "image_axes", "images_in", "resnet"]

_SMALLEST_IMAGE = 8
_SMALLEST_FOR_NATURE = 36  # The Nature encoder's three unpadded layers leave nothing of a smaller image.
# The normaliser scales float images for networks that read them directly. A network that calls `features`
# gets the same arrays, and gives it a space that was chosen before any normaliser wrapped the agent. So
# neither argument can say that they are scaled.
_FLOAT_IMAGES_ARE_SCALED = contextvars.ContextVar("float_images_are_scaled", default=False)
_IS_IN_A_CRITIC = contextvars.ContextVar("is_in_a_critic", default=False)


@contextlib.contextmanager
def float_images_already_scaled() -> Iterator[None]:
    """Tells `features` that the observation normaliser has scaled float images, so that it does not again."""
    with modes.setting(_FLOAT_IMAGES_ARE_SCALED, True):
        yield


@contextlib.contextmanager
def in_a_critic() -> Iterator[None]:
    """Has `features` read critic keys too, for a user's critic that calls it."""
    with modes.setting(_IS_IN_A_CRITIC, True):
        yield


def _small(x: Array) -> Array:
    """One convolution, as for MinAtar (Young and Tian 2019), then strided ones until the image is small."""
    x = jax.nn.relu(hk.Conv2D(16, 3, padding="VALID")(x))
    while min(x.shape[1:3]) > 12:
        x = jax.nn.relu(hk.Conv2D(32, 3, 2)(x))
    return x


def _nature(x: Array) -> Array:
    """The convolutional network of the Nature DQN paper (Mnih et al. 2015)."""
    if min(x.shape[1:3]) < _SMALLEST_FOR_NATURE:
        raise UsageError(
            f"The nature encoder needs sides of {_SMALLEST_FOR_NATURE} or more, not {x.shape[1:3]}."
        )
    for channels, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
        x = jax.nn.relu(hk.Conv2D(channels, kernel, stride, padding="VALID")(x))
    return x


def _spectrally_normalised(read: Any, value: Array, context: Any) -> Array:
    """Divides a kernel by its largest singular value, which one power iteration for each update follows."""
    return read(hk.SpectralNorm()(value) if context.name == "w" else value)


def _max_pool_to(side: int, x: Array) -> Array:
    """Adaptive max-pooling, in windows that overlap where `side` does not divide the image's."""
    if x.shape[1] % side == x.shape[2] % side == 0:
        return x.reshape(len(x), side, x.shape[1] // side, side, -1, x.shape[3]).max((2, 4))
    for axis in 1, 2:
        size = x.shape[axis]
        windows = (
            jax.lax.slice_in_dim(x, i * size // side, -(-(i + 1) * size // side), 1, axis)
            for i in range(side)
        )
        x = jnp.stack([each.max(axis) for each in windows], axis)
    return x


def _pooled(x: Array) -> Array:
    """Two convolutions, max-pooled over each quarter, so that what is learned in one place holds nearby."""
    x = jax.nn.relu(hk.Conv2D(16, 3, padding="VALID")(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])))
    return jax.nn.relu(_max_pool_to(2, hk.Conv2D(32, 3, padding="VALID")(x)))


def resnet(
    x: Array, channels: Sequence[int] = (16, 32, 32), spectral_norm: bool = False, pool_to: int | None = None
) -> Array:
    """IMPALA's deep network (Espeholt et al. 2018), on [N, height, width, channels] floats.

    Args:
        x: the images.
        channels: the width of each stage, which halves the sides and has two residual blocks.
        spectral_norm: whether the blocks' convolutions have spectral normalisation.
        pool_to: the side to which a larger result is max-pooled.
    """
    for width in channels:
        x = hk.max_pool(hk.Conv2D(width, 3)(x), (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        with hk.custom_getter(_spectrally_normalised) if spectral_norm else contextlib.nullcontext():
            for _ in range(2):
                inner = hk.Conv2D(width, 3)(jax.nn.relu(x))
                x += hk.Conv2D(width, 3)(jax.nn.relu(inner))
    x = jax.nn.relu(x)
    return _max_pool_to(pool_to, x) if pool_to and min(x.shape[1:3]) > pool_to else x


_ENCODERS: dict[str, Any] = {"small": _small, "pooled": _pooled, "nature": _nature, "resnet": resnet}
_ENCODERS["btr"] = functools.partial(resnet, channels=(32, 64, 64), spectral_norm=True, pool_to=6)


def image_axes(space: Any, encoder: str = "auto") -> tuple[int, int] | None:
    """The axes of an image's height and width in one value of a space, or None if it is not an image.

    Of the first and the last dimension, the shorter is taken for the channels. Four dimensions are a stack of
    such frames. If the user has named an `encoder`, fewer arrays are ruled out.
    """
    shape, asked = space.shape, encoder != "auto"
    if encoder == "flat" or not isinstance(space, spaces.Box | spaces.MultiBinary):
        return None
    if len(shape) == 2 and (asked or space.dtype == np.uint8 or is_float_image(space)):
        first = 0
    elif len(shape) in (3, 4):
        first = len(shape) - 3 + (shape[-3] < shape[-1])
    else:
        return None
    return (first, first + 1) if min(shape[first : first + 2]) >= (3 if asked else _SMALLEST_IMAGE) else None


def images_in(space: spaces.Space) -> list[tuple[int, int] | None]:
    """The `image_axes` of each field of an observation, in the order of `jax.tree.leaves`."""
    return [image_axes(leaf) for _, leaf in leaves(space)]


def pixel_bounds(space: spaces.Box) -> np.ndarray:
    """What `features` divides each pixel by."""
    return np.maximum(space.high, 1).astype(np.float32)


def _encode(space: Any, value: Array, encoder: str) -> Array:
    if isinstance(space, MixedActions):
        continuous, choices = space.split(value)
        clipped = jnp.clip(continuous, space.continuous.low, space.continuous.high)
        return jnp.concatenate([clipped, _encode(space.discrete, choices, encoder)], axis=1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        flat = value.reshape(len(value), -1)
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return jnp.concatenate([jax.nn.one_hot(flat[:, i], int(n)) for i, n in enumerate(sizes)], axis=1)
    x = value.astype(jnp.float32)
    if space.dtype == np.uint8 or (is_float_image(space) and not _FLOAT_IMAGES_ARE_SCALED.get()):
        x = x / pixel_bounds(space)
    if axes := image_axes(space, encoder):
        x = jnp.moveaxis(x, [1 + axis for axis in axes], (1, 2))
        if encoder == "auto":
            encoder = "nature" if min(x.shape[1:3]) >= 64 else "small"
        x = _ENCODERS[encoder](x.reshape(*x.shape[:3], -1))
    return x.reshape(len(x), -1)


def features(space: spaces.Space, obs: Tree, encoder: str) -> Array:
    """Encodes N observations as [N, F] floats.

    Discrete values become one-hot, bytes and float images from 0 to 255 are scaled to [0, 1], and images go
    through the convolutional network that `encoder` names. The parts of a Dict or a Tuple are concatenated.
    With `encoder="flat"` there are no parameters, so it also works outside a haiku function. Critic keys are
    left out, except in a network that an agent has been given as its critic.
    """
    if _IS_IN_A_CRITIC.get():
        return critic_features(space, obs, encoder)
    hidden = critic_keys.paths(space)
    return _features(critic_keys.without(hidden, space), critic_keys.without(hidden, obs), encoder)


def critic_features(space: spaces.Space, obs: Tree, encoder: str) -> Array:
    """Does what `features` does, and appends the features of any critic keys."""
    hidden = critic_keys.paths(space)
    own = _features(critic_keys.without(hidden, space), critic_keys.without(hidden, obs), encoder)
    return with_critic_keys(own, space, obs, encoder)


def with_critic_keys(x: Array, space: spaces.Space, obs: Tree, encoder: str) -> Array:
    """Appends the features of the critic keys to the [N, F] features `x`."""
    encoder = "flat" if encoder == "flat" else "auto"  # They need not be images.
    more = [_features(pick(space, path), pick(obs, path), encoder) for path in critic_keys.paths(space)]
    return jnp.concatenate([x, *more], axis=1) if more else x


def _features(space: spaces.Space, obs: Tree, encoder: str) -> Array:
    if is_folded(space):
        return _features(space["observation"], obs["observation"], encoder)  # type: ignore[index]
    if encoder not in ("auto", "flat") and not any(len(leaf.shape) > 1 for _, leaf in leaves(space)):
        raise UsageError(f"The {encoder} encoder needs an image, and the observations have none.")
    parts = zip(leaves(space), jax.tree.leaves(obs), strict=True)
    return jnp.concatenate([_encode(leaf, value, encoder) for (_, leaf), value in parts], axis=1)
