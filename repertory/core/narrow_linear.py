"""A faster linear layer for few outputs, such as the last layer of a value function or a small policy.

XLA's CPU kernels are slow at the two matrix products in such a layer's usual gradient. With one output, they
can take longer than a whole hidden layer. The JVP here is written so that its transpose, the backward pass,
is fast.
"""

import haiku as hk
import jax
import jax.numpy as jnp

from repertory.core.chunk import Array

__all__: list[str] = []

WIDEST = 4


@jax.custom_jvp
def product(x: Array, w: Array) -> Array:
    """`x @ w`, with a custom derivative."""
    return x @ w


@product.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, w), (dx, dw), size = primals, tangents, primals[1].shape[1]
    # In this form the input's gradient is elementwise, so XLA fuses it with the activation's gradient.
    from_x = jnp.stack([jnp.sum(dx * w[:, j], axis=-1) for j in range(size)], axis=-1)
    # In this form the weights' gradient is a few long rows, and never a single row.
    rows = jnp.stack([dw[:, j % size] for j in range(max(2, size))])
    from_w = jnp.einsum("kf,...f->k...", rows, x)
    return product(x, w), from_x + jnp.stack([from_w[j] for j in range(size)], axis=-1)


class Linear(hk.Linear):
    """`hk.Linear` with the same parameters and outputs. It needs a `w_init`."""

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        w = hk.get_parameter("w", (inputs.shape[-1], self.output_size), inputs.dtype, init=self.w_init)
        return product(inputs, w) + hk.get_parameter("b", w.shape[1:], inputs.dtype, init=self.b_init)
