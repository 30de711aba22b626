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
from repertory.envs import evaluation, maker, space_json
from repertory.envs.adapters.pettingzoo import Game
from repertory.envs.batch import FIRST, PAUSED, EnvBatch, Envs
from repertory.envs.episodes import InfoAverager, returns_by
from repertory.envs.evaluation import Cap, Player, Scores
from repertory.envs.games import Games
from repertory.envs.maker import EnvMaker
from repertory.envs.masks import BadMask
from repertory.envs.observations import BadObservation
from repertory.envs.roster import Roster
from repertory.envs.vector_batch import VectorEpisodes
from repertory.job import origins
from repertory.job.resolve import env_maker
from repertory.runtime import seeds
from repertory.runtime.console import say
from repertory.runtime.user_code import as_usage_error
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import named_code, run_description, run_folder
from repertory.store import trust as folder_trust
from repertory.store.run_description import RunDescription
from repertory.store.saved_policy import SavedPolicy, choose

# Wraps an environment that the policy is about to play. A Game or VectorEpisodes gets watchers instead.
Wrap = Callable[[Any, SavedPolicy], Any]


def _find_env(description: RunDescription, out: Path) -> Any:
    if description.env is None:
        how = "on an environment with no importable name" if description.has_env else "with no environment"
        raise UsageError(f"{out} was trained {how}. Give --env.")
    try:
        return maker.find_env(description.env)
    except UsageError as error:
        raise UsageError(f"{error} Give --env to say where the environment is now.") from error


def _may_be_the_same(given: str, stored: str | None) -> bool:
    """Whether `--env` may stand for the run's own environment, which has no name, or whose file has moved."""
    if stored is None or origins.short_name(given) == origins.short_name(stored):
        return True
    file, _, function = stored.rpartition(":")
    return file.endswith(".py") and not Path(file).exists() and given.endswith(f":{function}")


def _settings(out: Path, description: RunDescription, env: str | None, env_kwargs: Any) -> RunSettings:
    """The run's arguments for its environment are not given to another one. Its wrappers are."""
    stored = run_folder.settings(out)
    kept = ("env_kwargs", "eval_max_steps", "wrapper", "envs_per_actor", "randomise")
    run = fields.override(RunSettings(randomise=False), {key: stored[key] for key in kept if key in stored})
    if env and run.randomise and not _may_be_the_same(env, description.env):
        say(f"{env} does not get the run's domain randomisation.")
        run = dataclasses.replace(run, randomise=False)
    has_eval_env = any(stored.get(key, "none") != "none" for key in ("eval_env", "eval_env_kwargs"))
    if has_eval_env and not env and env_kwargs is None:
        say("This plays the training environment. For the run's evaluation one, give --env or --env-kwargs.")
    if env_kwargs is not None:
        return fields.override(run, {"env_kwargs": env_kwargs})
    if not (env and run.env_kwargs):
        return run
    if _may_be_the_same(env, description.env):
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

    pairs = (policy.part_of(observation_space), policy.observation_space), (action_space, policy.action_space)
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


def _check_game(game: Game, roster: Roster) -> None:
    wanted = {agent: (space, roster.action_spaces[agent]) for agent, space in roster.unmasked_spaces.items()}
    for agent in {**wanted, **game.spaces}:
        if wanted.get(agent) != game.spaces.get(agent):
            ours, theirs = (
                " and ".join(map(describe, each.get(agent, ()))) or "none" for each in (wanted, game.spaces)
            )
            raise UsageError(
                f"For the agent {agent!r} the policy has the spaces {ours}, and the environment {theirs}."
            )


def _make_envs(
    policy: SavedPolicy, make_env: EnvMaker, env_seeds: Sequence[int], members: int, has_env: bool, wrap: Wrap
) -> Envs:
    """Checked environments. Observations and actions are converted by the policy's spaces, not their own.

    If a batch's members may be different tasks, it is one batch of `members`.
    """
    spec = dataclasses.replace(
        policy.env, make_env=make_env, masked=policy.takes_mask, observation_space=policy.observation_space
    )

    def checked(env: Any) -> Any:
        if isinstance(env, Game) != bool(spec.roster):
            theirs, ours = ("one agent", "several agents")[:: 1 if spec.roster else -1]
            raise UsageError(f"The policy was trained with {ours}, and the environment has {theirs}.")
        if spec.roster:
            _check_game(env, spec.roster)
            return env
        env = spec.with_mask(env)
        check_spaces(env.observation_space, env.action_space, policy, exactly=has_env)
        return env

    def make(seed: int) -> Any:
        with contextlib.ExitStack() as stack:
            env = stack.enter_context(contextlib.closing(unused.pop() if unused else make_env(seed)))
            env = wrap(checked(env), policy)
            stack.pop_all()
        return env

    with as_usage_error("Cannot make the environment"):
        unused = [make_env(env_seeds[0])]
        if (known := make_env.with_batch_info(unused[0])).may_mix_tasks:
            with contextlib.closing(unused[0]) as one_member:
                checked(one_member)
            batch = VectorEpisodes(dataclasses.replace(spec, make_env=known), [env_seeds[0]] * members)
            envs = wrap(batch, policy)
        else:
            envs = (Games if spec.roster else EnvBatch)(spec, env_seeds, allow_fewer=True, make=make)
    envs.observations = policy.observations
    return envs


def _as_player(policy: SavedPolicy) -> Player:
    if (roster := policy.env.roster) is None:
        return lambda envs: policy.act(
            envs.observation, envs.row.step_type == FIRST, paused=envs.row.step_type == PAUSED
        )
    players = {agent: policy.for_player(agent) for agent in roster.agents}

    def act(games: Games, agent: str) -> np.ndarray:
        step_type, seen = games.row.step_type[games.streams[agent]], roster.actions[agent].seen
        if np.all(step_type == PAUSED):
            return np.zeros((games.count, *seen.shape), seen.dtype)
        return players[agent].act(games.observation_of(agent), step_type == FIRST, paused=step_type == PAUSED)

    return lambda games: {agent: act(games, agent) for agent in players}


def _opponent(name: str, roster: Roster, sample: bool, seed: int) -> Player:
    if len(roster.agents) != 2:
        raise UsageError(
            f"--opponent is for games of two players, and this one has {len(roster.agents)} agents."
        )
    if name == "random":
        return evaluation.RandomPlay(seeds.derive(seed, "opponent"))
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
    player = _as_player(other)
    if theirs.action_unit == roster.action_unit:
        return player
    return lambda games: {
        agent: roster.actions[agent].encode(theirs.actions[agent].decode(actions))
        for agent, actions in player(games).items()
    }


def _play_game(
    games: Games,
    policy: SavedPolicy,
    episodes: int,
    cap: Cap,
    opponent: str | None,
    player: str | None,
    seed: int,
) -> tuple[Any, dict[str, Any]]:
    """The episodes, with `player`'s returns if one is named, and the statistics that only a game has."""
    roster, own = games.roster, _as_player(policy)
    if opponent is None and roster.pool:
        say("The opponent plays at random. For another one, see --opponent.")
        opponent = "random"
    finished: Any
    if opponent is None:
        finished = evaluation.play(games, own, episodes, cap)
    else:
        other = _opponent(opponent, roster, policy.samples, seed)
        finished = evaluation.play_against(games, own, other, episodes, cap, player=player)
    extra: dict[str, Any] = {
        "agent_returns": returns_by({agent: [agent] for agent in roster.agents}, finished),
        "group_returns": returns_by(roster.groups, finished),
    }
    if player is not None:
        finished = [each._replace(episode_return=each.returns.get(player, 0.0)) for each in finished]
    if opponent is not None:
        signs = np.sign([each.episode_return for each in finished])
        rates = {"win_rate": signs > 0, "draw_rate": signs == 0, "loss_rate": signs < 0}
        extra |= {"opponent": opponent, **{name: float(each.mean()) for name, each in rates.items()}}
    return finished, extra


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
    description = run_description.read(out)
    run = _settings(out, description, env, env_kwargs)
    if wrapper:
        run = fields.override(run, {"wrapper": wrapper})
    from_folder = {
        "wrapper": () if wrapper else run.wrapper,
        "randomise": run.randomise,
        "env_kwargs": run.env_kwargs if env_kwargs is None else {},
    }
    needed = [*([] if env else named_code.in_env(description)), *named_code.in_settings(from_folder)]
    folder_trust.admit(out, description, needed, trust)
    source = maker.find_env(env) if env else _find_env(description, out)
    policy = SavedPolicy(choose(out, best), sample, seed, agent).without_critic_keys()
    run = dataclasses.replace(run, raw_observations=bool(policy.env.rules.raw_observations))
    roster, make_env = policy.env.roster, adapt(env_maker(source, run))
    env_seeds = [seeds.derive(seed, purpose, index) for index in range(min(episodes, evaluation.MAX_ENVS))]
    if not roster and (opponent or player):
        raise UsageError("--opponent and --player are for a game of several agents, and this run has one.")
    if roster and player is not None and player not in roster.agents:
        raise UsageError(f"The game has no agent {player!r}. {suggest(player, roster.agents)}")
    sizes = env_seeds, run.envs_per_actor or 1
    try:
        with (
            seeds.global_generators(seed, purpose),
            contextlib.closing(_make_envs(policy, make_env, *sizes, description.has_env, wrap)) as envs,
        ):
            cap = Cap.of(max_steps or run.eval_max_steps, envs.time_limit)
            if isinstance(envs, Games):
                finished, extra = _play_game(envs, policy, episodes, cap, opponent, player, env_seeds[0])
            else:
                finished, extra = evaluation.play(envs, _as_player(policy), episodes, cap), {}
    except (BadObservation, BadMask) as error:
        raise UsageError(f"The environment does not fit the policy's spaces. {error}") from error
    if isinstance(envs, VectorEpisodes) and len(finished) != episodes:
        say(f"Played {len(finished)} episodes, so that each of the batch's {envs.count} members has as many.")
    if diverged := sum(each.has_diverged for each in finished):
        extra["diverged"] = diverged
        say(f"{diverged} of {len(finished)} episodes ended with NaN or infinity. That last step is left out.")
    scores, returns = Scores.of(finished, cap, InfoAverager()), [each.episode_return for each in finished]
    return {
        "mean_return": scores.mean_return,
        "std_return": statistics.pstdev(returns),
        "episodes": len(returns),
        "mean_length": scores.mean_length,
        "capped": scores.capped,
        "returns": returns,
        **({} if scores.info.success_rate is None else {"success_rate": scores.info.success_rate}),
        "info": scores.info.means,
        **extra,
    }
