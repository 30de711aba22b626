"""A linear layer with few outputs, as a value's or a small policy's last one is.

XLA's CPU kernels are slow at the two products in such a layer's usual gradient: for one output they can
take longer than a whole hidden layer does. Here the derivative is written so that its transpose is fast.
"""

import haiku as hk
import jax
import jax.numpy as jnp

from repertory.core.chunk import Array

WIDEST = 4


@jax.custom_jvp
def product(x: Array, w: Array) -> Array:
    return x @ w


@product.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, w), (dx, dw), size = primals, tangents, primals[1].shape[1]
    # The input's gradient is then elementwise, and joins the activation's.
    from_x = jnp.stack([jnp.sum(dx * w[:, j], axis=-1) for j in range(size)], axis=-1)
    # The weights' gradient is then a few long rows, and never a single one.
    rows = jnp.stack([dw[:, j % size] for j in range(max(2, size))])
    from_w = jnp.einsum("kf,...f->k...", rows, x)
    return product(x, w), from_x + jnp.stack([from_w[j] for j in range(size)], axis=-1)


class Linear(hk.Linear):
    """haiku's, with the same parameters and values. It needs a `w_init`."""

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        w = hk.get_parameter("w", (inputs.shape[-1], self.output_size), inputs.dtype, init=self.w_init)
        return product(inputs, w) + hk.get_parameter("b", w.shape[1:], inputs.dtype, init=self.b_init)
