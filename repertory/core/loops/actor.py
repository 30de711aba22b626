"""The actor's loop, one round of writes at a time."""

import time

import numpy as np

from repertory.core.loops.actor_presence import HELLO_SECONDS
from repertory.core.loops.rollout import Rollout
from repertory.core.replay import messages
from repertory.core.replay.messages import ParameterHeader
from repertory.core.replay.service import Client
from repertory.core.replay.subscriber import Subscriber
from repertory.core.run.experiment import Experiment
from repertory.core.run.node import JOINED_PREFIX, Node

_FLUSH_SECONDS = 0.1


class Actor:
    """Gathers experience with the latest parameters, as far as the limiter and the budget allow."""

    def __init__(self, experiment: Experiment, node: Node) -> None:
        self._experiment, self._plan, self._node = experiment, experiment.plan, node
        self._rollout = Rollout(experiment, node)
        self.envs = self._rollout.envs
        self.finished = False
        self._steps_before = self._joins = 0
        self._is_guest, self._greeted = node.incarnation.startswith(JOINED_PREFIX), 0.0

    def join(self, client: Client) -> None:
        """Starts on a replay service, or on the one that has replaced it. Counts start afresh."""
        self._steps_before, self._items = self.envs.steps, 0
        self._client, self._learner = client, Subscriber(client, self._experiment.params)
        self._served: set[int] = set()
        self._round, self._joins = -1, self._joins + 1

    @property
    def count(self) -> dict[str, int]:
        """The steps taken for this service, under a name that no other actor has had."""
        return {
            f"{self._node.number}/{self._node.incarnation}/{self._joins}": self.envs.steps
            - self._steps_before
        }

    def step(self) -> bool:
        """Writes one item for each environment if it may, and says whether it did."""
        flushed = self._client.flush(_FLUSH_SECONDS)
        if not flushed:
            self._client.status()  # Tells a limiter that holds from a service that has gone.
            return False
        status = self._learner.refresh()
        notice = self._learner.notice
        if notice is None or notice.finished:
            # A guest's own supervisor tells an end from a pause.
            self.finished = notice is not None and not self._is_guest
            return False
        if self._plan.synchronous:
            group = self._claim(notice)
            if group is not None:
                self._write(notice, notice.env_steps, group)
            elif self._is_guest and time.monotonic() - self._greeted > HELLO_SECONDS:
                self._greeted = time.monotonic()
                self._client.post(messages.encode({"from": self._node.lease_name}))
            return group is not None
        env_steps = notice.steps_at_most(status.inserted, self._plan.advance)
        if env_steps >= self._plan.steps:
            return False  # The budget may be spent. The learner will publish the true count.
        self._write(notice, env_steps, 0)
        return True

    def close(self) -> None:
        self.envs.close()

    def _claim(self, notice: ParameterHeader) -> int | None:
        if notice.updates != self._round:
            self._round, self._served = notice.updates, set()
        for group, actor in enumerate(notice.leases):
            if actor == self._node.lease_name and group not in self._served:
                self._served.add(group)
                return group
        return None

    def _write(self, notice: ParameterHeader, env_steps: int, group: int) -> None:
        items = self._rollout.gather(self._learner.params, env_steps)
        labels = self._experiment.items.labels(items)
        labels["version"], labels["slot"] = notice.updates, group * len(items) + np.arange(len(items))
        self._items += len(items)
        episodes = self.envs.episodes
        ((name, steps),) = self.count.items()
        event = {
            "from": self._node.lease_name,
            "actor": name,
            "env_steps": steps,
            "items": self._items,
            "version": notice.updates,
            "episodes": [[gained, length] for _, gained, length in episodes],
            "seconds": dict(self._rollout.seconds),
        }
        episodes.clear()
        self._rollout.seconds.clear()
        # The event goes first, so that the learner has heard of the steps in every item that it can see.
        self._client.post(messages.encode(event))
        self._client.insert(items, notice.priority)
