"""Optimisers from settings. Schedules read the Context, so they need no count of updates to come."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from repertory.core.agent import Context
from repertory.core.chunk import Array, Tree
from repertory.core.config import OptimiserConfig

__all__ = ["from_config", "norm"]

_SCHEDULES = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
}
_GAIN = 0.01


def _scaled(updates: Tree, factor: Array) -> Tree:
    return jax.tree.map(lambda update: factor * update, updates)


def norm(tree: Tree) -> Array:
    """The global norm. On the CPU, XLA sums a matrix far faster as a product with ones on its right."""

    def squares(leaf: Array) -> Array:
        return jnp.sum(leaf**2 @ jnp.ones(leaf.shape[-1]) if leaf.ndim > 1 else leaf**2)

    return jnp.sqrt(sum(map(squares, jax.tree.leaves(tree))))


def _clip(most: float) -> optax.GradientTransformation:
    """As optax's, but with the norm that the Trainer logs, so that it is worked out once."""
    return optax.stateless(lambda updates, params: _scaled(updates, most / jnp.maximum(norm(updates), most)))


def _scale_by_progress(schedule: str) -> optax.GradientTransformationExtraArgs:
    def update(updates: Tree, state: Tree, params: Tree = None, *, context: Context, **_: Any) -> Any:
        return _scaled(updates, _SCHEDULES[schedule](context.progress)), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


class _Plateau(NamedTuple):
    evaluations: Array
    best: Array
    stalled: Array
    factor: Array


def _scale_on_plateau(patience: int) -> optax.GradientTransformationExtraArgs:
    """Halves the step after `patience` evaluations that gain under 1% of the best one's size."""

    def init(params: Tree) -> _Plateau:
        return _Plateau(jnp.int32(0), jnp.float32(0), jnp.int32(0), jnp.float32(1))

    def update(updates: Tree, old: Any, params: Tree = None, *, context: Context, **_: Any) -> Any:
        # The margin is added. Multiplied, it would point the wrong way for negative returns.
        gained = (old.evaluations == 0) | (context.score > old.best + _GAIN * jnp.abs(old.best))
        stalled = jnp.where(gained, 0, old.stalled + 1)
        new = _Plateau(
            evaluations=jnp.int32(context.evaluations),
            best=jnp.where(gained, context.score, old.best),
            stalled=stalled % patience,
            factor=jnp.where(stalled == patience, old.factor / 2, old.factor),
        )
        state = jax.tree.map(lambda a, b: jnp.where(context.evaluations > old.evaluations, a, b), new, old)
        return _scaled(updates, state.factor), state

    return optax.GradientTransformationExtraArgs(init, update)


def from_config(config: OptimiserConfig, eps: float = 1e-8) -> optax.GradientTransformation:
    """Accumulation, then clipping, then the optimiser, then the schedule."""
    rate, momentum = config.learning_rate, config.momentum
    optimiser: Any = {
        "adam": lambda: optax.adam(rate, momentum, eps=eps),
        "adamw": lambda: optax.adamw(rate, momentum, eps=eps, weight_decay=config.weight_decay),
        "rmsprop": lambda: optax.rmsprop(rate, decay=0.99, eps=eps, eps_in_sqrt=False),
        "sgd": lambda: optax.sgd(rate, momentum or None),
        "adafactor": lambda: optax.adafactor(rate),
    }[config.optimiser]()
    if config.max_grad_norm is not None:
        optimiser = optax.chain(_clip(config.max_grad_norm), optimiser)
    if config.accumulate > 1:
        optimiser = optax.MultiSteps(optimiser, config.accumulate).gradient_transformation()
    if config.schedule == "plateau":
        return optax.chain(optimiser, _scale_on_plateau(config.patience))
    return optax.chain(optimiser, _scale_by_progress(config.schedule))
