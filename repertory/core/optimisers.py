"""Optimisers from settings."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from repertory.core.agent import Context
from repertory.core.chunk import Tree
from repertory.core.config import OptimiserConfig

_SCHEDULES = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
}


def _scale_by_progress(schedule: str) -> optax.GradientTransformationExtraArgs:
    """Follows the run's progress, since the number of updates that a run will make is not known."""

    def update(updates: Tree, state: Tree, params: Tree = None, *, context: Context, **_: Any) -> Any:
        factor = _SCHEDULES[schedule](context.progress)
        return jax.tree.map(lambda update: factor * update, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def from_config(config: OptimiserConfig, eps: float = 1e-8) -> optax.GradientTransformation:
    """Adam, with the config's gradient clipping and schedule."""
    clip = [] if config.max_grad_norm is None else [optax.clip_by_global_norm(config.max_grad_norm)]
    return optax.chain(*clip, optax.adam(config.learning_rate, eps=eps), _scale_by_progress(config.schedule))
