"""Steps a Gymnasium vector environment as one batch, in any of its three autoreset modes."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from repertory.core.spaces import MASK_KEY
from repertory.envs import goals, kept_info, masks, raw_rewards, vector_envs, wrappers
from repertory.envs.batch import FIRST, LAST, MID, PAUSED, Envs
from repertory.envs.observations import BadObservation, Observations
from repertory.envs.spec import EnvSpec
from repertory.runtime.nodes import Activity, doing


class VectorBatch(Envs):
    """One vector environment, of as many copies as there are `seeds`. It is seeded with the first.

    In NEXT_STEP mode, it resets a copy in the place of its next step, and so moves in lock step. In the other
    two modes, an episode's end takes a step of its own while the other streams pause. That step resets the
    copy (DISABLED), or gives the first observation that was held back (SAME_STEP).

    It can neither leave a copy out of a step nor cut an episode short, so it plays without end.
    `VectorEpisodes` plays a fixed number of episodes.
    """

    def __init__(self, spec: EnvSpec, seeds: Sequence[int]) -> None:
        super().__init__(spec, len(seeds))
        with doing(Activity.LOADING):
            self._batch = batch = spec.maker.batch(len(seeds), seeds[0])
        self._mode, self._space = vector_envs.autoreset_mode(batch), batch.single_observation_space
        self.episodes.has_raw_returns[:] = raw_rewards.meter(batch, self.episodes.raw_returns)
        self._find_masks = vector_envs.MaskFinder(batch) if spec.masked else None
        self._seed: int | None = seeds[0]
        self.in_lock_step = self._mode == AutoresetMode.NEXT_STEP
        self._ended = np.zeros(len(seeds), bool)
        self._all = np.arange(self.count)
        self._held_back: list[np.ndarray] = []
        self._before_pause: np.ndarray | None = None

    def restart(self, episodes: int | None = None) -> None:
        assert episodes is None
        seed, self._seed, self._before_pause = self._seed, None, None
        self._results: Any = self._batch.reset(seed=seed)
        self._write(self.row.fields, *self._results)
        self._ended[:], self._moved = True, self._all
        self._start_ended()

    def turns(self) -> Iterator[np.ndarray]:
        yield self._moved
        if self._ended.any() and self._mode != AutoresetMode.NEXT_STEP:
            self._before_pause = self.row.step_type.copy()
            self.row.step_type[~self._ended] = PAUSED

    def step(self, actions: np.ndarray, cap: int | None = None) -> None:
        assert cap is None
        if self._before_pause is not None:
            self.row.step_type[:], self._before_pause = self._before_pause, None
            return self._reset_ended()
        observations, rewards, *flags, info = self._batch.step(self.actions.decode(actions))
        rewards = self._one_each("reward", rewards, float)
        terminated, truncated = (self._one_each("flag", each, bool) for each in flags)
        self._results = observations, rewards, terminated, truncated, info
        row, stepped, self._moved = self.row, ~self._ended, self._all
        ended, terminated = (terminated | truncated) & stepped, terminated & stepped
        self._write(row.fields, observations, info, terminated & (self._mode != AutoresetMode.SAME_STEP))
        step_type, reward, discount = map(np.asarray, row[:3])
        step_type[:], reward[:], discount[:] = MID, rewards, ~terminated
        if row.info:
            kept_info.write_batch(row.info, self.spec.kept_info, info)
        self.episodes.lengths += 1
        self.steps += int(np.count_nonzero(stepped))
        if self.infos:
            for i in np.flatnonzero(stepped).tolist():
                self.infos[i].append(goals.copy_of_info(self._info_of_step(info, i, ended[i])))
        self._start_ended()
        if not ended.any():
            self.episodes.returns += np.where(stepped, rewards, 0)
            return
        vector_envs.check_not_reset(self._mode, info)
        self._ended, step_type[ended], which = ended, LAST, np.flatnonzero(ended).tolist()
        if self._mode == AutoresetMode.SAME_STEP:
            self._held_back = [field[ended] for field in row.fields]
            for i in which:
                self._write_final(row.fields, i, info, terminated[i])
                if row.info:
                    kept_info.write(row.info, self.spec.kept_info, i, self._info_of_step(info, i, True))
        diverged = list(filter(self._drop_if_diverged, which))
        stepped[diverged] = False
        self.episodes.returns += np.where(stepped, rewards, 0)
        self._end_episodes(which, info, diverged)

    def member(self, copy: int) -> Any:
        return self._batch

    def close(self) -> None:
        self._batch.close()

    @functools.cached_property
    def _unmasked(self) -> Observations:
        return self.observations.part("observation") if self.spec.masked else self.observations

    def _end_episodes(self, which: list[int], info: Mapping[str, Any], diverged: Sequence[int] = ()) -> None:
        for i in which:
            self.episodes.end(i, info and self._info_of_step(info, i, self._ended[i]), i in diverged)

    def _reset_ended(self) -> None:
        if self._mode == AutoresetMode.DISABLED:
            fresh = [np.zeros_like(field) for field in self.row.fields]
            # Only the environments that were reset have to give an observation.
            self._write(fresh, *self._batch.reset(options={"reset_mask": self._ended.copy()}), ~self._ended)
            self._held_back = [field[self._ended] for field in fresh]
        for field, first in zip(self.row.fields, self._held_back, strict=True):
            field[self._ended] = first
        self._moved = np.flatnonzero(self._ended)
        self._start_ended()

    def _info_of_step(self, info: Mapping[str, Any], i: int, has_ended: bool) -> Any:
        """After a reset in the same step, all but `final_info` is about the new episode."""
        own = vector_envs.info_of(info, i)
        return own.get("final_info") if has_ended and self._mode == AutoresetMode.SAME_STEP else own

    def _one_each(self, name: str, values: Any, dtype: type) -> np.ndarray:
        array: np.ndarray = np.asarray(values, dtype)
        if array.size != len(self):
            raise ValueError(
                f"A batch of {len(self)} needs one {name} for each, and gave shape {array.shape}."
            )
        return array.reshape(-1)

    def _start_ended(self) -> None:
        """Marks the observations that are in `row` as the first of new episodes, wherever one has ended."""
        if (ended := self._ended).any():
            for numbers, value in zip(self.row[:3], (FIRST, 0, 1), strict=True):
                np.asarray(numbers)[ended] = value
            self.episodes.begin(ended)
            self._ended = np.zeros_like(ended)

    def _write(
        self, fields: Sequence[np.ndarray], observations: Any, info: Mapping[str, Any], unused: Any = False
    ) -> None:
        """Writes all observations and masks. Those that are `unused` may be placeholders."""
        if self._find_masks:  # The mask's key sorts before the observation's, so it is the first field.
            mask, *fields = fields
            found = self._find_masks(info, unused)
            if getattr(found, "shape", None) == mask.shape and found.dtype.kind in "biu":
                mask[...] = found != 0
            else:
                mask[...] = [
                    masks.flatten(self.actions.own, each) for each in ([None] if found is None else found)
                ]
        elif self.spec.unmasked_agents and (MASK_KEY in info or masks.PLURAL in info):
            for i in np.flatnonzero(~np.broadcast_to(unused, self.count)).tolist():
                masks.refuse_late(self.actions.own, masks.in_info(vector_envs.info_of(info, i)))
        try:
            self._unmasked.write_batch(fields, observations)
        except BadObservation:
            if not np.any(unused):
                raise
            for i in range(len(self)):
                own = vector_envs.observation_of(self._space, observations, i)
                self._unmasked.write(fields, i, own, unused[i])

    def _write_final(
        self, fields: Sequence[np.ndarray], i: int, info: Mapping[str, Any], terminal: bool
    ) -> None:
        """The environment has been reset already, so only `final_info` can still give its last mask."""
        if self._find_masks:
            mask, *fields = fields
            last = vector_envs.info_of({"final_info": info.get("final_info", {})}, i).get("final_info")
            mask[i] = masks.flatten(self.actions.own, masks.in_info(last))
        self._unmasked.write(fields, i, vector_envs.final_observation(self._space, info, i), terminal)


class VectorEpisodes(VectorBatch):
    """Plays the same number of episodes in each member of a batch, since those may be different tasks.

    All members are reset together, and each one's first episode counts. A member that has finished steps on,
    unheeded, until the others have too. So `restart` rounds its episodes up to a multiple of the members.

    Attributes:
        watchers: by member, who is shown the episodes that count.
    """

    def __init__(self, spec: EnvSpec, seeds: Sequence[int]) -> None:
        super().__init__(spec, seeds)
        self.in_lock_step, self.time_limit = False, wrappers.time_limit(self._batch)
        self.watchers: dict[int, wrappers.Watcher] = {}

    @property
    def movers(self) -> np.ndarray:
        return np.flatnonzero(self._counts & (self.row.step_type != PAUSED))

    def restart(self, episodes: int | None = None) -> None:
        assert episodes is not None
        self.episodes.limit_to(math.ceil(episodes / self.count) * self.count)
        self._reset_all()

    def turns(self) -> Iterator[np.ndarray]:
        for moved in super().turns():
            yield moved[self._counted[moved]]

    def step(self, actions: np.ndarray, cap: int | None = None) -> None:
        if not self._counts.any():
            return self._reset_all()
        self._counted, steps = self._counts.copy(), self.steps
        if self._before_pause is not None:  # Only members that no longer count are reset.
            return super().step(actions)
        watchers = {i: watcher for i, watcher in self.watchers.items() if self._counts[i]}
        for i, watcher in watchers.items():
            watcher.act(self.actions.for_each_env(actions[i : i + 1])[0])
        super().step(actions)
        self.steps, (observations, *outcomes, info) = steps + int(self._counted.sum()), self._results
        for i, watcher in watchers.items():
            if self._ended[i] and self._mode == AutoresetMode.SAME_STEP:
                own = vector_envs.final_observation(self._space, info, i)
            else:
                own = vector_envs.observation_of(self._space, observations, i)
            reward, terminated, truncated = (each[i] for each in outcomes)
            own_info = self._info_of_step(info, i, self._ended[i])
            watcher.observe(self._with_mask(own, i), reward, terminated, truncated, own_info)
        cut = np.flatnonzero(self._counts & (self.episodes.lengths == cap))
        self.row.step_type[cut] = LAST
        self._end_episodes(cut.tolist(), info)

    def _reset_all(self) -> None:
        super().restart()
        # Whether each member's present episode counts, and whether that of its latest turn did.
        self._counts, self._counted = np.ones((2, self.count), bool)
        for i, watcher in self.watchers.items():
            watcher.begin(self._with_mask(vector_envs.observation_of(self._space, self._results[0], i), i))

    def _end_episodes(self, which: list[int], info: Mapping[str, Any], diverged: Sequence[int] = ()) -> None:
        super()._end_episodes([i for i in which if self._counts[i]], info, diverged)
        self._counts[which] = False

    def _with_mask(self, observation: Any, i: int) -> Any:
        return masks.fold(observation, self.row.fields[0][i]) if self.spec.masked else observation
