"""Serves `Replay.hindsight`: puts episodes together from an actor's items, and makes items of their copies.

Rows are kept as a dict of arrays with time first, under the names of the item's fields.
"""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.core import spaces
from repertory.core.hindsight import Episode, GoalFunctions, Hindsight, Stretch
from repertory.envs.batch import Envs
from repertory.job.actor_setup import ActorSetup
from repertory.loops.running_returns import RunningReturns
from repertory.runtime.nodes import note_progress

_Rows = dict[str, np.ndarray]
# A longer episode is relabelled in parts, so that one that never ends is neither held nor left out.
_LONGEST_EPISODE = 10_000


def _joined(parts: list[_Rows]) -> _Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _cut(rows: _Rows, start: int, stop: int | None = None) -> _Rows:
    return {name: array[start:stop] for name, array in rows.items()}


def _check(stretch: Stretch, episode: Episode) -> None:
    shapes, goal = [np.shape(each) for each in stretch[1:]], episode.desired.shape[1:]
    if shapes != [goal, *[(np.size(stretch.reward),)] * 2]:
        raise ValueError(
            f"A Stretch needs a goal of shape {goal}, and a reward and a terminal flag for each step. "
            f"Their shapes are {shapes}."
        )
    if not 0 <= stretch.start < stretch.start + len(stretch.reward) <= len(episode.reward):
        raise ValueError(
            f"A Stretch of {len(stretch.reward)} steps from step {stretch.start} does not lie in its episode "
            f"of {len(episode.reward)}."
        )
    if not (np.isfinite(stretch.reward).all() and np.isfinite(stretch.goal).all()):
        raise FloatingPointError("NaN or infinity in a Stretch's reward or goal.")


class Relabeller:
    """Follows the items of a split of environments. It has those environments keep each step's `info`."""

    def __init__(self, setup: ActorSetup, hindsight: Hindsight, envs: Envs, seed: int) -> None:
        self._record, self._plan, self._hindsight = setup.record, setup.plan, hindsight
        self._envs, self._random = envs, np.random.default_rng(seed)
        self._functions = [GoalFunctions(envs.member(i)) for i in range(len(envs))]
        self._spaces: Any = spaces.goal_spaces(envs.observation_space)
        has_mask_beside = (
            f"obs[{spaces.MASK_KEY!r}]" in self._record.names and spaces.MASK_KEY not in self._spaces
        )
        self._prefix = "obs['observation']" if has_mask_beside else "obs"
        self._running_returns = RunningReturns(setup, 1)
        self._relabelled: list[_Rows] = []
        self._waiting: collections.deque[np.ndarray] = collections.deque()
        self.restart()

    def restart(self) -> None:
        """Forgets the episodes in progress."""
        self._unfinished: list[list[_Rows]] = [[] for _ in range(len(self._envs))]
        self._infos = self._envs.infos = [collections.deque() for _ in range(len(self._envs))]

    def follow(self, items: np.ndarray, which: Any) -> list[np.ndarray]:
        """Takes the next item of each of the environments `which`, and returns some relabelled items.

        Those of a long episode are spread over several calls, so that no write is very large.
        """
        fields = self._record.by_name(items)
        for place, env in enumerate(np.arange(len(self._envs))[which]):
            # An item's later rows are also the first of the next one.
            rows = {name: field[place, : self._plan.advance].copy() for name, field in fields.items()}
            start = 0
            for last in np.flatnonzero(fields["first"][place, 1 : self._plan.advance + 1]):
                self._relabel(env, _joined([*self._unfinished[env], _cut(rows, start, last + 1)]))
                self._unfinished[env], start = [], last + 1
            self._unfinished[env].append(_cut(rows, start))
            if len(self._unfinished[env]) * self._plan.advance > _LONGEST_EPISODE and not start:
                self._relabel(env, part := _joined(self._unfinished[env]))
                self._unfinished[env] = [_cut(part, -1)]
        self._make_items()
        count = min(len(self._waiting), 3 * self._hindsight.copies * len(items))
        return [self._waiting.popleft() for _ in range(count)]

    def _relabel(self, env: int, rows: _Rows) -> None:
        """`rows` has a row for each step, and then one for the last observation."""
        steps = len(rows["first"]) - 1
        achieved, desired = (
            (rows[f"{self._prefix}[{key!r}]"][1:] + self._start(key)).astype(self._spaces[key].dtype)
            for key in ("achieved_goal", "desired_goal")
        )
        infos = [self._infos[env].popleft() for _ in range(steps)]
        episode = Episode(achieved, desired, rows["reward"][:steps], rows["terminal"][:steps], infos)
        allowed = self._hindsight.copies * steps
        for stretch in self._hindsight.relabel(episode, self._functions[env], self._random):
            _check(stretch, episode)
            if (allowed := allowed - len(stretch.reward)) < 0:
                raise ValueError(
                    "Hindsight's `relabel` gives more steps than `copies` copies of the episode."
                )
            self._relabelled += self._as_episodes(rows, stretch)
            note_progress()

    def _start(self, key: str) -> Any:
        """Replay counts discrete values from 0, and the environment from its space's `start`."""
        return getattr(self._spaces[key], "start", 0)

    def _as_episodes(self, rows: _Rows, stretch: Stretch) -> Iterator[_Rows]:
        steps, start = len(stretch.reward), 0
        for stop in [*(np.flatnonzero(stretch.terminal[:-1]) + 1), steps]:
            own = _cut(rows, stretch.start + start, stretch.start + stop + 1)
            desired = f"{self._prefix}['desired_goal']"
            yield {
                **own,
                desired: np.full_like(own[desired], stretch.goal - self._start("desired_goal")),
                "first": np.arange(stop + 1 - start) == 0,
                "reward": np.append(stretch.reward[start:stop], 0).astype(np.float32),
                "terminal": np.append(stretch.terminal[start:stop], False),
            }
            start = stop

    def _make_items(self) -> None:
        """Cuts the relabelled episodes, as one more environment's stream, into as many items as they fill."""
        if sum(len(each["first"]) for each in self._relabelled) <= self._plan.span:
            return
        rows, advance = _joined(self._relabelled), self._plan.advance
        starts = np.arange(0, len(rows["first"]) - self._plan.span, advance)
        items = self._record.empty(len(starts))
        for name, field in self._record.by_name(items).items():
            field[...] = rows[name][starts[:, None] + np.arange(field.shape[1])]
        for item in items[:, None]:
            self._running_returns.fill(item)
            self._waiting.append(item)
        self._relabelled = [_cut(rows, starts[-1] + advance)]
