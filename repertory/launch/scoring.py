"""`repertory eval`: a saved policy's return in its environment."""

import contextlib
import statistics
import sys
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from repertory.core import evaluation, seeds, spaces
from repertory.core.environments import EnvBatch, EnvMaker
from repertory.core.errors import UsageError
from repertory.launch import fields, lookup, run_folder, settings
from repertory.launch.policy import LoadedPolicy
from repertory.launch.preflight import blame


def _find_env(description: dict[str, Any], out: Path) -> Any:
    if description["env"] is None:
        raise UsageError(f"{out} was trained on an environment with no importable name. Give --env.")
    sys.path += [folder for folder in description["env_path"] if folder not in sys.path]
    if "env_spec" in description:
        spec = EnvSpec.from_json(description["env_spec"])
        gymnasium.registry.setdefault(spec.id, spec)
    try:
        return lookup.find_env(description["env"])
    except UsageError as error:
        raise UsageError(f"{error} Give --env to say where the environment is now.") from error


def score(
    out: Path,
    *,
    episodes: int,
    seed: int,
    sample: bool,
    max_steps: int | None,
    env: str | None,
    agent: str | None,
) -> dict[str, Any]:
    description = run_folder.describe(out)
    stored = settings.read_file(out / "config.toml")
    run = fields.override(
        settings.RunSettings(),
        {key: stored[key] for key in ("env_kwargs", "eval_max_steps") if key in stored},
    )
    source = lookup.find_env(env) if env else _find_env(description, out)
    policy = LoadedPolicy(out, sample, seed, agent)
    make_env = EnvMaker(source, run.env_kwargs, masked=policy._takes_mask)
    env_seeds = [seeds.derive(seed, "eval", index) for index in range(min(episodes, evaluation.MAX_ENVS))]
    with blame("Cannot make the environment"):
        envs = EnvBatch(make_env, env_seeds)
    with contextlib.closing(envs):
        pairs = (envs.observations.own, policy.observation_space), (envs.actions.own, policy.action_space)
        for theirs, ours in pairs:
            if spaces.from_json(spaces.to_json(theirs)) != ours:
                raise UsageError(f"The policy was trained on {ours}, and the environment has {theirs}.")
        scores = evaluation.evaluate(envs, policy._act, episodes, max_steps or run.eval_max_steps)
    assert scores is not None
    return {
        "mean_return": statistics.fmean(scores.returns),
        "std_return": statistics.pstdev(scores.returns),
        "episodes": len(scores.returns),
        "mean_length": statistics.fmean(scores.lengths),
        "capped": scores.capped,
        "returns": scores.returns,
    }
