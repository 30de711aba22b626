"""Haiku layers whose weights keep a fixed norm, and the optimiser wrapper that holds them to it.

A layer that batch norm follows does not depend on its weights' norm. But a growing norm would shrink the
effective learning rate, until the network could no longer follow its moving targets.
"""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from repertory.core.chunk import Array, Tree

__all__ = ["batch_norm", "linear", "rescaling", "residual_body", "rms_norm"]

# `rescaling` knows these layers by their modules' names.
_LINEAR, _NORM = "unit_norm_linear", "unit_norm_scale"
_DECAY = 0.99


def _unit_columns(w: Array) -> Array:
    return w * jax.lax.rsqrt(jnp.sum(w**2, axis=0) + 1e-12)


def linear(x: Array, size: int, with_bias: bool = False) -> Array:
    """A linear layer that starts orthogonal, in which each unit's incoming weights have a norm of 1."""

    def start(shape: Any, dtype: Any) -> Array:
        return _unit_columns(hk.initializers.Orthogonal()(shape, dtype))

    return hk.Linear(size, with_bias, w_init=start, name=_LINEAR)(x)


def batch_norm(x: Array, training: bool) -> Array:
    """Batch norm of [N, F] features, whose scales and offsets together have a norm of sqrt(F).

    Out of training it uses running statistics. Unlike Haiku's, these are usable before the first update.
    """
    with hk.name_scope(_NORM):
        scale = hk.get_parameter("scale", x.shape[1:], init=jnp.ones)
        offset = hk.get_parameter("offset", x.shape[1:], init=jnp.zeros)
        mean = hk.get_state("mean", x.shape[1:], init=jnp.zeros)
        variance = hk.get_state("variance", x.shape[1:], init=jnp.ones)
        if training:
            old, mean, variance = (mean, variance), jnp.mean(x, axis=0), jnp.var(x, axis=0)
            hk.set_state("mean", _DECAY * old[0] + (1 - _DECAY) * mean)
            hk.set_state("variance", _DECAY * old[1] + (1 - _DECAY) * variance)
    return (x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + offset


def rms_norm(x: Array) -> Array:
    """Divides each of N rows by its root mean square. Its F scales have a norm of sqrt(F)."""
    return hk.RMSNorm(-1, eps=1e-6, name=_NORM)(x)


def residual_body(x: Array, width: int, blocks: int, training: bool) -> Array:
    """FlashSAC's body, from [N, F] inputs to [N, width] features. Each block widens four times inside."""
    if training:
        # If all rows are alike, as in a bandit, every batch norm would divide by almost zero, and its running
        # statistics would be useless. Such rows are spread around their value.
        x += jnp.all(x == x[0]) * jnp.sin(jnp.arange(len(x), dtype=x.dtype))[:, None]
    x = linear(batch_norm(x, training), width)
    for _ in range(blocks):
        wide = jax.nn.relu(batch_norm(linear(x, 4 * width), training))
        x += jax.nn.relu(batch_norm(linear(wide, width), training))
    return rms_norm(x)


def _rescaled(module: str, params: dict[str, Array]) -> dict[str, Array]:
    if _LINEAR in module:
        return {**params, "w": _unit_columns(params["w"])}
    factor = jax.lax.rsqrt(sum(jnp.mean(each**2) for each in params.values()) + 1e-12)
    return {name: factor * each for name, each in params.items()}


def rescaling(optimiser: optax.GradientTransformation) -> optax.GradientTransformation:
    """Follows each step of `optimiser` by restoring the norms of this module's layers. Others are left."""

    def update(updates: Tree, params: Tree) -> Tree:
        changed = dict(updates)
        for module, own in params.items():
            if _LINEAR in module or _NORM in module:
                stepped = _rescaled(module, optax.apply_updates(own, updates[module]))  # type: ignore[arg-type]
                changed[module] = jax.tree.map(jnp.subtract, stepped, own)
        return changed

    return optax.chain(optimiser, optax.stateless(update))
