"""`repertory record`: a saved policy's episodes as a dataset."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core import spaces
from repertory.core.errors import UsageError
from repertory.data.datasets import convert, dataset_files
from repertory.data.datasets.columns import column_name
from repertory.envs import masks, raw_rewards, space_json
from repertory.envs.adapters.pettingzoo import Game, Turn
from repertory.envs.episodes import as_reward
from repertory.envs.observations import BadObservation, Observations
from repertory.envs.roster import Roster
from repertory.envs.vector_batch import VectorEpisodes
from repertory.envs.wrappers import Watched
from repertory.runtime import files
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import run_description, run_folder
from repertory.store.saved_policy import SavedPolicy
from repertory.workflows import scoring

_Episode = dict[str, list[Any]]


class _Recorder:
    """Keeps each of one agent's steps as the environment gives and takes it, before any conversion.

    `meter` is the copy's place in the totals of `raw_rewards.meter`, if it has one. The reward is read there.
    A step's values for the `info_keys` are None where it lacks them.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        masked: bool,
        episodes: list[_Episode],
        info_keys: Sequence[str],
        meter: np.ndarray | None = None,
    ) -> None:
        self._meter, self._info_keys = meter, info_keys
        self.described = space_json.describe_spaces(observation_space, action_space, masked)
        self._episodes, self._observations = episodes, Observations(observation_space)
        self._leaves = [
            (convert.observation_column(path, masked), path, leaf)
            for path, leaf in spaces.leaves(observation_space)
        ]
        self._actions = {column_name("actions", path): path for path, _ in spaces.leaves(action_space)}

    def begin(self, observation: Any) -> None:
        self._last = self._copy(observation)
        self._episode: _Episode = collections.defaultdict(list)
        self._episodes.append(self._episode)

    def act(self, action: Any) -> None:
        """It is copied, since the environment may change it in place."""
        self._action = {name: np.array(spaces.pick(action, path)) for name, path in self._actions.items()}
        if self._meter is not None:
            self._meter[:] = 0

    def observe(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        before = self._last
        # After a termination, a placeholder may stand for the observation. Any other misfit stops the batch.
        with contextlib.suppress(BadObservation):
            self._last = self._copy(observation)
        numbers = np.asarray(as_reward(reward)), *self._last.values()
        if (terminated or truncated) and not all(np.isfinite(each).all() for each in numbers):
            return  # The simulation has diverged. As in training, the episode ends a step sooner.
        reward = reward if self._meter is None else self._meter
        row = {**self._action, "rewards": as_reward(reward), "terminals": bool(terminated), **before}
        row.update({f"next_{name}": value for name, value in self._last.items()}, timeouts=bool(truncated))
        row.update({f"infos/{key}": copy.deepcopy((info or {}).get(key)) for key in self._info_keys})
        for name, value in row.items():
            self._episode[name].append(value)

    def _copy(self, observation: Any) -> dict[str, np.ndarray]:
        self._observations.convert(observation)
        return {
            name: np.array(spaces.pick(observation, path), leaf.dtype).reshape(leaf.shape)
            for name, path, leaf in self._leaves
        }


class _GameRecording:
    """A Game's watcher. Each agent's part in a game is an episode, unless an opponent has played it."""

    def __init__(self, game: Game, recorders: Mapping[str, _Recorder]) -> None:
        self._game, self._recorders = game, recorders
        self._early_rewards: dict[str, float] = {}  # As in `Games`.

    def __call__(self, actions: Mapping[str, Any] | None, turns: list[Turn]) -> None:
        if actions is None:
            self._early_rewards.clear()
        for agent in self._early_rewards.keys() & (actions or {}).keys():
            self._recorders[agent].act(actions[agent])  # type: ignore[index]
        for turn in turns:
            if turn.agent not in self._recorders or turn.agent == self._game.opponent:
                continue
            if turn.agent in self._early_rewards:
                reward, self._early_rewards[turn.agent] = turn.reward + self._early_rewards[turn.agent], 0.0
                self._recorders[turn.agent].observe(
                    turn.observation, reward, turn.terminated, turn.truncated, turn.info
                )
            elif not turn.has_ended:
                self._recorders[turn.agent].begin(turn.observation)
                self._early_rewards[turn.agent] = turn.reward
            if turn.has_ended:
                self._early_rewards.pop(turn.agent, None)


def _game_recorders(
    roster: Roster, player: str | None, episodes: list[_Episode], info_keys: Sequence[str]
) -> dict[str, _Recorder]:
    recorders = {
        agent: _Recorder(
            roster.observation_spaces[agent],
            roster.action_spaces[agent],
            agent in roster.masked,
            episodes,
            info_keys,
        )
        for agent in ([player] if player else roster.agents)
    }
    if len({repr(each.described) for each in recorders.values()}) > 1:
        raise UsageError(
            f"A dataset is of agents with the same spaces. Give --player, one of {', '.join(roster.agents)}."
        )
    return recorders


def _column(name: str, rows: list[Any]) -> np.ndarray:
    """A step whose `info` lacks a key has zeros for it."""
    if (example := next((row for row in rows if row is not None), None)) is None:
        raise UsageError(f"No step had info[{name.partition('/')[2]!r}] to record. See --keep-info.")
    return np.array([np.zeros_like(example) if row is None else row for row in rows])


def record(file: Path, overwrite: bool, keep_info: str | None = None, **how: Any) -> dict[str, Any]:
    """Writes the episodes that `scoring.score` plays, and returns their scores.

    `keep_info` is as the run's setting of that name, which is its default.
    """
    run_description.read(how["out"])
    asked = run_folder.settings_in_effect(how["out"])["keep_info"] if keep_info is None else keep_info
    info_keys = fields.override(RunSettings(), {"keep_info": asked}).keep_info
    files.check_output(file, ".npz", "a NumPy archive", overwrite)
    begun: list[_Episode] = []
    recorders: list[_Recorder] = []

    def recorders_of(env: Any, count: int, seen: Any, actions: Any, masked: bool) -> list[_Recorder]:
        totals = np.zeros(count)
        meters = np.split(totals, count) if raw_rewards.meter(env, totals) else [None] * count
        recorders.extend(_Recorder(seen, actions, masked, begun, info_keys, meter) for meter in meters)
        return recorders[-count:]

    def wrap(env: Any, policy: SavedPolicy) -> Any:
        if policy.env.roster:
            by_agent = _game_recorders(policy.env.roster, how.get("player"), begun, info_keys)
            recorders.extend(by_agent.values())
            env.watchers.append(_GameRecording(env, by_agent))
            return env
        if not isinstance(env, VectorEpisodes):
            return Watched(
                env, *recorders_of(env, 1, env.observation_space, env.action_space, policy.takes_mask)
            )
        batch = env.member(0)
        own = batch.single_observation_space, batch.single_action_space
        seen = masks.folded_space(*own) if policy.takes_mask else own[0]
        env.watchers.update(enumerate(recorders_of(batch, env.count, seen, own[1], policy.takes_mask)))
        return env

    scores = scoring.score(
        **how,
        purpose="record",
        wrap=wrap,
        adapt=lambda make_env: dataclasses.replace(make_env, kept_info=info_keys),
    )
    if not (episodes := list(filter(None, begun))):
        raise UsageError("The agent never moved, so there is nothing to record.")
    for episode in episodes:  # One that the evaluation cut short has no flag yet on its last step.
        episode["timeouts"][-1] |= not episode["terminals"][-1]
    arrays = {
        name: _column(name, [row for episode in episodes for row in episode[name]]) for name in episodes[0]
    }
    with files.writing_output(file):
        dataset_files.write(file, arrays, recorders[0].described, compress=True)
    return {**scores, "steps": len(arrays["rewards"])}
