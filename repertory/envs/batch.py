"""The interface of a batch of environments (`Envs`), and the batch that is a list of single ones.

A turn is one agent's observation, with the reward that led to it. A stream is one agent's turns in one copy.
"""

import abc
import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.core.chunk import Tree
from repertory.core.spaces import MASK_KEY
from repertory.envs import goals, kept_info, masks, raw_rewards, wrappers
from repertory.envs.episodes import EpisodeTracker, as_reward
from repertory.envs.maker import make_copies
from repertory.envs.spec import EnvSpec
from repertory.runtime.nodes import note_progress

# A turn is an episode's first observation, a later one, or its last. PAUSED stands for no turn at all: the
# stream is waiting for others in its batch.
FIRST, MID, LAST, PAUSED = range(4)


class Row(NamedTuple):
    """The latest turn of each stream in a batch.

    Attributes:
        reward: the reward that led to the turn.
        discount: 0 if the turn is a termination, and otherwise 1.
        fields: the observation's arrays, as a flat list.
        info: an array for each of the spec's `kept_info`, from the step that led to the turn. Only an actor's
            rows have any.
    """

    step_type: Any
    reward: Any
    discount: Any
    fields: Sequence[np.ndarray]
    info: Sequence[np.ndarray] = ()

    def drop_if_diverged(self, stream: int) -> bool:
        """Takes an episode's last turn, and says whether its reward or its observation is NaN or infinite.

        A simulator that diverges often ends its episode that way. The turn then becomes padding, so that its
        step is not learned from, and the step before it bootstraps as at a time limit.
        """
        floats = [field[stream] for field in self.fields if field.dtype.kind == "f"]
        if math.isfinite(self.reward[stream]) and all(np.isfinite(each).all() for each in floats):
            return False
        self.step_type[stream], self.reward[stream], self.discount[stream] = FIRST, 0, 1
        for field in self.fields:
            field[stream] = 0
        return True


class Envs(abc.ABC):
    """Copies of any kind of environment, as actors and evaluations step them.

    After `restart` and after each `step`, the caller exhausts `turns()`, and then runs the policy on `row`.

    Attributes:
        count: the number of copies. `len` gives the number of streams.
        row: where turns are written. The caller may put arrays of its own here.
        steps: how many times a copy has been stepped, not counting resets.
        in_lock_step: whether `step` writes exactly one turn for every stream, so that the caller may skip
            `turns()`. A reset then takes the place of the step after an episode's last one.
        time_limit: the most steps that an episode can have, if the environment says.
        infos: None, or a queue for each copy that the caller has put there. Every step then adds its `info`.
    """

    in_lock_step = True
    time_limit: int | None = None
    infos: list[collections.deque[dict[str, Any]]] | None = None

    def __init__(self, spec: EnvSpec, count: int) -> None:
        self.spec, self.count, self.steps = spec, count, 0
        self.observations, self.actions = spec.observations, spec.actions
        self.episodes = EpisodeTracker(count, spec.agents)
        reward, discount = np.zeros((2, len(self)), np.float32)
        self.row = Row(np.full(len(self), PAUSED), reward, discount, self.observations.empty(len(self)))

    def __len__(self) -> int:
        return self.count * len(self.episodes.seats)

    @property
    def observation(self) -> Tree:
        """The observations in `row`, as agents see them."""
        return self.observations.nest(self.row.fields)

    @property
    def is_playing(self) -> bool:
        return any(self.episodes.left)

    @property
    def movers(self) -> np.ndarray:
        """The streams whose next actions are to be learned from."""
        return np.flatnonzero(self.row.step_type != PAUSED)

    def turns(self) -> Iterator[np.ndarray]:
        """Writes pending turns to `row`, at most one for each stream at a time, and yields their streams."""
        yield np.arange(len(self))

    @abc.abstractmethod
    def restart(self, episodes: int | None = None) -> None:
        """Drops the episodes in progress. The copies then play `episodes` in all, or without end."""

    @abc.abstractmethod
    def step(self, actions: Any, cap: int | None = None) -> None:
        """Takes the policy's action for each stream. An episode is truncated at `cap` steps."""

    @abc.abstractmethod
    def member(self, copy: int) -> Any:
        """The user's environment that steps a copy. It may be a whole vector environment."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def _drop_if_diverged(self, copy: int) -> bool:
        """For an environment of one agent. The step's `info` is dropped with it."""
        if (has_diverged := self.row.drop_if_diverged(copy)) and self.infos:
            self.infos[copy].pop()
        return has_diverged


class EnvBatch(Envs):
    """Single Gymnasium environments, which are stepped one by one.

    Args:
        spec: the environment.
        seeds: one for each copy.
        allow_fewer: whether fewer copies will do, if a process cannot hold that many.
        make: makes a copy from a seed, in the place of `spec.make`.
    """

    def __init__(
        self,
        spec: EnvSpec,
        seeds: Sequence[int],
        allow_fewer: bool = False,
        make: Callable[[int], Any] | None = None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            self._envs = make_copies(make or spec.make, seeds, stack, allow_fewer).envs
            self._closing = stack.pop_all()
        super().__init__(spec, len(self._envs))
        self.time_limit = wrappers.time_limit(self._envs[0])
        for i, env in enumerate(self._envs):
            self.episodes.has_raw_returns[i] = raw_rewards.meter(env, self.episodes.raw_returns[i : i + 1])
        self._seeds: list[int | None] = list(seeds)
        self._over = [True] * self.count
        # Adding to one number in a memoryview takes half as long as in a NumPy array.
        self._totals: Any = self.episodes.returns[0].data, self.episodes.lengths.data

    def reseed(self, seeds: Sequence[int]) -> None:
        """Gives each copy a seed for its next episode."""
        self._seeds = list(seeds)

    def restart(self, episodes: int | None = None) -> None:
        self.episodes.limit_to(episodes)
        self._playing = np.flatnonzero(self.episodes.left).tolist()
        for i in range(self.count):
            self._start(i)
            note_progress()

    def step(self, actions: np.ndarray, cap: int | None = None) -> None:
        (step_type, reward, discount, fields, kept), decoded = self.row, self.actions.for_each_env(actions)
        write, over, (returns, lengths) = self.observations.write, self._over, self._totals
        refuses_masks = self.spec.unmasked_agents
        for i in self._playing:
            if over[i]:
                self._start(i)
                continue
            observation, gained, terminated, truncated, info = self._envs[i].step(decoded[i])
            if self.infos:
                self.infos[i].append(goals.copy_of_info(info))
            if kept:
                kept_info.write(kept, self.spec.kept_info, i, info)
            if info and refuses_masks and (MASK_KEY in info or masks.PLURAL in info) and not terminated:
                masks.refuse_late(self.actions.own, masks.in_info(info))
            write(fields, i, observation, terminated)
            if type(gained) is not float:
                gained = float(gained) if isinstance(gained, int | np.number) else as_reward(gained)
            step_type[i], reward[i], discount[i] = MID, gained, 1
            self.steps += 1
            lengths[i] += 1
            if not (terminated or truncated or lengths[i] == cap):
                returns[i] += gained
                continue
            step_type[i], discount[i], over[i] = LAST, not terminated, True
            if not (has_diverged := self._drop_if_diverged(i)):
                returns[i] += gained
            self.episodes.end(i, info, has_diverged)
            if not self.episodes.left[i]:
                self._playing = [each for each in self._playing if each != i]

    def member(self, copy: int) -> Any:
        return self._envs[copy]

    def close(self) -> None:
        self._closing.close()

    def _start(self, i: int) -> None:
        row, seed, self._seeds[i] = self.row, self._seeds[i], None
        observation, info = self._envs[i].reset(seed=seed)
        if info and self.spec.unmasked_agents:
            masks.refuse_late(self.actions.own, masks.in_info(info))
        self._over[i] = False
        self.episodes.begin(i)
        row.step_type[i], row.reward[i], row.discount[i] = FIRST, 0, 1
        self.observations.write(row.fields, i, observation)
