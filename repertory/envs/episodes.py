"""Each episode's return, length and last `info`, and what those say about its success."""

import contextlib
import math
import numbers
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

SUCCESS_KEYS = ("is_success", "success", "reward/success")
TOTALS_KEY = "episode_totals"
"""In an episode's last `info`, a dict of sums over the episode. They are logged in place of that step's."""
ALONE = ""
"""The name of the one agent in an environment that is not a game."""


def as_reward(value: Any) -> float:
    """A reward as a float, from any number, or from any array or list that holds just one."""
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise ValueError(f"The reward is {value!r}, where one number is needed.") from None


def is_number(value: Any) -> bool:
    """Whether a value is one real number or flag, or an array that holds only one."""
    if isinstance(value, numbers.Real):
        return True
    return getattr(value, "size", None) == 1 and getattr(getattr(value, "dtype", None), "kind", "?") in "biuf"


def numbers_in(info: Any) -> dict[str, float]:
    """The finite numbers at the top level of an `info`. Everything else is left out."""
    found = {}
    for key, value in info.items() if info and isinstance(info, Mapping) else ():
        if is_number(value):
            with contextlib.suppress(OverflowError):
                if math.isfinite(number := float(value.item() if hasattr(value, "item") else value)):
                    found[str(key).encode(errors="replace").decode()] = number
    return found


def _means(infos: Collection[dict[str, float]]) -> dict[str, float]:
    """Each number's mean, over the infos that have it."""
    if len(infos) == 1:
        return next(iter(infos))
    keys = sorted(set().union(*infos))
    return {key: statistics.mean(info[key] for info in infos if key in info) for key in keys}


class Finished(NamedTuple):
    """An episode that has ended. In a game, `episode_return` and `info` are means over those in `returns`.

    If it `has_diverged`, its last step gave NaN or infinity, and is no part of its return.
    """

    episode_return: float
    length: int
    info: dict[str, float]
    returns: Mapping[str, float]
    has_diverged: bool = False


class EpisodeTracker:
    """The episodes of a batch of environments. The batch adds to `returns` and `lengths` as it steps.

    Attributes:
        returns: [agents, copies] the rewards so far in each copy's present episode.
        lengths: [copies] the steps so far in that episode.
        raw_returns: [copies] the same from before `NormalizeReward` or `ClipReward`. See `raw_rewards.py`.
        has_raw_returns: [copies] whether each copy has such a wrapper, and so reports its raw return.
        left: how many more episodes each copy is to finish.
        seats: each agent's index in `returns`.
    """

    def __init__(self, copies: int, agents: Sequence[str] = (ALONE,)) -> None:
        self.returns, self.lengths = np.zeros((len(agents), copies)), np.zeros(copies, np.int64)
        self.raw_returns, self.has_raw_returns = np.zeros(copies), np.zeros(copies, bool)
        self.seats = {agent: seat for seat, agent in enumerate(agents)}
        self._finished: list[Finished] = []
        self.limit_to(None)

    def limit_to(self, episodes: int | None) -> None:
        """Has the copies finish that many more episodes between them, or with None, go on without end."""
        copies = len(self.lengths)
        self.left: list[Any] = [math.inf] * copies if episodes is None else shares(episodes, copies)

    def begin(self, which: Any) -> None:
        """Starts an episode in one copy, or in those that an array of flags selects."""
        self.returns.T[which], self.lengths[which], self.raw_returns[which] = 0, 0, 0

    def end(self, copy: int, info: Any, has_diverged: bool = False) -> None:
        """Ends the episode of a copy that has one agent, given its last `info`."""
        total = self.raw_returns.item(copy) if self.has_raw_returns[copy] else self.returns.item(0, copy)
        totals = info.get(TOTALS_KEY) if isinstance(info, Mapping) else None
        numbers = numbers_in({**info, **totals} if isinstance(totals, Mapping) else info)
        self._add(copy, Finished(total, self.lengths.item(copy), numbers, {}, has_diverged))

    def end_game(self, copy: int, last_numbers: Mapping[str, dict[str, float]], has_diverged: bool) -> None:
        """Does the same for a game. `last_numbers` has the last `info` of each agent whose return counts."""
        returns = {agent: self.returns.item(self.seats[agent], copy) for agent in last_numbers}
        mean, numbers = statistics.fmean(returns.values() or [0]), _means(last_numbers.values())
        self._add(copy, Finished(mean, self.lengths.item(copy), numbers, returns, has_diverged))

    def _add(self, copy: int, episode: Finished) -> None:
        self._finished.append(episode)
        self.left[copy] -= 1

    def take(self) -> list[Finished]:
        """The episodes that have ended since the last call."""
        finished, self._finished = self._finished, []
        return finished


def shares(episodes: int, copies: int) -> list[int]:
    """How many episodes each copy runs. Taking the first ones to finish would favour short ones."""
    return [len(range(i, episodes, copies)) for i in range(copies)]


def returns_by(names: Mapping[str, Sequence[str]], episodes: Sequence[Finished]) -> dict[str, float]:
    """For each name, the mean return of its agents, over the episodes in which any of them took part."""
    means = {
        name: [
            statistics.fmean(own)
            for each in episodes
            if (own := [each.returns[agent] for agent in agents if agent in each.returns])
        ]
        for name, agents in names.items()
    }
    return {name: statistics.fmean(values) for name, values in means.items() if values}


def success_flag(info: Mapping[str, Any]) -> Any:
    """Whether the episode succeeded, or None if its numbers do not say. They may be JAX arrays."""
    return next((info[key] != 0 for key in SUCCESS_KEYS if key in info), None)


class InfoMeans(NamedTuple):
    """The success rate of several episodes, if they have one, and the mean of each number in their `info`."""

    success_rate: float | None
    means: dict[str, float]

    def as_metrics(self, success_name: str, prefix: str) -> dict[str, float]:
        success = {} if self.success_rate is None else {success_name: self.success_rate}
        return {**success, **{prefix + key: mean for key, mean in self.means.items()}}


class InfoAverager:
    """Averages the last `info` over each set of episodes that it is called with, all of one environment.

    Some environments set their success flag only on success. So once any episode has had the flag, an episode
    without it is a failure.
    """

    def __init__(self) -> None:
        self.has_success_flag = False

    def __call__(self, infos: Collection[dict[str, float]]) -> InfoMeans:
        flags = [flag for info in infos if (flag := success_flag(info)) is not None]
        self.has_success_flag |= bool(flags)
        return InfoMeans(sum(flags) / len(infos) if self.has_success_flag else None, _means(infos))
