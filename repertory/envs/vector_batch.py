"""Steps a Gymnasium vector environment as one batch, in any of its three autoreset modes."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from repertory.core import spaces
from repertory.envs import episodes, goals, masks, vector_envs
from repertory.envs.actions import Actions
from repertory.envs.batch import FIRST, LAST, MID, Finished, Row
from repertory.envs.maker import EnvMaker
from repertory.envs.observations import BadObservation, Observations
from repertory.runtime.nodes import Activity, doing


class VectorBatch:
    """`Envs` from one vector environment. It takes the arguments of `EnvBatch`, and uses the first seed.

    In NEXT_STEP mode, the batch itself resets an environment in place of its next step. In the other two
    modes that is left to `reset_ended_into`, which resets it (DISABLED), or gives the first observation that
    it has held back (SAME_STEP).
    """

    def __init__(self, make_env: EnvMaker, seeds: Sequence[int], joint_actions: bool = False) -> None:
        with doing(Activity.LOADING):
            self._batch = batch = make_env.batch(len(seeds), seeds[0])
        self._mode, self._space = vector_envs.autoreset_mode(batch), batch.single_observation_space
        self._observations = Observations(self._space)
        self._actions = Actions(batch.single_action_space, joint_actions)
        self._find_masks = vector_envs.MaskFinder(batch) if make_env.masked else None
        self._seed: int | None = seeds[0]
        self.resets_in_step = self._mode == AutoresetMode.NEXT_STEP
        self.observation_space, self.steps = self._space, 0
        self.infos: list[collections.deque[dict[str, Any]]] | None = None
        self.episodes: list[Finished] = []
        self._ended = np.zeros(len(seeds), bool)
        self._returns, self._lengths = np.zeros(len(seeds)), np.zeros(len(seeds), np.int64)
        self._held_back: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._ended)

    def member(self, i: int) -> Any:
        return self._batch

    def reset_into(self, row: Row) -> None:
        seed, self._seed = self._seed, None
        self._write(row.fields, *self._batch.reset(seed=seed))
        self._ended[:] = True
        self._start_ended(row)

    def step_into(self, row: Row, actions: np.ndarray) -> None:
        observations, rewards, *flags, info = self._batch.step(self._actions.decode(actions))
        rewards = self._one_each("reward", rewards, float)
        terminated, truncated = (self._one_each("flag", each, bool) for each in flags)
        stepped = ~self._ended
        ended, terminated = (terminated | truncated) & stepped, terminated & stepped
        self._write(row.fields, observations, info, terminated & (self._mode != AutoresetMode.SAME_STEP))
        step_type, reward, discount = map(np.asarray, row[:3])
        step_type[:], reward[:], discount[:] = MID, rewards, ~terminated
        self._returns += rewards
        self._lengths += 1
        self.steps += int(np.count_nonzero(stepped))
        if self.infos:
            for i in np.flatnonzero(stepped).tolist():
                self.infos[i].append(goals.copy_of_info(self._info_of_step(info, i, ended[i])))
        self._start_ended(row)
        if ended.any():
            vector_envs.check_not_reset(self._mode, info)
            self._ended, step_type[ended], which = ended, LAST, np.flatnonzero(ended).tolist()
            last = [episodes.numbers_in(info and self._info_of_step(info, i, True)) for i in which]
            self.episodes += map(
                Finished, which, self._returns[ended].tolist(), self._lengths[ended].tolist(), last
            )
            if self._mode == AutoresetMode.SAME_STEP:
                self._held_back = [field[ended] for field in row.fields]
                for i in which:
                    self._write_final(row.fields, i, info, terminated[i])

    def reset_ended_into(self, row: Row) -> None:
        if self._mode == AutoresetMode.DISABLED:
            fresh = [np.zeros_like(field) for field in row.fields]
            # Only the environments that were reset have to give an observation.
            self._write(fresh, *self._batch.reset(options={"reset_mask": self._ended.copy()}), ~self._ended)
            self._held_back = [field[self._ended] for field in fresh]
        for field, first in zip(row.fields, self._held_back, strict=True):
            field[self._ended] = first
        self._start_ended(row)

    def close(self) -> None:
        self._batch.close()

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

    def _start_ended(self, row: Row) -> None:
        """Marks the observations that are in `row` as the first of new episodes, wherever one has ended."""
        if (ended := self._ended).any():
            for numbers, value in zip(row[:3], (FIRST, 0, 1), strict=True):
                np.asarray(numbers)[ended] = value
            self._returns[ended], self._lengths[ended], self._ended = 0, 0, np.zeros_like(ended)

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
                    masks.flatten(self._actions.own, each) for each in ([None] if found is None else found)
                ]
        try:
            self._observations.write_batch(fields, observations)
        except BadObservation:
            if not np.any(unused):
                raise
            for i in range(len(self)):
                own = vector_envs.observation_of(self._space, observations, i)
                self._observations.write(fields, i, own, unused[i])

    def _write_final(
        self, fields: Sequence[np.ndarray], i: int, info: Mapping[str, Any], terminal: bool
    ) -> None:
        """The environment has been reset already, so only `final_info` can still give its last mask."""
        if self._find_masks:
            mask, *fields = fields
            last = vector_envs.info_of({"final_info": info.get("final_info", {})}, i).get("final_info") or {}
            mask[i] = masks.flatten(self._actions.own, last.get(spaces.MASK_KEY, last.get(masks.PLURAL)))
        self._observations.write(fields, i, vector_envs.final_observation(self._space, info, i), terminal)
