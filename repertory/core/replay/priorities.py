"""The part of prioritised replay that runs on the host: importance weights, and errors to priorities."""

import dataclasses

import numpy as np

_FLOOR = 1e-4
_DECAY = 0.9


def importance_weights(probabilities: np.ndarray, exponent: float, progress: float) -> np.ndarray:
    """(N P)^-beta, divided by the batch's largest. Beta rises from `exponent` to 1 over the run."""
    return (probabilities / probabilities.min()) ** -(exponent + (1 - exponent) * progress)


@dataclasses.dataclass
class PriorityScale:
    """Keeps new items' priorities on the same scale as the others', however large the task's errors are.

    Warm-up items are inserted with priority 1, before any error is known. So errors are measured in units of
    the first batch's largest error. Later items are inserted with the largest recent priority.
    """

    unit: float = 0.0
    for_new_items: float = 1.0

    def priorities(self, errors: np.ndarray) -> np.ndarray:
        """Turns a batch's errors into priorities, and updates the priority for new items."""
        self.unit = self.unit or float(errors.max())
        priorities = errors.astype(np.float64) / (self.unit or 1.0) + _FLOOR
        self.for_new_items = max(_DECAY * self.for_new_items, float(priorities.max()))
        return priorities
