"""Hindsight experience replay: an add-on that replays each episode as if it had aimed for what it reached.

Andrychowicz et al. 2017 (arXiv 1707.01495).
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import numpy as np

from repertory.core.config import about
from repertory.core.errors import UsageError
from repertory.core.hindsight import Episode, GoalFunctions, Hindsight, Stretch
from repertory.core.sources import Replay
from repertory.core.task import Task

# Actors import this file for `future`, and under `--inference learner` they do without JAX.
if TYPE_CHECKING:
    from repertory.core.agent import Agent

__all__ = ["Config", "add_on", "future"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """HER's settings. They are listed beside the wrapped agent's own."""

    her_copies: Annotated[int, about("relabelled copies of each step: the paper's k", ge=1, le=64)] = 4


def future(episode: Episode, goals: GoalFunctions, random: np.random.Generator) -> Iterator[Stretch]:
    """One copy of an episode, in which each step's goal is one that it or a later step achieved.

    The episode is cut into stretches that each end at their goal, so that n-step windows have one goal. Each
    end is drawn uniformly from the steps that are left. Seen from any one step, its goal is then uniform over
    its future, as in the paper.
    """
    start, length = 0, len(episode.reward)
    while start < length:
        steps = slice(start, int(random.integers(start, length)) + 1)
        achieved, infos = episode.achieved[steps], episode.infos[steps]
        desired = np.broadcast_to(achieved[-1], achieved.shape)
        # What `step` paid beyond `compute_reward`, such as a penalty for a crash, holds for any goal.
        old = goals.reward(achieved, episode.desired[steps], infos)
        other = np.where(np.isclose(episode.reward[steps], old), 0, episode.reward[steps] - old)
        # The episode's last step keeps any termination: its new goal is the one that it achieved.
        terminal = episode.terminal[steps] | goals.terminated(achieved, desired, infos)
        yield Stretch(start, achieved[-1], goals.reward(achieved, desired, infos) + other, terminal)
        start = steps.stop


def add_on(
    agent: "Agent",
    task: Task,
    config: Config = Config(),
    *,
    relabel: Callable[[Episode, GoalFunctions, np.random.Generator], Iterable[Stretch]] = future,
) -> "Agent":
    """Has the actors store `her_copies` relabelled copies of every episode. The losses stay as they are.

    Args:
        agent: an agent that learns single steps or n-step windows from replay, such as `dqn` or `sac`.
        task: the environment's spaces. It must follow Gymnasium-Robotics' contract for goals.
        config: the settings.
        relabel: replaces `future`. It is called once for each copy.
    """
    replays = {name: source for name, source in agent.sources.items() if isinstance(source, Replay)}
    if not replays or any(source.stride > 1 for source in replays.values()):
        raise UsageError("+her needs an agent that learns single steps from replay, such as dqn, td3 or sac.")
    task.require_goals()
    copies = config.her_copies

    def all_copies(episode: Episode, goals: GoalFunctions, random: np.random.Generator) -> Iterator[Stretch]:
        for _ in range(copies):
            yield from relabel(episode, goals, random)

    hindsight = Hindsight(relabel=all_copies, copies=copies)
    changed = {name: dataclasses.replace(source, hindsight=hindsight) for name, source in replays.items()}
    return dataclasses.replace(agent, sources={**agent.sources, **changed})
