"""Computes the running returns that `Replay.running_return` asks for, in the items that an actor makes."""

from typing import Any

import numpy as np

from repertory.core.sources import RUNNING_RETURN
from repertory.job.actor_setup import ActorSetup

_FIELD = f"extras[{RUNNING_RETURN!r}]"


class RunningReturns:
    """Follows `count` streams of items. It does nothing unless the agent's source asks for it."""

    def __init__(self, setup: ActorSetup, count: int) -> None:
        self._record, self._advance = setup.record, setup.plan.advance
        self._discount = setup.plan.return_discount
        self._before_next_item = np.zeros(count, np.float32)

    def fill(self, items: np.ndarray, which: Any = slice(None)) -> None:
        """Writes the returns into `items`, which are the next item of each of the streams `which`."""
        if self._discount is None:
            return
        fields = self._record.by_name(items)
        total, returns = self._before_next_item[which], fields[_FIELD]
        for row in range(returns.shape[1]):
            total = np.where(fields["first"][:, row], 0, self._discount * total) + fields["reward"][:, row]
            returns[:, row] = total
        self._before_next_item[which] = returns[:, self._advance - 1]
