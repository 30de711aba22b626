"""Finds out what a PettingZoo environment is like, by playing it at random, and groups its agents."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from repertory.core import spaces as nested
from repertory.core.errors import UsageError, one_line, suggest
from repertory.core.spaces import choice_sizes, is_masked
from repertory.envs import masks, playing, space_json
from repertory.envs.adapters.pettingzoo import Game, Turn
from repertory.envs.games import Games
from repertory.envs.observations import BadObservation
from repertory.envs.roster import INDEX_KEY, Roster
from repertory.runtime.console import Say

_TRIAL_STEPS = 30


class GameSettings(NamedTuple):
    """The run's settings that only a game of several agents has a use for."""

    groups: str | Mapping[str, Sequence[Any]] = "spaces"
    self_play: bool = False
    self_play_pool: int = 8
    self_play_latest: float = 0.5


def _stem(agent: str) -> str:
    """`adversary` for `adversary_2`."""
    return re.sub(r"[_ -]*\d+$", "", agent) or "agents"


def _given_groups(given: Mapping[str, Sequence[str]], agents: Sequence[str]) -> dict[str, tuple[str, ...]]:
    groups = {name: tuple(map(str, members)) for name, members in given.items() if members}
    listed = [agent for members in groups.values() for agent in members]
    for agent in listed:
        if agent not in agents:
            raise UsageError(
                f"groups names the agent {agent!r}, which the environment lacks. {suggest(agent, agents)}"
            )
    if wrong := [agent for agent in agents if listed.count(agent) != 1]:
        raise UsageError(
            f"groups must name each agent exactly once, and names {wrong[0]!r} "
            f"{listed.count(wrong[0])} times."
        )
    return groups


def _groups(how: Any, kinds: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """`kinds` has a text for each agent, which is the same for agents with the same spaces."""
    if isinstance(how, Mapping):
        groups = _given_groups(how, list(kinds))
    else:
        by_key: dict[Any, list[str]] = {}
        for agent, kind in kinds.items():
            by_key.setdefault({"spaces": kind, "names": (kind, _stem(agent)), "each": agent}[how], []).append(
                agent
            )
        stems = ["+".join(dict.fromkeys(map(_stem, members))) for members in by_key.values()]
        groups = {
            stem if stems.count(stem) == 1 and len(stem) < 40 else members[0]: tuple(members)
            for stem, members in zip(stems, by_key.values(), strict=True)
        }
    for name, members in groups.items():
        if other := next((agent for agent in members if kinds[agent] != kinds[members[0]]), None):
            raise UsageError(f"The group {name!r} has {members[0]!r} and {other!r}, whose spaces differ.")
    return groups


def _check_spaces(game: Game) -> None:
    for agent, (observations, actions) in game.spaces.items():
        try:
            nested.check_supported(observations, "observation")
            nested.check_supported(actions, "action")
        except UsageError as error:
            raise UsageError(f"For the agent {agent!r}: {error}") from error
        if isinstance(observations, spaces.Dict) and INDEX_KEY in observations.spaces:
            raise UsageError(
                f"The observations of {agent!r} have the key {INDEX_KEY!r}, which Repertory adds. Rename it."
            )


def _state_space(game: Game) -> spaces.Space | None:
    """Call it after a reset. An environment with a `state()` may have no `state_space`."""
    try:
        state = game.env.state()
    except (NotImplementedError, AttributeError):
        return None
    if isinstance(declared := getattr(game.env, "state_space", None), spaces.Space):
        return declared
    array = np.asarray(state)
    return spaces.Box(-np.inf, np.inf, array.shape) if array.dtype.kind in "biuf" and array.ndim else None


def _roster(game: Game, masked: Sequence[str], settings: GameSettings) -> Roster:
    own = {
        agent: masks.folded_space(*both) if agent in masked else both[0]
        for agent, both in game.spaces.items()
    }
    actions = {agent: both[1] for agent, both in game.spaces.items()}
    kinds = {agent: repr([space_json.to_json(each[agent]) for each in (own, actions)]) for agent in own}
    pool = settings.self_play_pool * settings.self_play
    return Roster(
        own,
        actions,
        tuple(masked),
        _groups(settings.groups, kinds),
        None,
        False,
        pool,
        settings.self_play_latest,
    )


class _Trial:
    """Plays a game at random for some steps. What it has found so far stays valid if it is interrupted.

    Attributes:
        giving_masks: the agents that have had a mask in their `info`.
        failure: why the trial is incomplete, or None once it is complete.
    """

    def __init__(self, game: Game) -> None:
        self._game, self.giving_masks = game, set[str]()
        self.state_space: spaces.Space | None = None
        self.failure: str | None = "it did not answer in time"

    def run(self, roster: Roster, seed: int) -> None:
        """Raises UsageError if the game breaks PettingZoo's contract. It leaves the game open."""
        self._game.watchers = [self._watch]
        try:
            games = Games(lambda seed: self._game, roster, [seed])
            playing.play(games, playing.RandomPlay(seed), 2, _TRIAL_STEPS, bool)
            self.failure = None
        except UsageError:
            raise
        except (BadObservation, masks.BadMask) as error:
            raise UsageError(f"The environment does not fit its spaces. {error}") from error
        except Exception as error:
            self.failure = one_line(error).rstrip(".")

    def _watch(self, actions: Any, turns: list[Turn]) -> None:
        self.giving_masks |= {turn.agent for turn in turns if masks.in_info(turn.info) is not None}
        self._game.check_spaces()
        if actions is None:
            self.state_space = _state_space(self._game)


def inspect(
    game: Game,
    seed: int,
    wants_masks: bool | None,
    settings: GameSettings,
    say: Say,
    stall_guard: contextlib.AbstractContextManager[Any],
) -> Roster:
    """Raises UsageError for a game that cannot be served. An exception of the game's own is only noted."""
    _check_spaces(game)
    if settings.self_play and len(game.spaces) != 2:
        raise UsageError(
            f"self_play is for games of two players, and this one has {len(game.spaces)} agents."
        )
    maskable = [
        agent
        for agent, (observations, actions) in game.spaces.items()
        if choice_sizes(actions) and not is_masked(observations, choice_sizes(actions))
    ]
    trial = _Trial(game)
    with stall_guard:  # The trial honours any mask, since a game may not survive an illegal move.
        trial.run(_roster(game, [] if wants_masks is False else maskable, GameSettings()), seed)
    has_masks = not trial.giving_masks.isdisjoint(maskable)
    roster = _roster(game, maskable if (has_masks if wants_masks is None else wants_masks) else [], settings)
    if trial.failure:
        say(f"The environment could not be checked here: {trial.failure}.")
    if len(roster.groups) > 1:
        say(
            "The groups are "
            + "; ".join(f"{name}: {', '.join(each)}" for name, each in roster.groups.items())
            + "."
        )
    return dataclasses.replace(roster, state_space=trial.state_space)
