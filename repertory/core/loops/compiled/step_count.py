"""An exact count of steps on the device. A GPU can take more steps than an int32 holds."""

from typing import NamedTuple

import numpy as np

from repertory.core.chunk import Array

_BASE = 2**24  # A float32 holds every whole number up to this.


class StepCount(NamedTuple):
    """The number `high * 2**24 + low`."""

    high: Array
    low: Array

    @staticmethod
    def of(steps: Array) -> "StepCount":
        """From a whole number, or a list of them, on the host."""
        high, low = np.divmod(np.array(np.minimum(np.array(steps, object), 2**54), np.int64), _BASE)
        return StepCount(high.astype(np.int32), low.astype(np.int32))

    def exact(self) -> Array:
        """The inverse of `of`."""
        return np.asarray(self.high, np.int64) * _BASE + np.asarray(self.low)

    def plus(self, steps: Array) -> "StepCount":
        low = self.low + steps
        return StepCount(self.high + low // _BASE, low % _BASE)

    def minus(self, other: "StepCount") -> Array:
        """The difference as a float32, whose sign is always right."""
        return (self.high - other.high).astype(np.float32) * _BASE + (self.low - other.low).astype(np.float32)

    def as_float(self) -> Array:
        return self.minus(StepCount.of(0))
