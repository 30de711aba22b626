"""Plays a fixed number of episodes in some games, with a policy alone or against an opponent."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from repertory.core.spaces import MASK_KEY, MixedActions, is_masked
from repertory.envs.batch import Finished, shares
from repertory.envs.games import Games

# Gives the actions of each agent in each game, from the games' latest turns.
Play = Callable[[Games], dict[str, np.ndarray]]


def play(
    games: Games,
    policy: Play,
    episodes: int,
    cap: int,
    stopping: Callable[[], bool],
    opponent: Play | None = None,
    opponents_seat: str | None = None,
) -> list[Finished] | None:
    """Plays exactly that many episodes. Returns None if `stopping()` comes first.

    The agent `opponents_seat` is left out of the returns. It is played by `opponent`, if there is one.
    """
    games.choose_opponent, games.episodes = lambda: opponents_seat, []
    games.restart(shares(episodes, games.count))
    while True:
        for _ in games.turns():
            pass
        if not games.is_playing:
            return games.episodes
        if stopping():
            return None
        actions = policy(games)
        if opponent and opponents_seat:
            actions[opponents_seat] = opponent(games)[opponents_seat]
        games.step(actions, cap)


def against(
    games: Games, policy: Play, opponent: Play | None, episodes: int, cap: int, stopping: Callable[[], bool]
) -> list[Finished] | None:
    """Half of the episodes from each seat, so an odd number is rounded up.

    With no `opponent`, the policy plays that seat too, as the earlier version that its rows name.
    """
    finished: list[Finished] = []
    for seat in reversed(games.roster.agents):
        own = play(games, policy, -(-episodes // 2), cap, stopping, opponent, seat)
        if own is None:
            return None
        finished += own
    return finished


def returns_by(names: Mapping[str, Sequence[str]], episodes: Sequence[Finished]) -> dict[str, float]:
    """For each name, the mean return of its agents, over the episodes in which any of them took part."""
    means = {
        name: [
            statistics.fmean(own)
            for each in episodes
            if (own := [each.returns[a] for a in agents if a in each.returns])
        ]
        for name, agents in names.items()
    }
    return {name: statistics.fmean(values) for name, values in means.items() if values}


class RandomPlay:
    """Chooses uniformly among the actions that a mask allows."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def __call__(self, games: Games) -> dict[str, np.ndarray]:
        return {agent: self._actions(games, agent) for agent in games.roster.agents}

    def _actions(self, games: Games, agent: str) -> np.ndarray:
        actions, count = games.roster.actions[agent], games.count
        box = actions.seen.continuous if isinstance(actions.seen, MixedActions) else actions.seen
        parts = [self._random.uniform(-1, 1, (count, box.shape[0]))] if isinstance(box, spaces.Box) else []
        if actions.choices:
            noise = self._random.random((count, sum(actions.choices)))
            if is_masked(games.roster.observation_spaces[agent], actions.choices):
                noise += games.observations(agent)[MASK_KEY] != 0
            options = np.split(noise, np.cumsum(actions.choices)[:-1], axis=1)
            parts.append(np.stack([each.argmax(1) for each in options], axis=1))
        return np.concatenate(parts, axis=1).reshape(count, *actions.seen.shape).astype(actions.seen.dtype)
