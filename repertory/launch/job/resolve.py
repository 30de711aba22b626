"""From names and layers of settings to a Job. `train`, `resume` and `join` all start here."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from repertory.core.compute import seeds
from repertory.core.envs.factory import EnvMaker
from repertory.core.errors import UsageError
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.datasets import dataset_files, infer_spaces
from repertory.launch.job.job import Job
from repertory.launch.lookup import agent_names, env_names, inspect_env, origins
from repertory.launch.lookup.factories import Factory, default_config
from repertory.launch.lookup.inspect_env import EnvInfo
from repertory.launch.settings import overrides, settings_file
from repertory.launch.settings.run_settings import RunSettings

# Settings in the order in which they are applied, each with the words that start a message about it.
Layers = Sequence[tuple[Mapping[str, Any], str]]
# The file, in the run folder, that will hold a dataset that was given as arrays.
OWN_DATASET = "dataset.npz"


def resolve(agent: Any, env: Any, out: Path, layers: Layers, arrays: Any = None) -> Job:
    """Imports the agent, applies the settings and inspects the environment. Nothing is started or written.

    Run settings that depend on the agent, such as the number of actors, may still be None.
    `arrays` is a dataset that is in no file yet.
    """
    factory = agent_names.find_agent(agent)
    source, env_name = (None, None) if env is None else (env_names.find_env(env), origins.name_of(env))
    run, config = _apply_settings(factory, source, layers)
    if arrays is not None:
        run = dataclasses.replace(run, dataset=str(out / OWN_DATASET))
    elif run.dataset is not None:
        run = dataclasses.replace(run, dataset=str(dataset_files.locate(run.dataset)))
    return Job(
        agent_name=origins.name_of(agent),
        env_name=env_name,
        factory=factory,
        config=config,
        env=_env_info(source, env_name, run, run.dataset if arrays is None else arrays),
        run=run,
        out=out,
        has_dataset=run.dataset is not None,
    )


def _apply_settings(factory: Factory, source: Any, layers: Layers) -> tuple[RunSettings, Any]:
    run, config = RunSettings(), default_config(factory)
    if isinstance(source, EnvSpec) and (built_in := agent_names.preset_owner(factory)):
        run, config = overrides.apply(run, config, settings_file.preset(built_in, source.id))
    for layer, where in layers:
        run, config = overrides.apply(run, config, layer, where)
    return run, config


def _env_info(source: Any, env_name: str | None, run: RunSettings, dataset: Any) -> EnvInfo:
    """The spaces come from the environment, or from the dataset if there is no environment."""
    if source is not None:
        with as_usage_error(f"Cannot make the environment {env_name or ''}".strip()):
            return inspect_env.inspect(EnvMaker(source, run.env_kwargs), seeds.derive(run.seed, "preflight"))
    if dataset is None:
        raise UsageError("Give an environment, or a dataset for an offline agent.")
    with dataset_files.opened(dataset) as columns:
        return infer_spaces.from_columns(columns)
