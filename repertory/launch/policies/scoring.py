"""`repertory eval` and `record`: a saved policy, played in its environment."""

import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium

from repertory.core.compute import seeds
from repertory.core.envs import space_json, spaces
from repertory.core.envs.batch import EnvBatch
from repertory.core.envs.factory import EnvMaker
from repertory.core.errors import UsageError
from repertory.core.loops import evaluator
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.lookup import env_names
from repertory.launch.policies.saved_policy import SavedPolicy, choose
from repertory.launch.records import run_folder
from repertory.launch.settings import fields, settings_file
from repertory.launch.settings.run_settings import RunSettings


def _find_env(description: dict[str, Any], out: Path) -> Any:
    if description["env"] is None:
        how = "on an environment with no importable name" if description["has_env"] else "with no environment"
        raise UsageError(f"{out} was trained {how}. Give --env.")
    run_folder.expose_code(description)
    try:
        return env_names.find_env(description["env"])
    except UsageError as error:
        raise UsageError(f"{error} Give --env to say where the environment is now.") from error


def _check_spaces(envs: EnvBatch, policy: SavedPolicy, exactly: bool) -> None:
    """Refuses an environment that the policy does not fit.

    Spaces that were inferred from a dataset have that dataset's bounds, so `exactly` is false for them, and
    only their shapes are compared.
    """

    def shapes(space: Any) -> Any:
        return [
            (path, leaf.shape, isinstance(leaf, gymnasium.spaces.Box)) for path, leaf in spaces.leaves(space)
        ]

    pairs = (envs.observations.own, policy.observation_space), (envs.actions.own, policy.action_space)
    for theirs, ours in pairs:
        if (
            space_json.from_json(space_json.to_json(theirs)) != ours
            if exactly
            else shapes(theirs) != shapes(ours)
        ):
            raise UsageError(f"The policy was trained on {ours}, and the environment has {theirs}.")
    own = policy.action_space
    if isinstance(own, gymnasium.spaces.Discrete) and int(own.start + own.n - 1) not in envs.actions.own:
        raise UsageError(f"The policy was trained on {own}, and the environment has {envs.actions.own}.")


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
    purpose: str = "eval",
    wrap: Callable[[gymnasium.Env], gymnasium.Env] = lambda env: env,
    adapt: Callable[[EnvMaker], EnvMaker] = lambda make_env: make_env,
) -> dict[str, Any]:
    """Plays a run's policy, and returns the statistics of its episodes.

    `purpose` goes into the seeds, so that an imitator is not scored from its demonstrations' start states.
    `adapt` may change how the environments are made, and `wrap` wraps each one.
    """
    description = run_folder.describe(out)
    stored = settings_file.read_file(out / "config.toml")
    run = fields.override(
        RunSettings(),
        {key: stored[key] for key in ("env_kwargs", "eval_max_steps") if key in stored},
    )
    source = env_names.find_env(env) if env else _find_env(description, out)
    policy = SavedPolicy(choose(out, best), sample, seed, agent)
    make_env = adapt(EnvMaker(source, run.env_kwargs, masked=policy.takes_mask))
    env_seeds = [seeds.derive(seed, purpose, index) for index in range(min(episodes, evaluator.MAX_ENVS))]
    with as_usage_error("Cannot make the environment"):
        envs = EnvBatch(lambda seed: wrap(make_env(seed)), env_seeds)
    with contextlib.closing(envs):
        _check_spaces(envs, policy, exactly=description["has_env"])
        # Actions are scaled by the bounds that the policy was trained with, which may be a dataset's.
        envs.observations, envs.actions = policy.observations, policy.actions
        scores = evaluator.evaluate(envs, policy.act, episodes, max_steps or run.eval_max_steps)
    assert scores is not None
    return {
        "mean_return": statistics.fmean(scores.returns),
        "std_return": statistics.pstdev(scores.returns),
        "episodes": len(scores.returns),
        "mean_length": statistics.fmean(scores.lengths),
        "capped": scores.capped,
        "returns": scores.returns,
    }
