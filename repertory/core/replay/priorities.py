"""Importance weights, and priorities from errors. They serve NumPy arrays and JAX's alike."""

from typing import NamedTuple

import numpy as np

from repertory.core.chunk import Array

_FLOOR = 1e-4
_DECAY = 0.9


def importance_weights(probabilities: Array, exponent: float, progress: Array) -> Array:
    """(N P)^-beta, divided by the batch's largest. Beta rises from `exponent` to 1 over the run."""
    return (probabilities / probabilities.min()) ** -(exponent + (1 - exponent) * progress)


class PriorityScale(NamedTuple):
    """Keeps new items' priorities on the same scale as the others', however large the task's errors are.

    Warm-up items are inserted with priority 1, before any error is known. So errors are measured in units of
    the first batch's largest error. Later items are inserted with the largest recent priority.
    """

    unit: Array = 0.0
    for_new_items: Array = 1.0

    def after(self, errors: Array) -> tuple[Array, "PriorityScale"]:
        """Turns a batch's errors into priorities, and gives the scale that follows from them."""
        xp = np if isinstance(errors, np.ndarray) else errors.__array_namespace__()
        unit = xp.where(self.unit > 0, self.unit, errors.max())
        priorities = errors / xp.where(unit > 0, unit, 1) + _FLOOR
        return priorities, PriorityScale(unit, xp.maximum(_DECAY * self.for_new_items, priorities.max()))
