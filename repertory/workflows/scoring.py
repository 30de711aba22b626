"""`repertory eval` and `record`: a saved policy, played in its environment."""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from repertory.core import spaces
from repertory.core.errors import UsageError
from repertory.envs import names, space_json
from repertory.envs.adapters.pettingzoo import Game
from repertory.envs.batch import EnvBatch
from repertory.envs.maker import EnvMaker
from repertory.envs.masks import BadMask
from repertory.envs.observations import BadObservation
from repertory.job.resolve import env_maker
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.lookup import origins
from repertory.launch.policies import game_play
from repertory.loops import evaluator
from repertory.runtime import seeds
from repertory.runtime.console import say
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import named_code, run_folder
from repertory.store import trust as folder_trust
from repertory.store.saved_policy import SavedPolicy, choose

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
                scores, extra = game_play.play(
                    policy, make_env, env_seeds, *how, lambda game: wrap(game, policy)
                )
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
