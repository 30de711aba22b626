"""From what a user asked for to a Job that will run. Whatever can be refused is refused here."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from gymnasium.envs.registration import EnvSpec

from repertory.core import gradient_check
from repertory.core.agent import Agent, datasets, main_source
from repertory.core.compute import devices, seeds
from repertory.core.envs.batch import EnvMaker
from repertory.core.errors import SpaceError, UsageError
from repertory.core.loops import fused_update as fused
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Dataset, Queue, Replay
from repertory.core.task import Task
from repertory.launch.base import memory_limit as capacity
from repertory.launch.datasets import dataset_files
from repertory.launch.datasets import infer_spaces as dataset_spaces
from repertory.launch.runs import defaults
from repertory.launch.lookup import agent_names as lookup
from repertory.launch.records import run_folder
from repertory.launch.settings import overrides as settings
from repertory.launch.lookup import inspect_env as surveying
from repertory.launch.base.user_errors import blame
from repertory.launch.runs.defaults import Say
from repertory.launch.job.job import Job, build_agent, load_windows
from repertory.launch.settings.overrides import RunSettings
from repertory.launch.lookup.inspect_env import Survey

Layers = Sequence[tuple[Mapping[str, Any], str]]


def prepare(
    agent: Any, env: Any, out: Path, layers: Layers, say: Say, arrays: Any = None
) -> tuple[Job, Experiment]:
    """Resolves names and settings, checks any dataset, and traces the agent. Nothing is started or written.

    `layers` are settings, each with a name for messages. `arrays` is a dataset that is in no file yet.
    """
    factory, source = lookup.find_agent(agent), None if env is None else lookup.find_env(env)
    agent_name, env_name = lookup.name_of(agent), None if env is None else lookup.name_of(env)
    run, config = _settle(factory, source, layers)
    if arrays is not None:
        run = dataclasses.replace(run, dataset=str(out / run_folder.OWN_DATASET))
    elif run.dataset is not None:
        run = dataclasses.replace(run, dataset=str(dataset_files.locate(run.dataset)))
    dataset = run.dataset if arrays is None else arrays
    survey = _survey(source, env_name, run, dataset)
    task = survey.task(has_dataset=dataset is not None)
    try:
        with blame("Cannot build the agent"):
            built = build_agent(factory, task, config)
    except SpaceError as error:
        space = " ".join(str(survey.action_space).split())
        raise UsageError(
            f"{agent_name or 'The agent'} cannot serve {env_name or 'this environment'}, whose action "
            f"space is {space}: {error}. Agents that can: {', '.join(_able(task))}."
        ) from error
    _check_sources(built, agent_name or "The agent", dataset is not None, source is not None)
    windows, (name, main) = (
        None if dataset is None else load_windows(built, survey, run, dataset),
        main_source(built),
    )
    if source is None:
        run = dataclasses.replace(run, eval_episodes=0)
    per_epoch = windows.updates_per_epoch(name) if windows and isinstance(main, Dataset) else None
    run = defaults.complete(run, main, per_epoch, say)
    job = Job(
        agent_name=agent_name, env_name=env_name, factory=factory, config=config, env=survey, run=run, out=out
    )
    with blame("Cannot build the agent"):
        experiment = job.experiment()
    experiment.windows = windows
    _check_plan(job, experiment, say)
    if not (run.debug or lookup.is_built_in(agent)):
        _check_update(experiment)
    return job, experiment


def _check_update(experiment: Experiment) -> None:
    """Refuses a loss that breaks the contract. Any other error is for the learner, and its traceback."""
    windows = experiment.windows
    inputs = fused.blank_inputs(experiment, windows.draw(0, experiment.plan.pack) if windows else {})
    try:
        with gradient_check.strictly():
            state = jax.eval_shape(fused.strong, experiment.state_shapes)
            jax.eval_shape(functools.partial(fused.updates, experiment), state, inputs)
    except UsageError:
        raise
    except Exception:
        return


def _settle(factory: lookup.Factory, source: Any, layers: Layers) -> tuple[RunSettings, Any]:
    run, config = RunSettings(), lookup.default_config(factory)
    if isinstance(source, EnvSpec) and (built_in := lookup.built_in_name(factory)):
        run, config = settings.apply(run, config, settings.preset(built_in, source.id))
    for layer, where in layers:
        run, config = settings.apply(run, config, layer, where)
    return run, config


def _survey(source: Any, env_name: str | None, run: RunSettings, dataset: Any) -> Survey:
    if source is not None:
        with blame(f"Cannot make the environment {env_name or ''}".strip()):
            return surveying.survey(EnvMaker(source, run.env_kwargs), seeds.derive(run.seed, "preflight"))
    if dataset is None:
        raise UsageError("Give an environment, or a dataset for an offline agent.")
    with dataset_files.opened(dataset) as columns:
        return dataset_spaces.survey(columns)


def _able(task: Task) -> Iterator[str]:
    for name in lookup.AGENTS:
        with contextlib.suppress(SpaceError):
            if task.has_dataset >= bool(datasets(lookup.find_agent(name)(task))):
                yield name


def _check_sources(agent: Agent, name: str, has_dataset: bool, has_env: bool) -> None:
    if datasets(agent) and not has_dataset:
        raise UsageError(f"{name} learns from a dataset. Give one with --dataset.")
    if has_dataset and not datasets(agent):
        raise UsageError(
            f"{name} has no use for a dataset. bc and awr do, and so do the add-ons +gail and +airl."
        )
    if not (has_env or isinstance(main_source(agent)[1], Dataset)):
        raise UsageError(f"{name} gathers its own experience, so it needs an environment.")


def _check_plan(job: Job, experiment: Experiment, say: Say) -> None:
    run, plan, source = job.run, experiment.plan, experiment.plan.source
    lacks = "eval_episodes is 0" if job.env.make_env else "there is no environment"
    if run.stop_at_return is not None and not run.eval_episodes:
        raise UsageError(f"stop_at_return needs an evaluator, and {lacks}.")
    scored = run.eval_episodes or (experiment.windows and experiment.windows.validation)
    if getattr(job.config, "schedule", None) == "plateau" and not scored:
        raise UsageError(f"The plateau schedule needs an evaluator, and {lacks}.")
    capacity.check(experiment, say)
    devices.check_batches(experiment.batches, run.devices or 1)
    if isinstance(source, Queue) and plan.batch != source.batch:
        say(f"A round has {plan.batch} rollouts, not {source.batch}: a multiple of envs_per_actor.")
    if isinstance(source, Replay) and plan.steps <= source.warmup:
        say(f"Nothing will be learned: the run ends within its warm-up of {source.warmup:,} steps.")
