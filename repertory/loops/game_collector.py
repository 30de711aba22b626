"""Cuts the streams of several games into items. Each stream fills its item at its own pace."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.acting.runner import Runner
from repertory.envs.batch import FIRST
from repertory.envs.games import Games
from repertory.job.actor_setup import ActorSetup
from repertory.loops.collectors import Collector, Rows
from repertory.runtime import seeds
from repertory.runtime.nodes import Node

# In self-play, all of a split's opponents are one earlier version, which is drawn anew after this many steps.
_STEPS_PER_OPPONENT = 64


class GameCollector(Collector):
    """A stream's row runs from one of its agent's turns to the next, and so waits for all of its rewards.

    The Runner has only the present row, from which each stream's entries are copied to its place in `_kept`.
    An opponent's rows are not kept. `_row_counts` counts the rows that each stream has.
    """

    def __init__(
        self, setup: ActorSetup, games: Games, runner: Runner, seconds: dict[str, float], seed: int
    ) -> None:
        self._games, self._random = games, np.random.default_rng(seed)
        # A stream may get an episode's last turn and the next one's first at once, and so needs a spare row.
        self._kept = Rows(runner.rows.with_room_for(setup.plan.span + 3))
        self._present = [each[0] for each in runner.rows.obs]
        self._version = self._steps = 0
        if games.roster.pool:
            games.choose_opponent = self._choose_opponent
        envs: Any = games
        super().__init__(setup, envs, runner, seconds, seed)

    def restart(self) -> None:
        self._items = []
        self._start_episodes()

    def collect(self) -> Iterator[None]:
        plan, made = self._plan, 0
        if plan.synchronous or plan.whole_episodes:
            while self._games.is_playing and self._row_counts.max() <= plan.span:
                yield from self._step_games()
            self._end_round()
            return
        while made < self._games.count:
            yield from self._step_games()
            while len(full := np.flatnonzero(self._row_counts > plan.span)):
                self._make_items(self._kept, full)
                made += len(full)
                self._drop_first(full, plan.advance)

    def _start_episodes(self) -> None:
        self._row_counts = np.zeros(len(self._games), np.intp)
        self._games.restart([1] * self._games.count if self._plan.whole_episodes else None)
        self._keep_turns()

    def _choose_opponent(self) -> str | None:
        roster = self._games.roster
        return (
            None if self._random.random() < roster.latest_share else roster.agents[self._random.integers(2)]
        )

    def _step_games(self) -> Iterator[None]:
        games, policy, began = self._games, self._rows.policy, time.perf_counter()
        policy.step_type[0] = games.step_type
        self.runner.draw_keys()
        self.runner.start(0)
        asked = time.perf_counter()
        yield
        resumed = time.perf_counter()
        self.runner.wait()
        chosen = time.perf_counter()
        movers = np.flatnonzero(games.is_to_move & ~games.is_opponent)
        self._keep(
            self._kept.policy.outputs,
            [each[0] for each in policy.outputs],
            movers,
            self._row_counts[movers] - 1,
        )
        games.step(games.by_agent(policy.action[0]), self._plan.span if self._plan.whole_episodes else None)
        if games.roster.pool and self._steps % _STEPS_PER_OPPONENT == 0:
            self._version = 1 + int(self._random.integers(games.roster.pool))
        self._steps += 1
        self._keep_turns()
        self._seconds["acting"] += asked - began + chosen - resumed
        self._seconds["env"] += time.perf_counter() - chosen

    def _keep_turns(self) -> None:
        """A row gets the policy's latest outputs at once, since an episode's last row never gets its own."""
        games = self._games
        for moved in games.turns():
            games.write_rows(self._present, self._version or 1)
            own = moved[~games.is_opponent[moved]]
            self._keep(self._kept.arrays, self._latest(), own, self._row_counts[own])
            self._row_counts[own] += 1

    def _latest(self) -> list[np.ndarray]:
        games, outputs = self._games, [each[0] for each in self._rows.policy.outputs]
        return [games.step_type, games.reward, games.discount, *self._present, *outputs]

    def _keep(
        self, kept: list[np.ndarray], present: list[np.ndarray], which: np.ndarray, places: Any
    ) -> None:
        for target, source in zip(kept, present, strict=True):
            target[places, which] = source[which]

    def _drop_first(self, which: np.ndarray, count: int) -> None:
        for array in self._kept.arrays:
            array[:-count, which] = array[count:, which]
        self._row_counts[which] -= count

    def _end_round(self) -> None:
        """Ends every rollout now that the first is full. The others end as at a time limit, and are padded.

        A stream's last row also begins its next rollout. So a move that still awaits its reward is learned
        from in the next round, with the log-probability that it was chosen with.
        """
        kept, span, empty = self._kept, self._plan.span, np.flatnonzero(self._row_counts == 0)
        self._keep(kept.arrays, self._latest(), empty, 0)
        last, streams = np.clip(self._row_counts - 1, 0, span), np.arange(len(self._row_counts))
        following = [
            np.stack([array[np.minimum(last + row, span + 2), streams] for row in range(3)])
            for array in kept.arrays
        ]
        rows, which = np.nonzero(np.arange(span + 1)[:, None] > last)
        for array in kept.arrays:
            array[rows, which] = array[last[which], which]
        kept.policy.step_type[rows, which], kept.reward[rows, which], kept.discount[rows, which] = FIRST, 0, 1
        self._make_items(kept)
        for array, own in zip(kept.arrays, following, strict=True):
            array[:3] = own
        self._row_counts -= last
        if self._plan.whole_episodes:
            self._start_episodes()


def create(setup: ActorSetup, node: Node, split: int, games: Any, seconds: dict[str, float]) -> Collector:
    """Does what `collectors.create` does, for Games."""
    seed = seeds.derive(setup.seed, *node.seed_names, "opponents", split)
    return GameCollector(setup, games, setup.make_runner(node, split, 1), seconds, seed)
