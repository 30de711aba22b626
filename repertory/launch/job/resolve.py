"""From names and layers of settings to a Job. `train`, `resume` and `join` all start here."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from repertory.core.compute import seeds
from repertory.core.envs.factory import EnvMaker
from repertory.core.envs.jax_envs.libraries import JaxEnvFactory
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
StallGuard = Callable[[float | None], contextlib.AbstractContextManager[Any]]
# The file, in the run folder, that will hold a dataset that was given as arrays.
OWN_DATASET = "dataset.npz"


def resolve(
    agent: Any,
    env: Any,
    out: Path,
    layers: Layers,
    arrays: Any = None,
    say: Say = lambda notice: None,
    stall_guard: StallGuard = contextlib.nullcontext,
    saved_spaces: Mapping[str, Any] | None = None,
) -> Job:
    """Imports the agent, applies the settings and inspects the environment. Nothing is started or written.

    Run settings that depend on the agent, such as the number of actors, may still be None.
    `arrays` is a dataset that is in no file yet. `saved_spaces` are a checkpoint's, which a run with no
    environment keeps in place of inferring them again.
    """
    factory = agent_names.find_agent(agent)
    source, env_name = (None, None) if env is None else (env_names.find_env(env), origins.name_of(env))
    run, config = apply_settings(factory, source, layers)
    if arrays is not None:
        run = dataclasses.replace(run, dataset=str(out / OWN_DATASET))
    elif run.dataset is not None:
        run = dataclasses.replace(run, dataset=str(dataset_files.locate(run.dataset)))
    if source is None:
        info = _from_dataset(run.dataset if arrays is None else arrays, run, saved_spaces)
    else:
        info = _inspect(source, env_name, run, say, stall_guard)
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


def apply_settings(factory: Factory, source: Any, layers: Layers) -> tuple[RunSettings, Any]:
    """The run's settings and the agent's config, from the defaults, any preset, and the layers."""
    run, config = RunSettings(), default_config(factory)
    if isinstance(source, EnvSpec | JaxEnvFactory) and (owner := agent_names.preset_owner(factory)):
        built_in, chosen_by_factory = owner
        preset = settings_file.preset(built_in, source.id)
        table = {
            name: value for name, value in preset.get("agent", {}).items() if name not in chosen_by_factory
        }
        run, config = overrides.apply(run, config, {**preset, "agent": table})
    for layer, where in layers:
        run, config = overrides.apply(run, config, layer, where)
    return run, config


def _inspect(
    source: Any, env_name: str | None, run: RunSettings, say: Say, stall_guard: StallGuard
) -> EnvInfo:
    make_env, seed = EnvMaker(source, run.env_kwargs), seeds.derive(run.seed, "preflight")
    # Some simulators crash on a second copy, so none is made if the settings already rule one out.
    has_one_node = (run.actors or 1) + (run.eval_episodes > 0) == 1
    has_processes = run.launcher not in (None, "inline")
    needs_one = run.envs_per_actor == 1 and run.eval_episodes <= 1 and (has_one_node or has_processes)
    guard = stall_guard(None if run.debug else run.stall_timeout)
    with as_usage_error(f"Cannot make the environment {env_name or ''}".strip()):
        return inspect_env.inspect(make_env, seed, _rules(run), say, guard, tries_two=not needs_one)


def _from_dataset(dataset: Any, run: RunSettings, saved_spaces: Mapping[str, Any] | None) -> EnvInfo:
    if dataset is None:
        raise UsageError("Give an environment, or a dataset for an offline agent.")
    if saved_spaces is not None:
        info = infer_spaces.from_description(saved_spaces)
    else:
        with dataset_files.opened(dataset) as columns:
            info = infer_spaces.from_columns(columns, with_masks=run.action_masks is not False)
    return dataclasses.replace(info, rules=_rules(run))


def _rules(run: RunSettings) -> EnvRules:
    rules = EnvRules(*(getattr(run, name) for name in EnvRules._fields))
    if run.dataset is not None and rules.explore_near_zero is None:
        # A policy has to reach the dataset's actions, which may lie anywhere within the bounds.
        return rules._replace(explore_near_zero=False)
    return rules
