"""From names and layers of settings to a Job. `train`, `resume` and `join` all start here."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from repertory.core.compute import seeds
from repertory.core.envs.factory import EnvMaker
from repertory.core.errors import UsageError
from repertory.launch.base.console import Say
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.datasets import dataset_files, infer_spaces
from repertory.launch.job.job import Job
from repertory.launch.lookup import agent_names, env_names, inspect_env, origins
from repertory.launch.lookup.env_info import EnvInfo, EnvRules
from repertory.launch.lookup.factories import Factory, default_config
from repertory.launch.settings import overrides, settings_file
from repertory.launch.settings.run_settings import RunSettings

# Settings in the order in which they are applied, each with the words that start a message about it.
Layers = Sequence[tuple[Mapping[str, Any], str]]
# From a stall timeout to a context that gives up on code that hangs for that long.
Patience = Callable[[float | None], contextlib.AbstractContextManager[Any]]
# The file, in the run folder, that will hold a dataset that was given as arrays.
OWN_DATASET = "dataset.npz"


def resolve(
    agent: Any,
    env: Any,
    out: Path,
    layers: Layers,
    arrays: Any = None,
    say: Say = lambda notice: None,
    patience: Patience = contextlib.nullcontext,
) -> Job:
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
    info = _env_info(source, env_name, run, run.dataset if arrays is None else arrays, say, patience)
    run = dataclasses.replace(run, **info.rules_in_effect._asdict())  # type: ignore[arg-type]
    return Job(
        agent_name=origins.name_of(agent),
        env_name=env_name,
        factory=factory,
        config=config,
        env=info,
        run=run,
        out=out,
        has_dataset=run.dataset is not None,
    )


def _apply_settings(factory: Factory, source: Any, layers: Layers) -> tuple[RunSettings, Any]:
    run, config = RunSettings(), default_config(factory)
    if isinstance(source, EnvSpec) and (owner := agent_names.preset_owner(factory)):
        built_in, chosen_by_factory = owner
        preset = settings_file.preset(built_in, source.id)
        table = {
            name: value for name, value in preset.get("agent", {}).items() if name not in chosen_by_factory
        }
        run, config = overrides.apply(run, config, {**preset, "agent": table})
    for layer, where in layers:
        run, config = overrides.apply(run, config, layer, where)
    return run, config


def _env_info(
    source: Any, env_name: str | None, run: RunSettings, dataset: Any, say: Say, patience: Patience
) -> EnvInfo:
    """The spaces come from the environment, or from the dataset if there is no environment."""
    rules = EnvRules(*(getattr(run, name) for name in EnvRules._fields))
    if source is not None:
        make_env, seed = EnvMaker(source, run.env_kwargs), seeds.derive(run.seed, "preflight")
        with as_usage_error(f"Cannot make the environment {env_name or ''}".strip()):
            return inspect_env.inspect(
                make_env, seed, rules, say, patience(None if run.debug else run.stall_timeout)
            )
    if dataset is None:
        raise UsageError("Give an environment, or a dataset for an offline agent.")
    with dataset_files.opened(dataset) as columns:
        return dataclasses.replace(infer_spaces.from_columns(columns), rules=rules)
