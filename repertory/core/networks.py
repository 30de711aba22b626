"""The building blocks of the default networks. Those with parameters must run inside a haiku function."""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from repertory.core import accelerator, critic_keys, distributions, encoders
from repertory.core.chunk import Array, Chunk, Tree
from repertory.core.config import NetworkConfig
from repertory.core.distributions import MixedPolicy, forbid, within_mask
from repertory.core.encoders import critic_features, features
from repertory.core.errors import UsageError
from repertory.core.maths import distrax
from repertory.core.nets import with_mode
from repertory.core.spaces import MixedActions, pick

__all__ = [
    "FORBIDDEN",
    "action_distribution",
    "at_steps",
    "body",
    "critic_body",
    "critic_features",
    "critics",
    "features",
    "flat",
    "for_critic",
    "for_policy",
    "forbid",
    "head",
    "mean_of_critics",
    "mlp",
    "over_time",
    "split_state",
    "squashed",
    "torso",
    "within_mask",
]

FORBIDDEN = distributions.FORBIDDEN
"""The logit or the value of an action that a mask forbids.

It is finite, so that a probability of zero times its logarithm is zero and not NaN.
"""

_NARROW = 4  # A head with at most this many outputs is a `_NarrowLinear`.


def mlp(x: Array, hidden: Sequence[int], activation: str = "relu", layer_norm: bool = False) -> Array:
    """Hidden layers of the given widths, each followed by the activation. There is no output layer."""
    # tanh saturates, so it needs initial weights that preserve the signal's scale. The other activations
    # train well from small weights.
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
    space: spaces.Space,
    obs: Tree,
    hidden: Sequence[int],
    activation: str = "relu",
    layer_norm: bool = False,
    encoder: str = "auto",
) -> Array:
    """The default body of a network: an encoder and an MLP, from N observations of any space to [N, F]."""
    return mlp(features(space, obs, encoder), hidden, activation, layer_norm)


def body(config: NetworkConfig, space: spaces.Space, obs: Tree) -> Array:
    """Calls `torso` with the encoder and the layers that the settings describe."""
    return torso(space, obs, config.hidden, config.activation, config.layer_norm, config.encoder)


def split_state(space: spaces.Space, obs: Tree) -> tuple[Tree, Tree]:
    """N observations as the part that a policy may see, and the part that only a critic may.

    That is the one critic key's value, or a game's state. With several it is a dict, and with none, None.
    """
    hidden = critic_keys.paths(space)
    if isinstance(obs, dict) and critic_keys.STATE_KEY in obs and (critic_keys.STATE_KEY,) not in hidden:
        raise UsageError("Call task.require_state() before you read task.observation_space.")
    if not hidden:
        return obs, None
    own, parts = critic_keys.without(hidden, obs), {path[-1]: pick(obs, path) for path in hidden}
    is_wrapped = own.keys() == {"observation"} and critic_keys.STATE_KEY in parts
    return own["observation"] if is_wrapped else own, parts if len(parts) > 1 else parts.popitem()[1]


def critic_body(config: NetworkConfig, space: spaces.Space, obs: Tree) -> Array:
    """Does what `body` does, but also reads the critic keys, and any state from `Task.require_state`."""
    x = critic_features(space, obs, config.encoder)
    return mlp(x, config.hidden, config.activation, config.layer_norm)


def for_policy(space: spaces.Space, network: Any) -> Any:
    """A network of the user's that chooses actions, called without the critic keys. None stays None."""
    hidden = critic_keys.paths(space, with_state=False)

    def blind(obs: Tree, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        return with_mode(network, training)(critic_keys.without(hidden, obs), *args, **kwargs)

    return blind if network and hidden else network


def for_critic(space: spaces.Space, network: Any) -> Any:
    """A user's critic, in which `features`, `torso` and `body` read the critic keys. None stays None."""

    def privileged(*args: Any, training: bool = False, **kwargs: Any) -> Any:
        with encoders.in_a_critic():
            return with_mode(network, training)(*args, **kwargs)

    return privileged if network and critic_keys.paths(space, with_state=False) else network


def critics(config: NetworkConfig, space: spaces.Space, count: int, obs: Tree, action: Array) -> Array:
    """[N, count] action values, from `count` MLPs that share only the image encoder, if there is one."""
    x = jnp.concatenate([critic_features(space, obs, config.encoder), action], axis=1)
    bodies = [mlp(x, config.hidden, config.activation, config.layer_norm) for _ in range(count)]
    return jnp.concatenate([head(each, 1, 0.5) for each in bodies], axis=1)


def mean_of_critics(net: Any, obs: Tree, action: Array) -> Array:
    """The [N] means of the values that `net.critic` gives, as the `critic` of `Trainer.declare`."""
    return net.critic(obs, action).reshape(len(action), -1).mean(axis=1)


@jax.custom_jvp
def _narrow_product(x: Array, w: Array) -> Array:
    return x @ w


@_narrow_product.defjvp
def _narrow_product_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, w), (dx, dw), size = primals, tangents, primals[1].shape[1]
    if accelerator.in_use():
        return _narrow_product(x, w), dx @ w + x @ dw
    # In this form the input's gradient is elementwise, so XLA fuses it with the activation's gradient.
    from_x = jnp.stack([jnp.sum(dx * w[:, j], axis=-1) for j in range(size)], axis=-1)
    # In this form the weights' gradient is a few long rows, and never a single row.
    rows = jnp.stack([dw[:, j % size] for j in range(max(2, size))])
    from_w = jnp.einsum("kf,...f->k...", rows, x)
    return _narrow_product(x, w), from_x + jnp.stack([from_w[j] for j in range(size)], axis=-1)


class _NarrowLinear(hk.Linear):
    """`hk.Linear` with the same parameters and outputs, and a faster gradient when it has few outputs.

    XLA's CPU kernels are slow at the two matrix products in such a layer's usual gradient. The JVP here is
    written so that its transpose, the backward pass, is fast. See "Speed tricks" in docs/benchmarks.md.
    """

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        w = hk.get_parameter("w", (inputs.shape[-1], self.output_size), inputs.dtype, init=self.w_init)
        return _narrow_product(inputs, w) + hk.get_parameter("b", w.shape[1:], inputs.dtype, init=self.b_init)


def head(x: Array, size: int, gain: float = 1.0) -> Array:
    """A linear output layer of `size` units. A small `gain` makes its initial outputs close to zero."""
    layer = _NarrowLinear if size <= _NARROW else hk.Linear
    return layer(size, w_init=hk.initializers.VarianceScaling(gain**2, "fan_in", "uniform"), name="linear")(x)


def action_distribution(
    space: Any, x: Array, log_std: float = 0.0, full_covariance: bool = False, scale: Sequence[float] = ()
) -> Any:
    """A policy head: a distrax distribution over actions in `space`, from [N, F] features `x`.

    Its `log_prob` gives one number for each whole action. A discrete distribution starts close to uniform. A
    Box gets a Gaussian whose standard deviation starts at `exp(log_std)` and does not depend on `x`. If
    `scale` is given, as `task.action_scale`, it multiplies each dimension of that Gaussian. MixedActions get
    both heads, as the `continuous` and `discrete` fields of one distribution.
    """
    if isinstance(space, MixedActions):
        continuous = action_distribution(space.continuous, x, log_std, full_covariance, scale)
        return MixedPolicy(continuous, action_distribution(space.discrete, x))
    if isinstance(space, spaces.Discrete):
        return distrax.Categorical(logits=head(x, int(space.n), 0.01))
    if isinstance(space, spaces.Box):
        gaussian = _gaussian(x, space.shape[0], log_std, full_covariance)
        if len(scale) == 0:
            return gaussian
        return distrax.Transformed(gaussian, distrax.DiagLinear(jnp.array(scale, jnp.float32)))
    sizes = space.nvec if isinstance(space, spaces.MultiDiscrete) else np.full(space.shape, 2)
    widest = int(sizes.max())
    logits = head(x, sizes.size * widest, 0.01).reshape(len(x), *sizes.shape, widest)
    logits = jnp.where(np.arange(widest) < sizes[..., None], logits, FORBIDDEN)
    return distrax.Independent(distrax.Categorical(logits=logits), sizes.ndim)


def _gaussian(x: Array, size: int, log_std: float, full_covariance: bool) -> Any:
    mean = head(x, size, 0.01)
    std = jnp.exp(hk.get_parameter("log_std", (size,), init=hk.initializers.Constant(log_std)))
    if not full_covariance:
        return distrax.Independent(distrax.Normal(mean, std), 1)
    mixing = hk.get_parameter("mixing", (size, size), init=jnp.zeros)
    return distrax.MultivariateNormalTri(mean, std[:, None] * (jnp.eye(size) + jnp.tril(mixing, -1)))


def squashed(gaussian: Any) -> Any:
    """The distribution of tanh(u), over whole actions, where u follows the actor's Gaussian."""
    return distrax.Transformed(gaussian, distrax.Block(distrax.Tanh(), 1))


def flat(tree: Tree) -> Tree:
    """Merges the first two dimensions of every array, from [B, T, ...] to [B x T, ...]."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def over_time(function: Any, *trees: Tree) -> Tree:
    """Applies a function of [N, ...] arrays to [B, T, ...] arrays, and returns [B, T, ...] results."""
    leading = jax.tree.leaves(trees)[0].shape[:2]
    output = function(*flat(trees))
    return jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), output)


def at_steps(function: Any, chunk: Chunk) -> Tree:
    """Applies `function(obs, action)`, which takes N of each, to a chunk's [B, T] steps."""
    return over_time(function, jax.tree.map(lambda leaf: leaf[:, :-1], chunk.obs), chunk.action)
