"""The numbers in an episode's last `info`, and what they say about its success."""

import contextlib
import math
import numbers
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_SUCCESS_KEYS = ("is_success", "success")


def is_number(value: Any) -> bool:
    """Whether a value is one real number or flag, or an array that holds only one."""
    if isinstance(value, numbers.Real):
        return True
    return getattr(value, "size", None) == 1 and getattr(getattr(value, "dtype", None), "kind", "?") in "biuf"


def numbers_in(info: Any) -> dict[str, float]:
    """The finite numbers at the top level of an `info`. Everything else is left out."""
    found = {}
    for key, value in info.items() if info and isinstance(info, Mapping) else ():
        if is_number(value):
            with contextlib.suppress(OverflowError):
                if math.isfinite(number := float(value.item() if hasattr(value, "item") else value)):
                    found[str(key).encode(errors="replace").decode()] = number
    return found


def success_flag(info: Mapping[str, Any]) -> Any:
    """Whether the episode succeeded, or None if its numbers do not say. They may be JAX arrays."""
    return next((info[key] != 0 for key in _SUCCESS_KEYS if key in info), None)


class InfoMeans(NamedTuple):
    """What the last `info` of several episodes comes to.

    Attributes:
        success_rate: the share that succeeded, or None if none of them has a flag. One without a flag counts
            as a failure, since some environments set it only on success.
        means: each number's mean, over the episodes that have it.
    """

    success_rate: float | None
    means: dict[str, float]

    @staticmethod
    def of(infos: Iterable[Mapping[str, float]]) -> "InfoMeans":
        infos = list(infos)
        flags = [success_flag(info) for info in infos]
        values = {key: [info[key] for info in infos if key in info] for key in set().union(*infos)}
        return InfoMeans(
            None if set(flags) <= {None} else sum(map(bool, flags)) / len(flags),
            {key: statistics.mean(values[key]) for key in sorted(values)},
        )

    def as_metrics(self, success_name: str, prefix: str) -> dict[str, float]:
        success = {} if self.success_rate is None else {success_name: self.success_rate}
        return {**success, **{prefix + key: mean for key, mean in self.means.items()}}
