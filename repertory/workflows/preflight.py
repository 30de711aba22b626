"""Checks a run before it starts. Whatever can be refused without starting a process is refused here.

Each setting's own upper limit is in its annotation. The limits here are on what settings come to together.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from repertory.core import gradient_check, network_checks, spaces
from repertory.core.agent import Agent, datasets, main_source
from repertory.core.errors import SpaceError, UsageError
from repertory.core.sources import Dataset, Queue, Replay, Source
from repertory.data.datasets.sampler import DatasetSampler
from repertory.envs.actions import REACH
from repertory.job import agent_lookup
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.job.resolve import Layers, names_in, resolve
from repertory.launch.registry import LAUNCHERS
from repertory.launch.supervision import stalls
from repertory.loops import fused_update
from repertory.runtime import cleanup, console, devices, machine, seeds, trees
from repertory.runtime.console import Say
from repertory.runtime.user_code import as_usage_error
from repertory.settings.run_settings import MOST_ENVS, RunSettings
from repertory.store import checkpoint, run_description
from repertory.workflows import budget, defaults, placement, teaching

_MOST_WINDOWS = 1_000_000
_REVERB_BYTES_PER_ITEM = 1500
# The least that a node's process needs for itself, beside the libraries that all of them share.
_BYTES_PER_PROCESS, _BYTES_WITHOUT_JAX = 150e6, 25e6


def check_source(source: Source) -> None:
    """An agent of the user's own may have settings with no limits, so its source is checked too."""
    for name in ("batch", "length", "pack"):
        if (size := getattr(source, name, 1)) > _MOST_WINDOWS:
            raise UsageError(
                f"{type(source).__name__}.{name} is {size:,}, and the limit is {_MOST_WINDOWS:,}."
            )


def check_actors(run: RunSettings) -> None:
    """Refuses more actors or environments than this machine can start, unless it is not alone."""
    actors, envs = run.actors or 0, (run.actors or 0) * (run.envs_per_actor or 0)
    if placement.is_on_a_cluster(run):
        return
    if envs > MOST_ENVS:
        raise UsageError(
            f"{actors:,} actors of {run.envs_per_actor:,} environments make {envs:,}, and the limit on one "
            f"machine is {MOST_ENVS:,}. Lower --actors or --envs-per-actor."
        )
    machine.require_memory(_actors_bytes(run), f"The processes of {actors:,} actors", cure="Lower --actors.")


def _actors_bytes(run: RunSettings) -> float:
    if LAUNCHERS[str(run.launcher)].in_process or placement.is_on_a_cluster(run):
        return 0
    return (run.actors or 0) * (_BYTES_WITHOUT_JAX if run.inference == "learner" else _BYTES_PER_PROCESS)


def _state_bytes(experiment: Experiment) -> int:
    """An update holds the old state and the new one."""
    return 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(experiment.state_shapes))


def check_memory(experiment: Experiment, run: RunSettings, say: Say) -> None:
    """Refuses networks, batches, rollouts or a replay that cannot fit. Each estimate is a lower bound."""
    plan, item_bytes = experiment.plan, experiment.items.item_bytes + _REVERB_BYTES_PER_ITEM
    smaller_network = "Lower agent.hidden, or the number of networks."
    machine.require_memory(
        _state_bytes(experiment), "The networks and their optimisers", cure=smaller_network
    )
    smaller_batch = "Lower agent.batch, agent.rollouts or agent.length."
    machine.require_memory(plan.batch * item_bytes, "One batch", share=0.25, cure=smaller_batch)
    widest = max(
        (leaf.shape[-1] for leaf in jax.tree.leaves(experiment.params.shapes) if leaf.ndim == 2), default=0
    )
    activations = 4 * widest * plan.batch * plan.source.length
    machine.require_memory(activations, "One layer's output for a batch", share=0.5, cure=smaller_batch)
    if not placement.is_on_a_cluster(run):
        # An actor holds each environment's rows, and the item that it makes of them.
        rollouts = 2 * plan.actors * plan.envs_per_actor * experiment.items.item_bytes
        machine.require_memory(rollouts, "The actors' rollouts", cure="Lower --actors or --envs-per-actor.")
    if isinstance(plan.source, Replay):
        when_full = plan.source.capacity // plan.advance * item_bytes
        estimate = machine.describe_bytes(when_full, f"A replay of {plan.source.capacity:,} steps")
        if experiment.table.size * item_bytes > machine.memory_bytes():
            raise UsageError(f"{estimate} Lower agent.capacity.")
        if when_full > machine.memory_bytes():
            say(f"{estimate} This run is too short to fill it.")


class Prepared(NamedTuple):
    """A run that has passed its checks.

    Attributes:
        sampler: the loaded dataset, if the learner will run in this process. Any other loads its own.
    """

    job: Job
    experiment: Experiment
    sampler: DatasetSampler | None


def check_together(runs: Sequence[Prepared], jobs: int) -> None:
    """Refuses runs that each fit in memory, if `jobs` of them at a time may not."""

    def size(job: Job, experiment: Experiment, _: Any) -> float:
        # The compiled launcher checks its own replay, once it knows the device.
        replay = experiment.replay_bytes * (job.run.launcher != "compiled")
        return _BYTES_PER_PROCESS + _actors_bytes(job.run) + _state_bytes(experiment) + replay

    if len(largest := sorted(size(*each) for each in runs)[-jobs:]) > 1:
        machine.require_memory(sum(largest), f"{len(largest):,} runs at a time", cure="Lower --jobs.")


def prepare(
    agent: Any,
    env: Any,
    out: Path,
    layers: Layers,
    say: Say,
    arrays: Any = None,
    saved_spaces: Any = None,
    curriculum: Any = None,
    has_env_changes: bool = False,
    given: Collection[str] | None = None,
    fits_budget: bool = True,
    jobs: int = 1,
) -> Prepared:
    """Resolves names and settings, checks any dataset, and traces the agent. Nothing is started or written.

    Args:
        agent: as for `train`.
        env: as for `train`.
        out: the run folder.
        layers: the settings.
        say: receives notices for the user.
        arrays: as for `resolve`.
        saved_spaces: as for `resolve`.
        curriculum: the callback, if it changes the environments.
        has_env_changes: whether a callback has changed them before a resume.
        given: the settings that the user has chosen, which do not shrink. By default, all in `layers`.
        fits_budget: whether a round that is larger than the budget shrinks or is refused.
        jobs: how many runs will share this machine.
    """
    job = resolve(agent, env, out, layers, arrays, say, stalls.giving_up_after, saved_spaces)
    checksums = run_description.checksums_of(job, curriculum, arrays is not None, saved_spaces is not None)
    has_curriculum = curriculum is not None or has_env_changes
    job, built = _build_agent(dataclasses.replace(job, checksums=checksums, has_curriculum=has_curriculum))
    _check_sources(job, built)
    if job.run.teacher or job.needs_teacher:
        job, built = _with_teacher(job)
    sampler, (name, source) = job.load_dataset(built, arrays, say), main_source(built)
    chosen = names_in(layers) if given is None else given
    if saved_spaces is None:
        job, built = budget.fit_to_envs(job, built, chosen, say)
        source = main_source(built)[1]
    run = job.run if job.env.make_env else dataclasses.replace(job.run, eval_episodes=0)
    updates_per_epoch = sampler.updates_per_epoch(name) if sampler and isinstance(source, Dataset) else None
    can_compile = all(each.can_compile for each in filter(None, [job.env, job.eval_env]))
    spec, here = dataclasses.replace(job.env, can_compile=can_compile), placement.Machine(jobs)

    def run_for(source: Source, say: Say = lambda notice: None) -> RunSettings:
        return defaults.complete(run, source, spec, updates_per_epoch, here, say)

    job = dataclasses.replace(job, run=run_for(source, say))
    check_actors(job.run)
    if fits_budget:
        job, built = budget.fit(job, built, chosen, run_for, say)
    if job.shortened:
        sampler, source = job.load_dataset(built, arrays), main_source(built)[1]
    _check_inline_copies(job)
    with as_usage_error("Cannot build the agent"):
        experiment = job.experiment(built)
    experiment.replay_on = placement.replay_on(job.run, experiment, sampler, here, say)
    job = dataclasses.replace(job, run=dataclasses.replace(job.run, replay_on=experiment.replay_on))
    _check_evaluator(job, sampler)
    check_memory(experiment, job.run, say)
    _check_batch(job, source)
    if isinstance(source, Replay) and source.hindsight:
        _check_goals(job, say)
    checkpoint.check_storable(experiment.state_shapes)
    devices.check_batches(experiment.batches, job.run.devices or 1)
    _mention_surprises(job, experiment, say)
    if not (job.run.debug or agent_lookup.is_built_in(agent)):
        _check_greedy_policy(experiment)
        _check_update(experiment, sampler)
    if console.command_is_caller() and run.launcher is None and job.run.launcher != "compiled":
        say(placement.describe(job.run, here))
    return Prepared(job, experiment, sampler if LAUNCHERS[str(job.run.launcher)].in_process else None)


def _build_agent(job: Job) -> tuple[Job, Agent]:
    try:
        with as_usage_error("Cannot build the agent"):
            return job.with_agent()
    except SpaceError as error:
        own = job.env.roster.action_spaces.values() if job.env.roster else [job.env.action_space]
        space = " or ".join(dict.fromkeys(map(spaces.describe, own)))
        raise UsageError(
            f"{job.agent_name or 'The agent'} cannot serve {job.env_name or 'this environment'}, whose "
            f"action space is {space}: {error}. Agents that can: {', '.join(_agents_that_serve(job))}."
        ) from error


def _with_teacher(job: Job) -> tuple[Job, Agent]:
    name = job.agent_name or "The agent"
    if job.run.teacher is None:
        raise UsageError(f"{name} learns a teacher's actions. Give the teacher's run folder with --teacher.")
    if agent_lookup.is_built_in(job.agent_name) and not job.needs_teacher:
        raise UsageError(f"{name} has no use for a teacher. dagger does, and so may a loss of your own.")
    return _build_agent(dataclasses.replace(job, teacher=teaching.load(job.run.teacher, job.env)))


def _agents_that_serve(job: Job) -> Iterator[str]:
    for name in agent_lookup.AGENTS:
        with contextlib.suppress(UsageError):
            factory = agent_lookup.find_agent(name)
            other, agent = dataclasses.replace(
                job, factory=factory, config=agent_lookup.default_config(factory)
            ).with_agent()
            if (job.has_dataset or not datasets(agent)) and (job.run.teacher or not other.needs_teacher):
                yield name


def _check_sources(job: Job, agent: Agent) -> None:
    name = job.agent_name or "The agent"
    for source in agent.sources.values():
        check_source(source)
    if datasets(agent) and not job.has_dataset:
        raise UsageError(f"{name} learns from a dataset. Give one with --dataset.")
    if job.has_dataset and not datasets(agent):
        raise UsageError(
            f"{name} has no use for a dataset. bc, awr, iql and td3-bc do, and so do the add-ons +rlpd, "
            "+gail and +airl."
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


def _check_goals(job: Job, say: Say) -> None:
    job.task.require_goals()
    if job.env.goals.fault:
        raise UsageError(job.env.goals.fault)
    if job.env.goals.warning:
        say(job.env.goals.warning)


def _check_inline_copies(job: Job) -> None:
    """Inline, an environment that allows one copy in a process can serve one node, and only after ours."""
    run, make_env = job.run, job.env.make_env
    if not (make_env and job.env.why_only_one and LAUNCHERS[str(run.launcher)].in_process):
        return
    problem = f"A process can hold only one copy of the environment: {job.env.why_only_one}."
    elsewhere = "Use --launcher processes, which gives each node a process"
    if (run.actors or 0) + (run.eval_episodes > 0) > 1:
        raise UsageError(
            f"{problem} Inline, every node is in one process. "
            f"{elsewhere}, or --actors 1 with --eval-episodes 0."
        )
    try:
        make_env(run.seed).close()
    except Exception as error:
        raise UsageError(f"{problem} Closing the first does not help. {elsewhere}.") from error


def _check_batch(job: Job, source: Source) -> None:
    """Has a factory of vector environments make one at the actors' size, which `EnvMaker.batch` checks."""
    make_env, run = job.env.make_env, job.run
    is_users = make_env and callable(make_env.source) and not (job.env.why_only_one or job.env.is_jax)
    if make_env and is_users and job.env.steps_batches(source) and (run.actors or run.port):
        with (
            as_usage_error("Cannot make the vector environment"),
            seeds.global_generators(run.seed),
            cleanup.new_processes_end_with_this_one(),
            stalls.giving_up_after(None if run.debug else run.stall_timeout),
        ):
            for count in set(job.splits) - {1}:  # The trial has made a batch of one already.
                make_env.batch(count, run.seed).close()


def _mention_surprises(job: Job, experiment: Experiment, say: Say) -> None:
    plan, source = experiment.plan, experiment.plan.source
    wide = "The actions' bounds are so wide that they may be placeholders for unbounded actions."
    if unit := job.run.action_unit:
        say(
            f"Useful actions are taken to be of size {unit:g}, far inside their bounds. Policy-gradient "
            f"agents start to explore at that scale, and the others stay within +/-{REACH * unit:g}. "
            "If good actions are larger, give --action-unit, or add --explore-near-zero false."
        )
    elif job.run.explore_near_zero:
        say(
            f"{wide} So the policy-gradient agents start to explore at a scale of 1, while others explore "
            "the whole range. If good actions lie all over it, add --explore-near-zero false."
        )
    elif job.env.wide_bounds:
        say(f"{wide} This run uses their whole range (see --action-unit).")
    if isinstance(source, Queue) and plan.batch != source.batch:
        rollouts, asked = (count // plan.agents_per_env for count in (plan.batch, source.batch))
        say(f"A round has {rollouts} rollouts, not {asked}: a multiple of envs_per_actor.")
    if job.run.deterministic and not (
        plan.synchronous or plan.offline or LAUNCHERS[str(job.run.launcher)].in_process
    ):
        say(
            "Timing decides which parameters act, so this run will not repeat exactly. Add --launcher inline."
        )
    if isinstance(source, Replay) and plan.steps <= source.warmup:
        say(f"Nothing will be learned: the run ends within its warm-up of {source.warmup:,} steps.")


def _check_greedy_policy(experiment: Experiment) -> None:
    shapes = experiment.params.shapes, experiment.carry_shapes, experiment.task.observation
    with as_usage_error("The agent's greedy policy fails"):
        network_checks.check_greedy(experiment.agent.policy, *shapes)
        network_checks.check_critic_keys(experiment.agent.policy, experiment.task.observation_space, *shapes)


def _check_update(experiment: Experiment, sampler: DatasetSampler | None) -> None:
    """Refuses a loss that raises when it is traced, or that breaks its contract."""
    inputs = fused_update.blank_inputs(experiment, sampler.draw(0, experiment.plan.pack) if sampler else {})
    with as_usage_error("The agent's update fails"), gradient_check.strictly():
        state = jax.eval_shape(trees.without_weak_types, experiment.state_shapes)
        jax.eval_shape(functools.partial(fused_update.updates, experiment), state, inputs)
