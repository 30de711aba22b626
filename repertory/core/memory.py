"""Sequence layers that give a network memory: an LSTM and a transformer.

Acting one step at a time gives the same outputs as training on a whole sequence.
"""

from collections.abc import Callable
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array, Tree
from repertory.core.config import MemoryConfig
from repertory.core.errors import UsageError
from repertory.core.task import Task

__all__ = ["Memory", "example", "from_config", "lstm", "one_step", "transformer"]


class Memory(NamedTuple):
    """A sequence layer.

    Attributes:
        start: `N -> carry`, which gives the initial memory of N episodes.
        unroll: a haiku function `(x, first, carry) -> (y, carry)` of [B, T, F] inputs. It resets the memory
            wherever the [B, T] flags in `first` are true.
    """

    start: Callable[[int], Tree]
    unroll: Callable[[Array, Array, Tree], tuple[Array, Tree]]


class _Weights(hk.Module):
    """A bare parameter array. It is a module so that haiku gives each use a name of its own."""

    def __call__(self, shape: tuple[int, ...], init: hk.initializers.Initializer) -> Array:
        return hk.get_parameter("w", shape, init=init)


def lstm(size: int) -> Memory:
    """An LSTM of `size` units.

    Its input is concatenated to its output, so that information that needs no memory can bypass the gates.
    """

    def start(count: int) -> Tree:
        return jnp.zeros((count, size)), jnp.zeros((count, size))

    def unroll(x: Array, first: Array, carry: Tree) -> tuple[Array, Tree]:
        # The inputs' contribution to the gates is one matrix product for all steps. Only the recurrent
        # contribution has to be computed inside the loop.
        from_inputs = hk.Linear(4 * size)(x)
        recurrent = _Weights("lstm")((size, 4 * size), hk.initializers.VarianceScaling())

        def step(carry: Tree, inputs: Tree) -> tuple[Tree, Array]:
            hidden, cell = (jnp.where(inputs[1][:, None], 0.0, part) for part in carry)
            keep, write, new, read = jnp.split(inputs[0] + hidden @ recurrent, 4, axis=1)
            cell = jax.nn.sigmoid(keep + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(read) * jnp.tanh(cell)
            return (hidden, cell), hidden

        carry, y = jax.lax.scan(step, tuple(carry), (from_inputs.swapaxes(0, 1), first.T))
        return jnp.concatenate([y.swapaxes(0, 1), x], axis=2), carry

    return Memory(start, unroll)


def _normalised(x: Array) -> Array:
    return hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)


def _attend(x: Array, cache: Array, age: Array, heads: int) -> Array:
    """Self-attention in which each of [B, T] steps sees itself and earlier steps of its own episode.

    It looks back at most as far as the cache is long. `age` is each step's index in its episode.
    """
    length, window = x.shape[1], cache.shape[1]
    seen = _normalised(jnp.concatenate([cache, x], axis=1))

    def project(inputs: Array) -> Array:
        return hk.Linear(x.shape[2])(inputs).reshape(*inputs.shape[:2], heads, -1)

    query, key, value = project(seen[:, window:]), project(seen), project(seen)
    distance = np.arange(length)[:, None] + window - np.arange(window + length)
    # Positions are relative, so episodes may have any length. Head h initially looks h steps back.
    peaks = -2.0 * np.abs(np.arange(window + 1) - np.arange(heads)[:, None])
    bias = _Weights("position")(peaks.shape, hk.initializers.Constant(peaks))
    logits = jnp.einsum("bthd,bshd->bhts", query, key) / query.shape[3] ** 0.5
    logits += jnp.einsum("hd,tsd->hts", bias, np.float32(distance[..., None] == np.arange(window + 1)))
    visible = (distance >= 0) & (distance <= jnp.minimum(age, window)[:, None, :, None])
    weights = jax.nn.softmax(jnp.where(visible, logits, -1e30))
    return hk.Linear(x.shape[2])(jnp.einsum("bhts,bshd->bthd", weights, value).reshape(x.shape))


def transformer(size: int, layers: int, heads: int, window: int) -> Memory:
    """A causal transformer. Its carry is each layer's last `window` inputs and the episode's step count."""
    if size % heads:
        raise UsageError(f"memory_size ({size}) must be a multiple of attention_heads ({heads}).")

    def start(count: int) -> Tree:
        return jnp.zeros((count, layers, window, size)), jnp.zeros(count, jnp.int32)

    def unroll(x: Array, first: Array, carry: Tree) -> tuple[Array, Tree]:
        (caches, elapsed), steps = carry, jnp.arange(x.shape[1])
        age = steps - jax.lax.cummax(jnp.where(first, steps, -elapsed[:, None]), axis=1)
        x, kept = hk.Linear(size)(x), []
        for layer in range(layers):
            kept.append(jnp.concatenate([caches[:, layer], x], axis=1)[:, -window:])
            x += _attend(x, caches[:, layer], age, heads)
            x += hk.Linear(size)(jax.nn.relu(hk.Linear(2 * size)(_normalised(x))))
        return _normalised(x), (jnp.stack(kept, axis=1), (age[:, -1] + 1).astype(elapsed.dtype))

    return Memory(start, unroll)


def from_config(config: MemoryConfig) -> Memory:
    """Builds the memory that the settings describe. With `memory=None`, it passes its inputs through."""
    if config.memory == "lstm":
        return lstm(config.memory_size)
    if config.memory == "transformer":
        shape = config.attention_layers, config.attention_heads, config.attention_window
        return transformer(config.memory_size, *shape)
    return Memory(lambda count: (), lambda x, first, carry: (x, carry))


def one_step(obs: Tree) -> tuple[Tree, Array]:
    """Turns N observations into sequences of length one, and returns `(obs, first)` for acting.

    `first` is all false, because the actor has already reset the carry of any new episode.
    """
    obs = jax.tree.map(lambda leaf: leaf[:, None], obs)
    return obs, np.zeros(jax.tree.leaves(obs)[0].shape[:2], bool)


def example(task: Task, start: Callable[[int], Tree]) -> tuple[Tree, Array, Tree]:
    """Returns zero-filled `(obs, first, carry)` to initialise a sequence network with. It needs no device."""
    carry = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(lambda: start(1)))
    return *one_step(task.observation), carry
