"""The actor's loop. Each step writes about one item for each of the actor's environments."""

import time

import numpy as np

from repertory.core.loops.actor_presence import HELLO_SECONDS
from repertory.core.loops.rollout import Rollout
from repertory.core.replay import messages
from repertory.core.replay.messages import ParameterHeader
from repertory.core.replay.subscriber import Subscriber
from repertory.core.run.node import JOINED_PREFIX, Node
from repertory.data.replay.service import Client
from repertory.job.actor_setup import ActorSetup

_FLUSH_SECONDS = 0.1


class Actor:
    """Gathers experience with the latest parameters, as far as the rate limiter and the step budget allow."""

    def __init__(self, setup: ActorSetup, node: Node) -> None:
        self._setup, self._plan, self._node = setup, setup.plan, node
        self._rollout = Rollout(setup, node)
        self.finished = False
        self._steps_before = self._joins = 0
        self._is_joined_actor, self._last_hello = node.incarnation.startswith(JOINED_PREFIX), 0.0

    def connect(self, client: Client) -> None:
        """Connects to a replay service, or to the one that replaced it. The counts start again from zero."""
        self._rollout.disconnect()
        self._steps_before, self._items = self.env_steps, 0
        self._client, self._subscriber = client, Subscriber(client, self._setup.decode_params)
        self._filled_groups: set[int] = set()
        self._round, self._joins = -1, self._joins + 1

    @property
    def env_steps(self) -> int:
        return self._rollout.env_steps

    @property
    def count(self) -> dict[str, int]:
        """The steps taken since the last `connect`, under a name unique to this actor and connection."""
        name = f"{self._node.number}/{self._node.incarnation}/{self._joins}"
        return {name: self.env_steps - self._steps_before}

    def step(self) -> bool:
        """Writes one item for each environment if that is allowed, and returns whether it did."""
        flushed = self._client.flush(_FLUSH_SECONDS)
        if not flushed:
            self._client.status()  # Raises if the service is gone, and not just rate-limiting.
            return False
        status = self._subscriber.refresh()
        header = self._subscriber.header
        if header is None or header.finished:
            # A joined actor keeps waiting. Its host's supervisor decides whether the run has ended or only
            # paused.
            self.finished = header is not None and not self._is_joined_actor
            return False
        if self._plan.synchronous:
            group = self._next_group(header)
            if group is not None:
                self._write(header, header.env_steps, group)
            elif self._is_joined_actor and time.monotonic() - self._last_hello > HELLO_SECONDS:
                self._last_hello = time.monotonic()
                self._client.post(messages.encode({"from": self._node.actor_id}))
            return group is not None
        env_steps = header.steps_at_most(status.inserted, self._plan.advance)
        if env_steps >= self._plan.steps:
            return False  # The budget may be used up. The learner will publish the exact count.
        self._write(header, env_steps, 0)
        return True

    def close(self) -> None:
        self._rollout.close()

    def _next_group(self, header: ParameterHeader) -> int | None:
        """Takes the next group of this round's slots that is assigned to this actor and not yet filled."""
        if header.updates != self._round:
            self._round, self._filled_groups = header.updates, set()
        for group, actor in enumerate(header.leases):
            if actor == self._node.actor_id and group not in self._filled_groups:
                self._filled_groups.add(group)
                return group
        return None

    def _write(self, header: ParameterHeader, env_steps: int, group: int) -> None:
        """Gathers one item for each environment, and sends them with an event that reports the progress."""
        if self._setup.has_curriculum:
            self._rollout.change_envs(header.env_changes)
        items = self._rollout.gather(self._subscriber.params, env_steps)
        labels = self._setup.record.labels(items)
        labels["version"], labels["slot"] = header.updates, group * len(items) + np.arange(len(items))
        self._items += len(items)
        ((name, steps),) = self.count.items()
        event = {
            "from": self._node.actor_id,
            "actor": name,
            "env_steps": steps,
            "items": self._items,
            "version": header.updates,
            "episodes": self._rollout.take_episodes(),
            "seconds": dict(self._rollout.seconds),
        }
        self._rollout.seconds.clear()
        # The event is sent first, so that the learner has counted the steps of every item that it can see.
        self._client.post(messages.encode(event))
        self._client.insert(items, header.priority)
