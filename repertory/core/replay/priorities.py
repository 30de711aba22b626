"""The host's side of prioritised replay."""

import dataclasses

import numpy as np

_FLOOR = 1e-4
_DECAY = 0.9


def importance_weights(probabilities: np.ndarray, exponent: float, progress: float) -> np.ndarray:
    """(N P)^-beta over the batch's largest, with beta rising from `exponent` to 1 over the run."""
    return (probabilities / probabilities.min()) ** -(exponent + (1 - exponent) * progress)


@dataclasses.dataclass
class PriorityScale:
    """Keeps new items on the scale of the rest, whatever the size of the task's errors.

    Items of the warm-up enter at 1, before any error is known, so errors are measured in units of the
    first batch's largest. Later items enter at the largest recent priority.
    """

    unit: float = 0.0
    for_new_items: float = 1.0

    def priorities(self, errors: np.ndarray) -> np.ndarray:
        self.unit = self.unit or float(errors.max())
        priorities = errors.astype(np.float64) / (self.unit or 1.0) + _FLOOR
        self.for_new_items = max(_DECAY * self.for_new_items, float(priorities.max()))
        return priorities
