"""Builds optimisers from settings. Schedules read the Context, so they need no total number of updates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from repertory.core import accelerator
from repertory.core.agent import Context
from repertory.core.chunk import Array, Tree
from repertory.core.config import OptimiserConfig
from repertory.core.errors import UsageError

__all__ = ["AdaptiveRate", "from_config", "norm"]

_SCHEDULES = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
}
_MIN_IMPROVEMENT = 0.01
_ADAPTIVE_RATES, _ADAPTIVE_KL = (1e-5, 1e-2), 0.01


def _scaled(updates: Tree, factor: Array) -> Tree:
    # With jax_enable_x64 the factor may be float64, which would widen the updates and the optimiser's state.
    return jax.tree.map(
        lambda update: jnp.asarray(factor, jnp.promote_types(update.dtype, jnp.float32)) * update, updates
    )


def norm(tree: Tree) -> Array:
    """The global L2 norm of a tree of arrays."""

    def squares(leaf: Array) -> Array:
        # On the CPU, jax 0.6 sums a matrix far faster if it is first multiplied by a vector of ones.
        is_slow_to_sum = leaf.ndim > 1 and jax.__version_info__ < (0, 8)
        return jnp.sum(leaf**2 @ jnp.ones(leaf.shape[-1]) if is_slow_to_sum else leaf**2)

    leaves = accelerator.joined(tree)[0] if accelerator.in_use() else jax.tree.leaves(tree)
    return jnp.sqrt(sum(map(squares, leaves)))


def _clip(max_norm: float) -> optax.GradientTransformation:
    """Clips by global norm, as optax does, but with the norm that the Trainer logs, to compute it once."""
    return optax.stateless(
        lambda updates, params: _scaled(updates, max_norm / jnp.maximum(norm(updates), max_norm))
    )


def _scale_by_progress(schedule: str, final_share: float) -> optax.GradientTransformationExtraArgs:
    def update(updates: Tree, state: Tree, params: Tree = None, *, context: Context, **_: Any) -> Any:
        factor = _SCHEDULES[schedule](context.progress)
        return _scaled(updates, final_share + (1 - final_share) * factor if final_share else factor), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


class _Plateau(NamedTuple):
    evaluations: Array
    best: Array
    stalled: Array
    factor: Array


def _scale_on_plateau(patience: int) -> optax.GradientTransformationExtraArgs:
    """Halves the learning rate after `patience` evaluations that beat the best score by under 1%."""

    def init(params: Tree) -> _Plateau:
        return _Plateau(jnp.int32(0), jnp.float32(0), jnp.int32(0), jnp.float32(1))

    def update(updates: Tree, old: Any, params: Tree = None, *, context: Context, **_: Any) -> Any:
        # The margin is added, because multiplying by 1.01 would lower a negative score.
        improved = (old.evaluations == 0) | (context.score > old.best + _MIN_IMPROVEMENT * jnp.abs(old.best))
        stalled = jnp.where(improved, 0, old.stalled + 1)
        new = _Plateau(
            evaluations=jnp.int32(context.evaluations),
            best=jnp.where(improved, context.score, old.best),
            stalled=stalled % patience,
            factor=jnp.where(stalled == patience, old.factor / 2, old.factor),
        )
        state = jax.tree.map(lambda a, b: jnp.where(context.evaluations > old.evaluations, a, b), new, old)
        return _scaled(updates, state.factor), state

    return optax.GradientTransformationExtraArgs(init, update)


class AdaptiveRate(NamedTuple):
    """The state of the adaptive schedule."""

    learning_rate: Array


def _scale_by_kl(first_rate: float, target_kl: float) -> optax.GradientTransformationExtraArgs:
    """rsl_rl's rule, before each step: the rate falls above twice the target, and rises below half."""
    low, high = min(first_rate, _ADAPTIVE_RATES[0]), max(first_rate, _ADAPTIVE_RATES[1])

    def update(updates: Tree, old: Any, params: Tree = None, *, context: Context, **_: Any) -> Any:
        if "kl" not in (context.metrics or {}):
            raise UsageError("The adaptive schedule needs a loss that reports the metric `kl`.")
        kl = jnp.mean(context.metrics["kl"])  # type: ignore[index]
        factor = jnp.where(kl > 2 * target_kl, 1 / 1.5, jnp.where((kl > 0) & (kl < target_kl / 2), 1.5, 1))
        rate = jnp.clip(old.learning_rate * factor, low, high).astype(jnp.float32)
        return _scaled(updates, rate / first_rate), AdaptiveRate(rate)

    return optax.GradientTransformationExtraArgs(lambda params: AdaptiveRate(jnp.float32(first_rate)), update)


def from_config(
    config: OptimiserConfig, eps: float = 1e-8, final_share: float = 0.0
) -> optax.GradientTransformation:
    """Builds the optimiser that the settings describe. `eps` is the epsilon of RMSProp or of any Adam.

    Gradients are accumulated, then clipped, then passed to the optimiser, and the schedule scales the result.
    A linear or cosine schedule ends at `final_share` of the learning rate.
    """
    rate, momentum = config.learning_rate, config.momentum
    optimiser: Any = {
        "adam": lambda: optax.adam(rate, momentum, eps=eps),
        "adamw": lambda: optax.adamw(rate, momentum, eps=eps, weight_decay=config.weight_decay),
        "radam": lambda: optax.radam(rate, momentum, eps=eps),
        "rmsprop": lambda: optax.rmsprop(rate, decay=0.99, eps=eps, eps_in_sqrt=False),
        "sgd": lambda: optax.sgd(rate, momentum or None),
        "adafactor": lambda: optax.adafactor(rate),
    }[config.optimiser]()
    if config.max_grad_norm is not None:
        optimiser = optax.chain(_clip(config.max_grad_norm), optimiser)
    if config.accumulate > 1:
        optimiser = optax.MultiSteps(optimiser, config.accumulate).gradient_transformation()
    if config.schedule == "adaptive":
        if not hasattr(config, "target_kl"):
            raise UsageError("The adaptive schedule is for an agent with the setting target_kl, such as ppo.")
        return optax.chain(optimiser, _scale_by_kl(rate, config.target_kl or _ADAPTIVE_KL))
    if config.schedule == "plateau":
        return optax.chain(optimiser, _scale_on_plateau(config.patience))
    return optax.chain(optimiser, _scale_by_progress(config.schedule, final_share))
