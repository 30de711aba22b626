"""The actor's loop. Each step gathers and writes about one item for each of the actor's environments."""

import collections
import contextlib
import time
from typing import Any

import numpy as np

from repertory.acting.actor_setup import ActorSetup
from repertory.core.chunk import Tree
from repertory.data.replay import service
from repertory.data.replay.service import Client, ParameterHeader, Subscriber
from repertory.envs import curriculum
from repertory.envs.episodes import returns_by
from repertory.loops import collectors
from repertory.loops.metrics import HELLO_SECONDS
from repertory.runtime.nodes import JOINED_PREFIX, Node

_FLUSH_SECONDS = 0.1


class Rollout:
    """An actor's environments and policy, without its client. It has one Collector for each split.

    Attributes:
        seconds: the time spent on acting and on the environments. The caller empties it.
    """

    def __init__(self, setup: ActorSetup, node: Node) -> None:
        self._plan = plan = setup.plan
        self._roster = setup.env.roster
        self.seconds: dict[str, float] = collections.defaultdict(float)
        agents = plan.agents_per_env  # All agents of one game have the same rank.
        places = np.linspace(0, 1, plan.actors * plan.envs_per_actor // agents, dtype=np.float32)
        by_split = np.split(places[node.number :: plan.actors], np.cumsum(setup.splits)[:-1] // agents)
        self._ranks = [np.tile(each, agents) for each in by_split]
        with contextlib.ExitStack() as stack:
            self._collectors = [
                collectors.create(setup, node, split, envs, self.seconds)
                for split, envs in enumerate(setup.envs_by_split(node, stack))
            ]
            if setup.first_params:
                # Act once now, so that the policy compiles while the learner does. The first real step resets
                # the carry.
                self._begin(setup.first_params(), 0)
                for each in self._collectors:
                    each.runner.start(0)
            self.close = stack.pop_all().close
        self._change_applier = curriculum.ChangeApplier(
            each.envs.member(i) for each in self._collectors for i in range(each.envs.count)
        )

    def has_undone_changes(self, text: str) -> bool:
        return self._change_applier.has_undone_changes(text)

    def change_envs(self, text: str) -> None:
        """Applies a curriculum's changes. Any from before the first step reach the first episodes."""
        if self._change_applier.catch_up(text) and not self.env_steps:
            for each in self._collectors:
                each.restart()

    @property
    def env_steps(self) -> int:
        """The number of real steps taken, not counting resets."""
        return sum(each.envs.steps for each in self._collectors)

    def take_episodes(self) -> list[tuple[Any, ...]]:
        """The episodes that ended since the last call, as (return, length, info, group returns, diverged)."""
        groups = self._roster.groups if self._roster and len(self._roster.groups) > 1 else {}
        return [
            (*episode[:3], groups and returns_by(groups, [episode]), episode.has_diverged)
            for each in self._collectors
            for episode in each.envs.episodes.take()
        ]

    def gather(self, params: Tree, env_steps: int) -> np.ndarray:
        """Steps until there are as many items as environments. In a round, each gives exactly one."""
        self._begin(params, env_steps)
        running = collections.deque(each.collect() for each in self._collectors)
        while running:  # The splits alternate. Each yields None while it waits for actions.
            if next(running[0], True):
                running.popleft()
            else:
                running.rotate(-1)
        items = [block for each in self._collectors for block in each.assembler.take_items()]
        return items[0] if len(items) == 1 else np.concatenate(items)

    def disconnect(self) -> None:
        """Drops the connection to a learner that has gone. If it held the carry, all episodes restart."""
        for each in self._collectors:
            if each.runner.disconnect():
                each.restart()

    def _begin(self, params: Tree, env_steps: int) -> None:
        progress = min(1.0, env_steps / self._plan.steps)
        for each, rank in zip(self._collectors, self._ranks, strict=True):
            each.runner.begin_rollout(params, env_steps, progress, rank)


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
                self._client.post(service.encode_message({"from": self._node.actor_id}))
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

    def _gather(self, env_steps: int) -> np.ndarray:
        blocks, count = [], 0
        while not count or (count < self._setup.items_in_a_write and env_steps < self._plan.steps):
            before = self.env_steps
            blocks.append(self._rollout.gather(self._subscriber.params, env_steps))
            count, env_steps = count + len(blocks[-1]), env_steps + self.env_steps - before
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _write(self, header: ParameterHeader, env_steps: int, group: int) -> None:
        """Gathers items, usually one for each environment, and sends them with an event of the progress."""
        if self._setup.has_curriculum:
            if self._rollout.has_undone_changes(header.env_changes):
                # Only new environments are without those changes.
                self._steps_before -= self.env_steps
                self._rollout.disconnect()
                self._rollout.close()
                self._rollout = Rollout(self._setup, self._node)
            self._rollout.change_envs(header.env_changes)
        items = self._gather(env_steps)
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
        self._client.post(service.encode_message(event))
        self._client.insert(items, header.priority)
