"""Plays a fixed number of episodes with a policy, alone or against an opponent, and scores them.

The evaluator, `eval`, `record` and the trial of a game all play through this module.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from repertory.core.spaces import MASK_KEY, MixedActions, is_masked
from repertory.envs.actions import Actions
from repertory.envs.batch import Envs
from repertory.envs.episodes import Finished, InfoAverager, InfoMeans
from repertory.envs.games import Games
from repertory.runtime.nodes import note_progress

MAX_ENVS = 10
STEP_CAP = 10_000
_LONGEST_EPISODE = 2**31 - 1  # A compiled evaluation counts steps in an int32.
Player = Callable[[Any], Any]
"""From a batch of environments to the actions for its latest turns, as its `step` takes them."""
Stopping = Callable[[], bool]


class Scores(NamedTuple):
    """The means over an evaluation's episodes.

    Attributes:
        capped: how many episodes were cut short by the evaluation's own cap.
        other_returns: those of a game's groups, and that against earlier versions in self-play.
    """

    mean_return: float
    mean_length: float
    capped: int
    info: InfoMeans
    other_returns: Mapping[str, float] = {}

    @staticmethod
    def of(finished: Sequence[Finished], cap: "Cap", average_infos: InfoAverager) -> "Scores":
        returns, lengths, infos, *_ = zip(*finished, strict=True)
        means = float(np.mean(returns)), float(np.mean(lengths))
        return Scores(*means, lengths.count(cap.steps) * cap.is_own, average_infos(infos))

    def as_row(self, env_steps: int, updates: int) -> dict[str, Any]:
        """A row of metrics. The counts are those at which the scored parameters were published."""
        if not math.isfinite(self.mean_return):
            raise FloatingPointError("NaN or infinity in reward.")
        names = "eval_return", "eval_length", "eval_capped", "eval_env_steps", "eval_updates"
        row = dict(zip(names, (*self[:3], env_steps, updates), strict=True))
        row |= {f"eval_return/{name}": each for name, each in self.other_returns.items()}
        return {**row, **self.info.as_metrics("eval_success", "eval_info/")}


class Cap(NamedTuple):
    """The step at which an evaluation truncates an episode. `is_own` is false if that is the time limit."""

    steps: int
    is_own: bool

    @staticmethod
    def of(max_steps: int | None, time_limit: int | None) -> "Cap":
        steps = max_steps or time_limit or STEP_CAP
        return Cap(min(steps, _LONGEST_EPISODE), steps != time_limit)


def play(
    envs: Envs, policy: Player, episodes: int, cap: Cap, stopping: Stopping = bool
) -> list[Finished] | None:
    """Plays exactly that many episodes. Returns None if `stopping()` comes first."""
    envs.episodes.take()
    envs.restart(episodes)
    while True:
        for _ in envs.turns():
            note_progress()
        if not envs.is_playing:
            return envs.episodes.take()
        if stopping():
            return None
        envs.step(policy(envs), cap.steps)


def play_against(
    games: Games,
    policy: Player,
    opponent: Player | None,
    episodes: int,
    cap: Cap,
    stopping: Stopping = bool,
    player: str | None = None,
) -> list[Finished] | None:
    """Plays a game of two as `player`, or else half of the episodes, rounded up, from each seat.

    With no `opponent`, the policy plays both seats, the other one as the pool's `games.opponent_version`.
    """
    opponent_seats = [each for each in reversed(games.roster.agents) if each != player]
    each_seat, finished = math.ceil(episodes / len(opponent_seats)), list[Finished]()

    def both(games: Games) -> Any:
        actions = games.by_agent(policy(games))
        return {**actions, seat: opponent(games)[seat]} if opponent else actions

    for seat in opponent_seats:
        games.choose_opponent = lambda seat=seat: seat  # type: ignore[misc]
        if (own := play(games, both, each_seat, cap, stopping)) is None:
            return None
        finished += own
    return finished


class RandomPlay:
    """Chooses uniformly among the actions that a mask allows."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def __call__(self, envs: Any) -> Any:
        if (roster := envs.spec.roster) is None:
            return self._actions(envs.actions, envs.spec.observation_space, envs.observation, envs.count)
        return {
            agent: self._actions(
                actions, roster.observation_spaces[agent], envs.observation_of(agent), envs.count
            )
            for agent, actions in roster.actions.items()
        }

    def _actions(self, actions: Actions, space: Any, observation: Any, count: int) -> np.ndarray:
        box = actions.seen.continuous if isinstance(actions.seen, MixedActions) else actions.seen
        parts = [self._random.uniform(-1, 1, (count, box.shape[0]))] if isinstance(box, spaces.Box) else []
        if actions.choices:
            noise = self._random.random((count, sum(actions.choices)))
            if is_masked(space, actions.choices):
                noise += observation[MASK_KEY] != 0
            options = np.split(noise, np.cumsum(actions.choices)[:-1], axis=1)
            choices = [each.argmax(1) for each in options]
            parts.append(
                np.stack([np.ravel_multi_index(choices, actions.choices)] if actions.joint else choices, 1)
            )
        return np.concatenate(parts, axis=1).reshape(count, *actions.seen.shape).astype(actions.seen.dtype)
