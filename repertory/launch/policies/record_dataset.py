"""`repertory record`: a saved policy's episodes as a dataset."""

import collections
import contextlib
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from repertory.core.envs import masks, space_json, spaces
from repertory.core.envs.batch import as_reward
from repertory.core.envs.observations import BadObservation, Observations
from repertory.launch.base import output_files
from repertory.launch.datasets import convert, dataset_files
from repertory.launch.datasets.columns import column_name
from repertory.launch.policies import scoring

_Episode = dict[str, list[Any]]


class _Recording(gymnasium.Wrapper):
    """Keeps each step as the environment gives and takes it, before any conversion for an agent."""

    def __init__(self, env: gymnasium.Env, episodes: list[_Episode]) -> None:
        super().__init__(env)
        self._episodes, self.masked = episodes, isinstance(env, masks.MaskInObservation)
        self._observations = Observations(env.observation_space)
        self._leaves = [
            (convert.observation_column(path, self.masked), path, leaf)
            for path, leaf in spaces.leaves(env.observation_space)
        ]
        self._actions = {column_name("actions", path): path for path, _ in spaces.leaves(env.action_space)}

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._last = self._copy(observation)
        self._episode: _Episode = collections.defaultdict(list)
        self._episodes.append(self._episode)
        return observation, info

    def step(self, action: Any) -> Any:
        # Copied, since the environment may change it in place.
        kept = {name: np.array(spaces.pick(action, path)) for name, path in self._actions.items()}
        observation, reward, terminated, truncated, info = self.env.step(action)
        before = self._last
        # After a termination, a placeholder may stand for the observation. Any other misfit stops the batch.
        with contextlib.suppress(BadObservation):
            self._last = self._copy(observation)
        row = {**kept, "rewards": as_reward(reward), "terminals": bool(terminated), **before}
        row.update({f"next_{name}": value for name, value in self._last.items()}, timeouts=bool(truncated))
        for name, value in row.items():
            self._episode[name].append(value)
        return observation, reward, terminated, truncated, info

    def _copy(self, observation: Any) -> dict[str, np.ndarray]:
        self._observations.convert(observation)
        return {
            name: np.array(spaces.pick(observation, path), leaf.dtype).reshape(leaf.shape)
            for name, path, leaf in self._leaves
        }


def record(file: Path, overwrite: bool, **how: Any) -> dict[str, Any]:
    """Writes the episodes that `scoring.score` plays, and returns their scores."""
    output_files.check(file, ".npz", "a NumPy archive", overwrite)
    episodes: list[_Episode] = []
    envs: list[_Recording] = []

    def wrap(env: gymnasium.Env) -> gymnasium.Env:
        envs.append(_Recording(env, episodes))
        return envs[-1]

    scores = scoring.score(**how, purpose="record", wrap=wrap)
    for episode in episodes:  # One that the evaluation cut short has no flag yet on its last step.
        episode["timeouts"][-1] |= not episode["terminals"][-1]
    arrays = {name: np.array([row for episode in episodes for row in episode[name]]) for name in episodes[0]}
    described = space_json.describe_spaces(envs[0].observation_space, envs[0].action_space, envs[0].masked)
    with output_files.writing(file):
        dataset_files.write(file, arrays, described, compress=True)
    return {**scores, "steps": len(arrays["rewards"])}
