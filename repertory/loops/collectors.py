"""Collects experience: runs the policy in one split of an actor's environments, and assembles items."""

import abc
import time
from collections.abc import Iterator

import numpy as np

from repertory.acting.actor_setup import ActorSetup, Runner
from repertory.core.sources import why_too_long
from repertory.data import transforms
from repertory.data.items import Assembler, Rows
from repertory.envs.batch import FIRST, PAUSED, Envs, Row
from repertory.runtime import seeds
from repertory.runtime.nodes import Node


class Collector(abc.ABC):
    """A split of environments, its policy's Runner and its Assembler. It adds its time to `seconds`."""

    def __init__(
        self, setup: ActorSetup, node: Node, split: int, envs: Envs, seconds: dict[str, float]
    ) -> None:
        plan = self._plan = setup.plan
        self.envs, self._seconds, self._info_shapes = envs, seconds, setup.env.kept_shapes.values()
        self._why_too_long = why_too_long(plan.source)
        self._cap = plan.span if plan.whole_episodes and not self._why_too_long else None
        self.runner: Runner = setup.make_runner(node, split, plan.span + 1 if envs.in_lock_step else 1)
        seed = seeds.derive(setup.seed, *node.seed_names, "hindsight", split)
        declared = transforms.of_source(plan.source, setup.record, plan.geometry, envs, seed)
        self.assembler = Assembler(self._allocate_rows(), setup.record, plan.geometry, declared)
        self.restart()

    def restart(self) -> None:
        """Drops the items in progress, and starts a new episode in every environment."""
        self.assembler.restart()
        self._start_episodes()

    @abc.abstractmethod
    def collect(self) -> Iterator[None]:
        """Makes the next items. It yields after asking for actions, so that another split can step."""

    @abc.abstractmethod
    def _allocate_rows(self) -> Rows:
        """The rows of the items in progress."""

    def _start_episodes(self) -> None:
        """With whole episodes, each copy plays one. Taking the first to end would favour short episodes."""
        self.envs.restart(self.envs.count if self._plan.whole_episodes else None)

    def _start_next_whole_episodes(self) -> None:
        if self._why_too_long and self.envs.is_playing:
            raise ValueError(self._why_too_long)
        self._start_episodes()

    def _act(self, row: int, is_last: bool = False) -> Iterator[None]:
        began = time.perf_counter()
        self.runner.start(row, is_last)
        asked = time.perf_counter()
        yield
        resumed = time.perf_counter()
        self.runner.wait()
        self._acted = time.perf_counter()
        self._seconds["acting"] += asked - began + self._acted - resumed

    def _count_env_time(self) -> None:
        self._seconds["env"] += time.perf_counter() - self._acted


class _InLockStep(Collector):
    """The fast path: the environments and the policy write straight into the rows of the items."""

    def _allocate_rows(self) -> Rows:
        rows = Rows(self.runner.rows, self._info_shapes)
        # Writing one number to a memoryview takes half as long as writing it to a NumPy array.
        self._for_envs = [
            Row._make([*(numbers.data for numbers in row[:3]), *row[3:]])
            for row in map(rows.for_envs, range(self._plan.span + 1))
        ]
        return rows

    def _start_episodes(self) -> None:
        self.envs.row, self._filled = self._for_envs[0], 0
        super()._start_episodes()

    def collect(self) -> Iterator[None]:
        plan, envs, rows = self._plan, self.envs, self.assembler.rows
        if whole_episodes := plan.whole_episodes:
            for array in rows.arrays:
                array[1:] = 0
            rows.policy.step_type[1:] = FIRST  # This gives the padding a weight of zero.
            rows.discount[1:] = 1
        span = plan.span
        for row in range(self._filled, span):
            yield from self._act(row, is_last=row + 1 == span)
            envs.row = self._for_envs[row + 1]
            envs.step(rows.policy.action[row], self._cap)
            self._count_env_time()
            if whole_episodes and not envs.is_playing:
                break
        self.assembler.cut()
        self._filled = span - plan.advance
        if whole_episodes:
            self._start_next_whole_episodes()


class _OutOfStep(Collector):
    """For games, and vector envs that pause to reset. The Runner has one row, which is copied to items."""

    def _allocate_rows(self) -> Rows:
        self._present = Rows(self.runner.rows, self._info_shapes)
        self.envs.row = self._present.for_envs(0)
        return Rows(
            self.runner.rows.with_room_for(self._plan.span + 1 + Assembler.SPARE_ROWS), self._info_shapes
        )

    def _start_episodes(self) -> None:
        self.assembler.counts[:] = 0
        super()._start_episodes()
        self._add_turns()

    def collect(self) -> Iterator[None]:
        if self._plan.synchronous or self._plan.whole_episodes:
            yield from self._collect_round()
            return
        made = 0
        while made < self.envs.count:
            yield from self._step()
            while len(full := self.assembler.full):
                self.assembler.cut(full)
                made += len(full)

    def _collect_round(self) -> Iterator[None]:
        """Ends every rollout when the first is full, since no step may be left over for the next round."""
        while self.envs.is_playing and not len(self.assembler.full):
            yield from self._step()
        if self.envs.spec.roster is None:
            # The padding gets an action that the policy might take there. PAUSED keeps each carry as it is.
            step_type = self.envs.row.step_type
            real, step_type[:] = step_type.copy(), PAUSED
            self.runner.draw_keys()
            yield from self._act(0, is_last=True)
            step_type[:] = real
            self.assembler.add_actions(self._present, np.arange(len(self.envs)))
        self.assembler.cut_all_short(self._present)
        if self._plan.whole_episodes:
            self._start_next_whole_episodes()

    def _step(self) -> Iterator[None]:
        self.runner.draw_keys()
        yield from self._act(0)
        self.assembler.add_actions(self._present, self.envs.movers)
        self.envs.step(self._present.policy.action[0], self._cap)
        self._add_turns()
        self._count_env_time()

    def _add_turns(self) -> None:
        for moved in self.envs.turns():
            self.assembler.add_turns(self._present, moved)


def create(setup: ActorSetup, node: Node, split: int, envs: Envs, seconds: dict[str, float]) -> Collector:
    """The Collector for one of an actor's splits."""
    return (_InLockStep if envs.in_lock_step else _OutOfStep)(setup, node, split, envs, seconds)
