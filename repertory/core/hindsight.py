"""How an agent asks its actors to store finished episodes again, with other goals."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.envs.goals import GoalFunctions

__all__ = ["Episode", "GoalFunctions", "Hindsight", "Stretch"]


class Episode(NamedTuple):
    """A finished episode of T steps, as NumPy arrays. Goals have the environment's own values and dtypes.

    Attributes:
        achieved: [T, ...] the achieved goal after each step.
        desired: [T, ...] the desired goal after each step.
        reward: [T] each step's reward.
        terminal: [T] whether each step terminated the episode.
        infos: each step's `info`.
    """

    achieved: np.ndarray
    desired: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    infos: Sequence[dict[str, Any]]


class Stretch(NamedTuple):
    """n consecutive steps of an episode, as they would have been with another goal.

    It is stored as an episode of its own, which ends as at a time limit unless its last step terminates. If
    an earlier step terminates, the rest is one more episode.

    Attributes:
        start: the index of its first step in the episode.
        goal: the desired goal of all its observations.
        reward: [n] the new rewards.
        terminal: [n] whether each step now terminates.
    """

    start: int
    goal: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hindsight:
    """Relabelling, for `Replay.hindsight`. The relabelled steps count toward no step budget or replay ratio.

    Attributes:
        relabel: `(episode, goal functions, NumPy generator) -> stretches`. It runs in the actors, outside
            jit. Under `--inference learner` they import its module, which should then not import JAX.
        copies: how many relabelled steps it gives, at most, for each real one.
    """

    relabel: Callable[[Episode, GoalFunctions, np.random.Generator], Iterable[Stretch]]
    copies: int
