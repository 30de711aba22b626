"""Steps a split of environments into preallocated arrays, and cuts the stream into items.

Consecutive items of an environment overlap, by just enough that no window is skipped or repeated.
"""

import abc
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.acting.runner import Runner, StepRows
from repertory.envs import frame_stack
from repertory.envs.batch import FIRST, LAST, PAUSED, EnvBatch, Envs, Row
from repertory.job.actor_setup import ActorSetup
from repertory.loops.relabelling import Relabeller
from repertory.loops.running_returns import RunningReturns
from repertory.runtime import seeds
from repertory.runtime.nodes import Node


class Rows:
    """Rows of experience. Time is the first dimension, so that a step writes one row of each array.

    Attributes:
        from_envs: the arrays that environments write.
        arrays: those, and the ones that the policy writes.
        for_envs: each row, in the form in which environments write it.
    """

    def __init__(self, policy: StepRows) -> None:
        self.policy = policy
        self.reward, self.discount = np.zeros((2, *policy.step_type.shape), np.float32)
        numbers = policy.step_type, self.reward, self.discount
        self.from_envs = [*numbers, *policy.obs]
        self.arrays = [*self.from_envs, *policy.outputs]
        # Writing one number to a memoryview takes half as long as writing it to a NumPy array.
        self.for_envs = [
            Row._make([*(each[row].data for each in numbers), [each[row] for each in policy.obs]])
            for row in range(len(self.reward))
        ]


class Collector(abc.ABC):
    """A split of environments and its policy's Runner, with the rows of the items in progress."""

    def __init__(
        self, setup: ActorSetup, envs: Envs, runner: Runner, seconds: dict[str, float], seed: int
    ) -> None:
        """`seed` is for any relabelling."""
        self._plan, self._record, self._seconds = setup.plan, setup.record, seconds
        self.envs, self.runner, self._rows = envs, runner, Rows(runner.rows)
        self._running_returns = RunningReturns(setup, len(envs))
        hindsight = setup.plan.hindsight
        self._relabeller = Relabeller(setup, hindsight, envs, seed) if hindsight else None
        self.restart()

    def restart(self) -> None:
        """Drops the items in progress, and starts a new episode in every environment."""
        self._items: list[np.ndarray] = []
        if self._relabeller:
            self._relabeller.restart()
        self.envs.reset_into(self._rows.for_envs[0])

    @abc.abstractmethod
    def collect(self) -> Iterator[None]:
        """Makes the next items. It yields after asking for actions, so that another split can step."""

    def take_items(self) -> list[np.ndarray]:
        """The blocks of items that `collect` has made."""
        items, self._items = self._items, []
        return items

    def _step(self, row: int, into: int, *limits: Any, is_last: bool = False) -> Iterator[None]:
        """Acts on one row, and writes what follows into another."""
        began = time.perf_counter()
        self.runner.start(row, is_last)
        asked = time.perf_counter()
        yield
        resumed = time.perf_counter()
        self.runner.wait()
        chosen = time.perf_counter()
        self.envs.step_into(self._rows.for_envs[into], self._rows.policy.action[row], *limits)
        self._seconds["acting"] += asked - began + chosen - resumed
        self._seconds["env"] += time.perf_counter() - chosen

    def _make_items(self, rows: Rows, which: Any = slice(None)) -> None:
        """Copies the rows of some environments into one item each, and checks that every float is finite."""
        obs, step_type, action, extras, carry = rows.policy
        obs = [each[:, which] for each in obs]
        if self._record.stacked:
            obs = [frame_stack.squeeze(each) for each in obs]
        starts = [each[:: self._plan.stride] for each in carry]
        others = step_type == FIRST, action, rows.reward[1:], rows.discount[1:] == 0, *extras, *starts
        sources, items = [*obs, *(each[:, which] for each in others)], self._record.empty(obs[0].shape[1])
        for name, source, field in zip(self._record.names, sources, self._record.fields(items), strict=True):
            field[...] = source[: field.shape[1]].swapaxes(0, 1)
            if field.dtype.kind == "f" and not np.isfinite(field).all():
                raise FloatingPointError(f"NaN or infinity in {name.replace('obs', 'observation', 1)}.")
        self._running_returns.fill(items, which)
        self._items.append(items)
        if self._relabeller:
            self._items += self._relabeller.follow(items, which)


class _InStep(Collector):
    """For environments that all advance by one row at a time, since a reset takes the place of a step."""

    def restart(self) -> None:
        super().restart()
        self._filled = 0

    def collect(self) -> Iterator[None]:
        span, advance = self._plan.span, self._plan.advance
        for row in range(self._filled, span):
            yield from self._step(row, row + 1, is_last=row + 1 == span)
        self._make_items(self._rows)
        self._filled = span - advance
        for array in self._rows.arrays:
            array[: self._filled + 1] = array[advance:]


class _WholeEpisodes(Collector):
    """Runs one episode in each environment. It waits for all, since the first to end are the shortest."""

    def collect(self) -> Iterator[None]:
        assert isinstance(self.envs, EnvBatch)
        rows, step_type = self._rows, self._rows.policy.step_type
        for array in rows.arrays:
            array[1:] = 0
        step_type[1:], rows.discount[1:] = FIRST, 1  # This gives the padding a weight of zero.
        running, row = list(range(len(self.envs))), 0
        while running:
            yield from self._step(row, row + 1, running, self._plan.span)
            row += 1
            running = [i for i in running if step_type[row, i] != LAST]
        self._make_items(rows)
        self.envs.reset_into(rows.for_envs[0])


class _OutOfStep(Collector):
    """For a batch that cannot step while any of its environments has an episode's end to deal with.

    An episode's last observation has a row of its own, on which the policy acts too. Here the other
    environments pause for that row, so each one fills its item at its own pace. The Runner has only the
    present row, from which each environment's entries are copied to its place in `_kept`.
    """

    def __init__(self, setup: ActorSetup, envs: Envs, runner: Runner, *others: Any) -> None:
        self._kept, self._all = Rows(runner.rows.with_room_for(setup.plan.span + 1)), np.arange(len(envs))
        super().__init__(setup, envs, runner, *others)

    def restart(self) -> None:
        super().restart()
        self._place = np.zeros(len(self.envs), np.intp)
        self._keep(self._kept.from_envs, self._rows.from_envs, self._all)

    def collect(self) -> Iterator[None]:
        plan, made = self._plan, 0
        while made < len(self.envs):
            moved = np.flatnonzero(self._rows.policy.step_type[0] == LAST)
            if len(moved):
                yield from self._act_only(moved)
                self.envs.reset_ended_into(self._rows.for_envs[0])
            else:
                moved = self._all
                self.runner.draw_keys()
                yield from self._step(0, 0)
            self._keep(self._kept.policy.outputs, self._rows.policy.outputs, moved)
            self._place[moved] += 1
            self._keep(self._kept.from_envs, self._rows.from_envs, moved)
            if len(full := np.flatnonzero(self._place == plan.span)):
                if plan.synchronous:
                    yield from self._end_round()
                    return
                self._make_items(self._kept, full)
                made, self._place[full] = made + len(full), plan.span - plan.advance
                for array in self._kept.arrays:
                    array[: plan.span - plan.advance + 1, full] = array[plan.advance :, full]

    def _keep(self, kept: list[np.ndarray], present: list[np.ndarray], which: np.ndarray) -> None:
        places = self._place[which]
        for target, source in zip(kept, present, strict=True):
            target[places, which] = source[0] if which is self._all else source[0, which]

    def _act_only(self, which: np.ndarray, is_last: bool = False) -> Iterator[None]:
        """Acts on the present row, and leaves the memory of all other environments as it was."""
        step_type = self._rows.policy.step_type[0]
        real, step_type[:] = step_type.copy(), PAUSED
        step_type[which] = real[which]
        self.runner.draw_keys()
        self.runner.start(0, is_last)
        yield
        self.runner.wait()
        step_type[:] = real

    def _end_round(self) -> Iterator[None]:
        """Ends every rollout now that the first is full, since no step may be left over for the next round.

        The others end as at a time limit. They are padded with steps of weight zero, which repeat their last
        observation and an action that the policy might take there.
        """
        kept = self._kept
        yield from self._act_only(self._all[:0], is_last=True)
        self._keep(kept.policy.outputs, self._rows.policy.outputs, self._all)
        rows, which = np.nonzero(np.arange(self._plan.span + 1)[:, None] > self._place)
        for array in kept.arrays:
            array[rows, which] = array[self._place[which], which]
        kept.policy.step_type[rows, which], kept.reward[rows, which], kept.discount[rows, which] = FIRST, 0, 1
        self._make_items(kept)
        self._place[:] = 0
        self._keep(kept.from_envs, self._rows.from_envs, self._all)


def create(setup: ActorSetup, node: Node, split: int, envs: Envs, seconds: dict[str, float]) -> Collector:
    """The Collector for one of an actor's splits. It adds the time that it takes to `seconds`."""
    seed = seeds.derive(setup.seed, *node.seed_names, "hindsight", split)
    if not envs.resets_in_step:
        return _OutOfStep(setup, envs, setup.make_runner(node, split, 1), seconds, seed)
    kind = _WholeEpisodes if setup.plan.whole_episodes else _InStep
    return kind(setup, envs, setup.make_runner(node, split, setup.plan.span + 1), seconds, seed)
