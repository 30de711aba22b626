"""`eval` and `record` for a game of several agents: saved policies, each acting for the agents by name."""

import contextlib
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.errors import UsageError, suggest
from repertory.core.spaces import describe
from repertory.envs import playing
from repertory.envs.adapters.pettingzoo import Game
from repertory.envs.batch import FIRST, PAUSED, Finished
from repertory.envs.games import Games
from repertory.envs.playing import Play
from repertory.envs.roster import Roster
from repertory.launch.base.user_errors import as_usage_error
from repertory.loops import evaluator
from repertory.runtime import seeds
from repertory.runtime.console import say
from repertory.store.saved_policy import SavedPolicy


def _as_play(policy: SavedPolicy, roster: Roster) -> Play:
    players = {agent: policy.for_player(agent) for agent in roster.agents}

    def act(games: Games, agent: str) -> np.ndarray:
        step_type, seen = games.step_type[games.streams_of(agent)], roster.actions[agent].seen
        if np.all(step_type == PAUSED):
            return np.zeros((games.count, *seen.shape), seen.dtype)
        return players[agent].act(games.observations(agent), step_type == FIRST, paused=step_type == PAUSED)

    return lambda games: {agent: act(games, agent) for agent in players}


def _check_game(game: Any, roster: Roster) -> Game:
    if not isinstance(game, Game):
        game.close()
        raise UsageError("The policy was trained on a game of several agents, and the environment has one.")
    own: Any = roster.observation_spaces
    wanted = {
        agent: (
            own[agent]["observation"] if agent in roster.masked else own[agent],
            roster.action_spaces[agent],
        )
        for agent in roster.agents
    }
    for agent in {**wanted, **game.spaces}:
        if wanted.get(agent) != game.spaces.get(agent):
            game.close()
            ours, theirs = (
                " and ".join(map(describe, each.get(agent, ()))) or "none" for each in (wanted, game.spaces)
            )
            raise UsageError(
                f"For the agent {agent!r} the policy has the spaces {ours}, and the environment {theirs}."
            )
    return game


def _opponent(name: str, roster: Roster, sample: bool, seed: int) -> Play:
    if len(roster.agents) != 2:
        raise UsageError(
            f"--opponent is for games of two players, and this one has {len(roster.agents)} agents."
        )
    if name == "random":
        return playing.RandomPlay(seeds.derive(seed, "opponent"))
    other = SavedPolicy(Path(name).expanduser(), sample, seeds.derive(seed, "opponent"), None)
    theirs = other.env.roster
    if theirs is None or (theirs.observation_spaces, theirs.action_spaces) != (
        roster.observation_spaces,
        roster.action_spaces,
    ):
        raise UsageError(f"The opponent {name} was trained on a game with other agents or other spaces.")
    if not sample:
        say(
            "Both policies are greedy, so a game with no chance in it always goes the same way. See --sample."
        )
    return _as_play(other, roster)


def play(
    policy: SavedPolicy,
    make_game: Callable[[int], Any],
    env_seeds: Sequence[int],
    episodes: int,
    max_steps: int | None,
    opponent: str | None,
    player: str | None,
    wrap: Callable[[Game], object],
) -> tuple[evaluator.Scores, dict[str, Any]]:
    """The scores, which are `player`'s if one is named, and the entries that only a game has.

    `wrap` is called with each game before it starts.
    """
    roster = policy.env.roster
    assert roster is not None
    if player is not None and player not in roster.agents:
        raise UsageError(f"The game has no agent {player!r}. {suggest(player, roster.agents)}")
    if opponent is None and roster.pool:
        say("The opponent plays at random. For another one, see --opponent.")
        opponent = "random"
    other = None if opponent is None else _opponent(opponent, roster, policy.samples, env_seeds[0])
    with as_usage_error("Cannot make the environment"):
        games = Games(lambda seed: _check_game(make_game(seed), roster), roster, env_seeds, allow_fewer=True)
    own, cap = _as_play(policy, roster), evaluator.step_cap(max_steps, None)
    with contextlib.closing(games):
        for game in games.games:
            wrap(game)
        if other and player is None:
            finished = playing.against(games, own, other, episodes, cap, bool)
        else:
            seat = next(each for each in roster.agents if each != player) if other else None
            finished = playing.play(games, own, episodes, cap, bool, other, seat)
    assert finished is not None
    by_agent = playing.returns_by({agent: [agent] for agent in roster.agents}, finished)
    extra: dict[str, Any] = {
        "agent_returns": by_agent,
        "group_returns": playing.returns_by(roster.groups, finished),
    }
    if player is not None:
        finished = [each._replace(episode_return=each.returns.get(player, 0.0)) for each in finished]
    return evaluator.summarise(finished, cap), extra | (
        {"opponent": opponent, **_outcomes(finished)} if other else {}
    )


def _outcomes(finished: Sequence[Finished]) -> dict[str, float]:
    """By the sign of the policy's return."""
    signs = np.sign([each.episode_return for each in finished]).tolist()
    names = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1}
    return {name: statistics.fmean(each == sign for each in signs) for name, sign in names.items()}
