"""What a source may have actors do to their items: add running returns, and relabel episodes in hindsight.

Here rows are a dict of arrays with time first, under the names of the item's fields.
"""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.core import spaces
from repertory.core.hindsight import Episode, GoalFunctions, Hindsight, Stretch
from repertory.core.sources import RUNNING_RETURN, Replay, Source, next_running_return
from repertory.core.spaces import is_folded
from repertory.data.items import ItemGeometry, ItemRecord, Transform
from repertory.envs.batch import Envs
from repertory.envs.goals import GoalEnds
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


class _RunningReturns:
    """Writes each step's `RUNNING_RETURN` into the items of `count` streams."""

    def __init__(self, discount: float, record: ItemRecord, geometry: ItemGeometry, count: int) -> None:
        self._discount, self._record, self._advance = discount, record, geometry.advance
        self._before_next_item = np.zeros(count, np.float32)

    def restart(self) -> None:
        """The next items start with an episode, and so from zero."""

    def __call__(self, items: np.ndarray, which: Any) -> list[np.ndarray]:
        fields = self._record.by_name(items)
        total, returns = self._before_next_item[which], fields[f"extras[{RUNNING_RETURN!r}]"]
        for row in range(returns.shape[1]):
            total = next_running_return(
                total, fields["first"][:, row], fields["reward"][:, row], self._discount
            )
            returns[:, row] = total
        self._before_next_item[which] = returns[:, self._advance - 1]
        return []


class _Relabeller:
    """Puts episodes together from a batch's items, and makes items of their copies with other goals.

    The copies are one more stream, to whose items it applies the transforms `then`. It has the environments
    keep each step's `info`.
    """

    def __init__(
        self,
        hindsight: Hindsight,
        record: ItemRecord,
        geometry: ItemGeometry,
        envs: Envs,
        seed: int,
        then: list[Transform],
    ) -> None:
        self._hindsight, self._record, self._geometry, self._then = hindsight, record, geometry, then
        self._envs, self._random = envs, np.random.default_rng(seed)
        ends = GoalEnds()
        self._functions = [GoalFunctions(envs.member(i), ends) for i in range(len(envs))]
        self._spaces: Any = spaces.goal_spaces(envs.spec.observation_space)
        self._prefix = "obs['observation']" if is_folded(envs.spec.observation_space) else "obs"
        self._relabelled: list[_Rows] = []
        self._waiting: collections.deque[np.ndarray] = collections.deque()
        self.restart()

    def restart(self) -> None:
        """Forgets the episodes in progress."""
        self._unfinished: list[list[_Rows]] = [[] for _ in range(len(self._envs))]
        self._infos = self._envs.infos = [collections.deque() for _ in range(len(self._envs))]

    def __call__(self, items: np.ndarray, which: Any) -> list[np.ndarray]:
        """Takes the next item of each of the environments `which`, and returns some relabelled items.

        Those of a long episode are spread over several calls, so that no write is very large.
        """
        fields = self._record.by_name(items)
        for place, env in enumerate(np.arange(len(self._envs))[which]):
            # An item's later rows are also the first of the next one.
            rows = {name: field[place, : self._geometry.advance].copy() for name, field in fields.items()}
            start = 0
            for last in np.flatnonzero(fields["first"][place, 1 : self._geometry.advance + 1]):
                self._relabel(env, _joined([*self._unfinished[env], _cut(rows, start, last + 1)]))
                self._unfinished[env], start = [], last + 1
            self._unfinished[env].append(_cut(rows, start))
            if len(self._unfinished[env]) * self._geometry.advance > _LONGEST_EPISODE and not start:
                self._relabel(env, part := _joined(self._unfinished[env]))
                self._unfinished[env] = [_cut(part, -1)]
        self._make_items()
        count = min(len(self._waiting), 3 * self._hindsight.copies * len(items))
        return [self._waiting.popleft() for _ in range(count)]

    def _relabel(self, env: int, rows: _Rows) -> None:
        """`rows` has a row for each step, and then one for the last observation."""
        if not (steps := len(rows["first"]) - 1):
            return  # The row stands for a step in which the simulation diverged.
        achieved, desired = (
            (rows[f"{self._prefix}[{key!r}]"][1:] + self._start(key)).astype(self._spaces[key].dtype)
            for key in ("achieved_goal", "desired_goal")
        )
        infos = [self._infos[env].popleft() for _ in range(steps)]
        episode = Episode(achieved, desired, rows["reward"][:steps], rows["terminal"][:steps], infos)
        self._functions[env].learn_from(achieved, desired, episode.terminal, infos)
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
        if sum(len(each["first"]) for each in self._relabelled) <= self._geometry.span:
            return
        rows, advance = _joined(self._relabelled), self._geometry.advance
        starts = np.arange(0, len(rows["first"]) - self._geometry.span, advance)
        items = self._record.empty(len(starts))
        for name, field in self._record.by_name(items).items():
            field[...] = rows[name][starts[:, None] + np.arange(field.shape[1])]
        for item in items[:, None]:
            for transform in self._then:
                transform(item, slice(None))
            self._waiting.append(item)
        self._relabelled = [_cut(rows, starts[-1] + advance)]


def of_source(
    source: Source, record: ItemRecord, geometry: ItemGeometry, envs: Envs, seed: int
) -> list[Transform]:
    """The transforms that a source declares, for the items of one batch of environments."""
    if not isinstance(source, Replay):
        return []

    def in_place(streams: int) -> list[Transform]:
        discount = source.running_return
        return [] if discount is None else [_RunningReturns(discount, record, geometry, streams)]

    if source.hindsight is None:
        return in_place(len(envs))
    return [*in_place(len(envs)), _Relabeller(source.hindsight, record, geometry, envs, seed, in_place(1))]


def copies_of_a_step(source: Source) -> int:
    """The most rows that the source's transforms add for each one that the environments give."""
    return source.hindsight.copies if isinstance(source, Replay) and source.hindsight else 0
