"""Sums the numbers in episodes' last `info` on the device."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Array
from repertory.envs import episodes
from repertory.envs.episodes import InfoMeans


class InfoTotals(NamedTuple):
    """By name, the sum and the count of the finite values. `successes` is None if there is no such flag."""

    successes: Array | None
    sums: dict[str, Array]
    counts: dict[str, Array]

    @staticmethod
    def of(info: Mapping[str, Array] | None, ended: Array) -> "InfoTotals":
        """Over the steps that have `ended` an episode."""
        info = info or {}
        counted = {name: ended & jnp.isfinite(values) for name, values in info.items()}
        kept = {name: jnp.where(counted[name], values, 0) for name, values in info.items()}
        flags = episodes.success_flag(kept)
        return InfoTotals(
            None if flags is None else jnp.sum(flags, dtype=jnp.float32),
            {name: jnp.sum(values) for name, values in kept.items()},
            {name: jnp.sum(each, dtype=jnp.float32) for name, each in counted.items()},
        )

    def means(self, episodes: int) -> InfoMeans:
        """On the host."""
        return InfoMeans(
            None if self.successes is None else float(self.successes) / episodes,
            {
                name: float(total / self.counts[name])
                for name, total in self.sums.items()
                if self.counts[name] and np.isfinite(total)
            },
        )
