"""An actor's environments and policy, from which it gathers items."""

import collections
import contextlib
from typing import Any

import numpy as np

from repertory.core.chunk import Tree
from repertory.core.run.node import Node
from repertory.envs import curriculum, playing
from repertory.envs.batch import Finished
from repertory.job.actor_setup import ActorSetup
from repertory.loops import collectors, game_collector


class Rollout:
    """Has a Collector for each split of environments, and lets them take turns.

    Attributes:
        seconds: the time spent on acting and on the environments. The caller empties it.
    """

    def __init__(self, setup: ActorSetup, node: Node) -> None:
        self._plan = plan = setup.plan
        self.seconds: dict[str, float] = collections.defaultdict(float)
        agents = len(plan.roster.agents) if plan.roster else 1  # All agents of one game have the same rank.
        places = np.linspace(0, 1, plan.actors * plan.envs_per_actor // agents, dtype=np.float32)
        by_split = np.split(places[node.number :: plan.actors], np.cumsum(setup.splits)[:-1] // agents)
        self._ranks = [np.tile(each, agents) for each in by_split]
        with contextlib.ExitStack() as stack:
            self._collectors = [
                (game_collector if plan.roster else collectors).create(setup, node, split, envs, self.seconds)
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
            each.envs.member(i) for each in self._collectors for i in range(len(each.envs))
        )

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
        """The episodes that ended since the last call, each as (return, length, info, group returns)."""
        finished = [
            (*episode[1:4], self._by_group(episode))
            for each in self._collectors
            for episode in each.envs.episodes
        ]
        for each in self._collectors:
            each.envs.episodes.clear()
        return finished

    def gather(self, params: Tree, env_steps: int) -> np.ndarray:
        """Steps until there are as many items as environments. In a round, each gives exactly one."""
        self._begin(params, env_steps)
        turns = collections.deque(each.collect() for each in self._collectors)
        while turns:
            if next(turns[0], True):
                turns.popleft()
            else:
                turns.rotate(-1)
        items = [block for each in self._collectors for block in each.take_items()]
        return items[0] if len(items) == 1 else np.concatenate(items)

    def disconnect(self) -> None:
        """Lets go of a learner that has gone. If it held the policy's memory, every episode starts again."""
        for each in self._collectors:
            if each.runner.disconnect():
                each.restart()

    def _by_group(self, episode: Finished) -> dict[str, float]:
        roster = self._plan.roster
        return playing.returns_by(roster.groups, [episode]) if roster and len(roster.groups) > 1 else {}

    def _begin(self, params: Tree, env_steps: int) -> None:
        progress = min(1.0, env_steps / self._plan.steps)
        for each, rank in zip(self._collectors, self._ranks, strict=True):
            each.runner.begin_rollout(params, env_steps, progress, rank)
