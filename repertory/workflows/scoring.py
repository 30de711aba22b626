"""`repertory eval` and `record`: a saved policy, played in its environment or its game."""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from repertory.core import spaces
from repertory.core.errors import UsageError, suggest
from repertory.core.spaces import describe
from repertory.envs import names, playing, space_json
from repertory.envs.adapters.pettingzoo import Game
from repertory.envs.batch import FIRST, PAUSED, EnvBatch, Finished
from repertory.envs.games import Games
from repertory.envs.maker import EnvMaker
from repertory.envs.masks import BadMask
from repertory.envs.observations import BadObservation
from repertory.envs.playing import Play
from repertory.envs.roster import Roster
from repertory.job import origins
from repertory.job.resolve import env_maker
from repertory.loops import evaluator
from repertory.runtime import seeds
from repertory.runtime.console import say
from repertory.runtime.user_code import as_usage_error
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import named_code, run_folder
from repertory.store import trust as folder_trust
from repertory.store.saved_policy import SavedPolicy, choose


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


def play_game(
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


# Wraps an environment that the policy is about to play. For a Game, it adds a watcher instead.
Wrap = Callable[[Any, SavedPolicy], Any]


def _find_env(description: dict[str, Any], out: Path) -> Any:
    if description["env"] is None:
        how = "on an environment with no importable name" if description["has_env"] else "with no environment"
        raise UsageError(f"{out} was trained {how}. Give --env.")
    try:
        return names.find_env(description["env"])
    except UsageError as error:
        raise UsageError(f"{error} Give --env to say where the environment is now.") from error


def _may_be_the_same(given: str, stored: str | None) -> bool:
    """Whether `--env` may stand for the run's own environment, which has no name, or whose file has moved."""
    if stored is None or origins.short_name(given) == origins.short_name(stored):
        return True
    file, _, function = stored.rpartition(":")
    return file.endswith(".py") and not Path(file).exists() and given.endswith(f":{function}")


def _settings(out: Path, description: dict[str, Any], env: str | None, env_kwargs: Any) -> RunSettings:
    """The run's arguments for its environment are not given to another one. Its wrappers are."""
    stored = run_folder.settings(out)
    run = fields.override(
        RunSettings(),
        {key: stored[key] for key in ("env_kwargs", "eval_max_steps", "wrapper") if key in stored},
    )
    has_eval_env = any(stored.get(key, "none") != "none" for key in ("eval_env", "eval_env_kwargs"))
    if has_eval_env and not env and env_kwargs is None:
        say("This plays the training environment. For the run's evaluation one, give --env or --env-kwargs.")
    if env_kwargs is not None:
        return fields.override(run, {"env_kwargs": env_kwargs})
    if not (env and run.env_kwargs):
        return run
    if _may_be_the_same(env, description["env"]):
        say(f"{env} gets the run's env_kwargs, {run.env_kwargs}. --env-kwargs replaces them.")
        return run
    say(f"{env} does not get the run's env_kwargs, {run.env_kwargs}. Give its own with --env-kwargs.")
    return dataclasses.replace(run, env_kwargs={})


def check_spaces(observation_space: Any, action_space: Any, policy: SavedPolicy, exactly: bool) -> None:
    """Refuses an environment that the policy does not fit.

    Spaces that were inferred from a dataset have that dataset's bounds, so `exactly` is false for them, and
    only their shapes are compared.
    """

    def shapes(space: Any) -> Any:
        return [
            (path, leaf.shape, isinstance(leaf, gymnasium.spaces.Box)) for path, leaf in spaces.leaves(space)
        ]

    pairs = (observation_space, policy.observation_space), (action_space, policy.action_space)
    for theirs, ours in pairs:
        if (
            space_json.from_json(space_json.to_json(theirs)) != ours
            if exactly
            else shapes(theirs) != shapes(ours)
        ):
            raise UsageError(f"The policy was trained on {ours}, and the environment has {theirs}.")
    own = policy.action_space
    if isinstance(own, gymnasium.spaces.Discrete) and int(own.start + own.n - 1) not in action_space:
        raise UsageError(f"The policy was trained on {own}, and the environment has {action_space}.")


def _play(
    policy: SavedPolicy,
    make_env: EnvMaker,
    env_seeds: Sequence[int],
    episodes: int,
    max_steps: int | None,
    has_env: bool,
    wrap: Wrap,
) -> evaluator.Scores:
    def make_one(seed: int) -> gymnasium.Env:
        if isinstance(env := make_env(seed), Game):
            raise UsageError("The policy was trained with one agent, and the environment has several.")
        return wrap(env, policy)

    with as_usage_error("Cannot make the environment"):
        envs = EnvBatch(make_one, env_seeds, allow_fewer=True)
    with contextlib.closing(envs):
        check_spaces(envs.observations.own, envs.actions.own, policy, exactly=has_env)
        # Actions are scaled by the bounds that the policy was trained with, which may be a dataset's.
        envs.observations, envs.actions = policy.observations, policy.actions
        scores = evaluator.evaluate(envs, policy.act, episodes, max_steps)
    assert scores is not None
    return scores


def score(
    out: Path,
    *,
    episodes: int,
    seed: int,
    sample: bool,
    best: bool,
    max_steps: int | None,
    env: str | None,
    agent: str | None,
    env_kwargs: Any = None,
    wrapper: Sequence[str] = (),
    trust: bool = False,
    purpose: str = "eval",
    opponent: str | None = None,
    player: str | None = None,
    wrap: Wrap = lambda env, policy: env,
    adapt: Callable[[EnvMaker], EnvMaker] = lambda make_env: make_env,
) -> dict[str, Any]:
    """Plays a run's policy, and returns the statistics of its episodes.

    `purpose` goes into the seeds, so that an imitator is not scored from its demonstrations' start states.
    `adapt` may change how the environments are made, and `wrap` wraps each one.
    """
    description = run_folder.describe(out)
    run = _settings(out, description, env, env_kwargs)
    if wrapper:
        run = fields.override(run, {"wrapper": wrapper})
    from_folder = {
        "wrapper": () if wrapper else run.wrapper,
        "env_kwargs": run.env_kwargs if env_kwargs is None else {},
    }
    needed = [*([] if env else folder_trust.code_in_env(description)), *named_code.in_settings(from_folder)]
    folder_trust.admit(out, description, needed, trust)
    source = names.find_env(env) if env else _find_env(description, out)
    policy = SavedPolicy(choose(out, best), sample, seed, agent)
    make_env = adapt(dataclasses.replace(env_maker(source, run), masked=policy.takes_mask))
    env_seeds = [seeds.derive(seed, purpose, index) for index in range(min(episodes, evaluator.MAX_ENVS))]
    max_steps, extra = max_steps or run.eval_max_steps, dict[str, Any]()
    if not policy.env.roster and (opponent or player):
        raise UsageError("--opponent and --player are for a game of several agents, and this run has one.")
    try:
        with seeds.global_generators(seed, purpose):
            if policy.env.roster:
                how = episodes, max_steps, opponent, player
                scores, extra = play_game(policy, make_env, env_seeds, *how, lambda game: wrap(game, policy))
            else:
                scores = _play(policy, make_env, env_seeds, episodes, max_steps, description["has_env"], wrap)
    except (BadObservation, BadMask) as error:
        raise UsageError(f"The environment does not fit the policy's spaces. {error}") from error
    return {
        "mean_return": statistics.fmean(scores.returns),
        "std_return": statistics.pstdev(scores.returns),
        "episodes": len(scores.returns),
        "mean_length": statistics.fmean(scores.lengths),
        "capped": scores.capped,
        "returns": scores.returns,
        **({} if scores.info.success_rate is None else {"success_rate": scores.info.success_rate}),
        "info": scores.info.means,
        **extra,
    }
