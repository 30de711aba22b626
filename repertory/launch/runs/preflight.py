"""Checks a run before it starts. Whatever can be refused without starting a process is refused here."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from repertory.core import gradient_check
from repertory.core.agent import Agent, datasets, main_source
from repertory.core.compute import devices
from repertory.core.errors import SpaceError, UsageError
from repertory.core.loops import fused_update
from repertory.core.run.dataset_sampler import DatasetSampler
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Dataset, Queue, Replay
from repertory.core.task import Task
from repertory.launch.base import memory_limit
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.job.job import Job
from repertory.launch.job.resolve import Layers, resolve
from repertory.launch.launchers.registry import LAUNCHERS
from repertory.launch.lookup import agent_names, catalogue
from repertory.launch.runs import defaults
from repertory.launch.runs.defaults import Say

_REVERB_BYTES_PER_ITEM = 1500


class Prepared(NamedTuple):
    """A run that has passed its checks.

    Attributes:
        sampler: the loaded dataset, if the learner will run in this process. Any other loads its own.
    """

    job: Job
    experiment: Experiment
    sampler: DatasetSampler | None


def prepare(agent: Any, env: Any, out: Path, layers: Layers, say: Say, arrays: Any = None) -> Prepared:
    """Resolves names and settings, checks any dataset, and traces the agent. Nothing is started or written.

    `say` receives notices for the user. `arrays` is a dataset that is in no file yet.
    """
    job = resolve(agent, env, out, layers, arrays)
    built = _build_agent(job)
    _check_sources(job, built)
    sampler, (name, source) = job.load_dataset(built, arrays), main_source(built)
    run = job.run if job.env.make_env else dataclasses.replace(job.run, eval_episodes=0)
    updates_per_epoch = sampler.updates_per_epoch(name) if sampler and isinstance(source, Dataset) else None
    job = dataclasses.replace(job, run=defaults.complete(run, source, updates_per_epoch, say))
    with as_usage_error("Cannot build the agent"):
        experiment = job.experiment()
    _check_evaluator(job, sampler)
    _check_memory(experiment, say)
    devices.check_batches(experiment.batches, job.run.devices or 1)
    _mention_surprises(experiment, say)
    if not (job.run.debug or catalogue.is_built_in(agent)):
        _check_update(experiment, sampler)
    return Prepared(job, experiment, sampler if LAUNCHERS[str(job.run.launcher)].in_process else None)


def _build_agent(job: Job) -> Agent:
    try:
        with as_usage_error("Cannot build the agent"):
            return job.agent()
    except SpaceError as error:
        space = " ".join(str(job.env.action_space).split())
        raise UsageError(
            f"{job.agent_name or 'The agent'} cannot serve {job.env_name or 'this environment'}, whose "
            f"action space is {space}: {error}. Agents that can: {', '.join(_agents_that_serve(job.task))}."
        ) from error


def _agents_that_serve(task: Task) -> Iterator[str]:
    for name in catalogue.AGENTS:
        with contextlib.suppress(SpaceError):
            needs_dataset = bool(datasets(agent_names.find_agent(name)(task)))
            if task.has_dataset or not needs_dataset:
                yield name


def _check_sources(job: Job, agent: Agent) -> None:
    name = job.agent_name or "The agent"
    if datasets(agent) and not job.has_dataset:
        raise UsageError(f"{name} learns from a dataset. Give one with --dataset.")
    if job.has_dataset and not datasets(agent):
        raise UsageError(
            f"{name} has no use for a dataset. bc and awr do, and so do the add-ons +gail and +airl."
        )
    if not (job.env.make_env or isinstance(main_source(agent)[1], Dataset)):
        raise UsageError(f"{name} gathers its own experience, so it needs an environment.")


def _check_evaluator(job: Job, sampler: DatasetSampler | None) -> None:
    why_none = "eval_episodes is 0" if job.env.make_env else "there is no environment"
    if job.run.stop_at_return is not None and not job.run.eval_episodes:
        raise UsageError(f"stop_at_return needs an evaluator, and {why_none}.")
    has_scores = job.run.eval_episodes or (sampler and sampler.validation)
    if getattr(job.config, "schedule", None) == "plateau" and not has_scores:
        raise UsageError(f"The plateau schedule needs an evaluator, and {why_none}.")


def _check_memory(experiment: Experiment, say: Say) -> None:
    plan, item_bytes = experiment.plan, experiment.items.item_bytes + _REVERB_BYTES_PER_ITEM
    memory_limit.require(plan.batch * item_bytes, "One batch", share=0.25)
    if isinstance(plan.source, Replay):
        when_full = plan.source.capacity // plan.advance * item_bytes
        estimate = memory_limit.describe(when_full, f"A replay of {plan.source.capacity:,} steps")
        if experiment.table.size * item_bytes > memory_limit.total_bytes():
            raise UsageError(f"{estimate} Lower agent.capacity.")
        if when_full > memory_limit.total_bytes():
            say(f"{estimate} This run is too short to fill it.")


def _mention_surprises(experiment: Experiment, say: Say) -> None:
    plan, source = experiment.plan, experiment.plan.source
    if isinstance(source, Queue) and plan.batch != source.batch:
        say(f"A round has {plan.batch} rollouts, not {source.batch}: a multiple of envs_per_actor.")
    if isinstance(source, Replay) and plan.steps <= source.warmup:
        say(f"Nothing will be learned: the run ends within its warm-up of {source.warmup:,} steps.")


def _check_update(experiment: Experiment, sampler: DatasetSampler | None) -> None:
    """Refuses a loss that breaks its contract. Other errors are left to the learner, for a traceback."""
    inputs = fused_update.blank_inputs(experiment, sampler.draw(0, experiment.plan.pack) if sampler else {})
    try:
        with gradient_check.strictly():
            state = jax.eval_shape(fused_update.without_weak_types, experiment.state_shapes)
            jax.eval_shape(functools.partial(fused_update.updates, experiment), state, inputs)
    except UsageError:
        raise
    except Exception:
        return
