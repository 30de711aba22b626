"""Fits the size of a round to the run's environments, and to a budget that is smaller than one round.

A run can end only between two rounds, or between two batches of items. So sizes that the user has left at
their defaults shrink, and sizes that the user has given are refused if they cannot fit.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection

from repertory.core.agent import Agent, main_source
from repertory.core.errors import UsageError
from repertory.core.sources import Queue, Replay, Source, has_rounds
from repertory.job.job import Job
from repertory.runtime.console import Say
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.workflows import defaults
from repertory.workflows.placement import SHARED_ENVS

# What has to shrink becomes this many times smaller than the budget, which the run then passes by little.
_ROUNDS = 10
# With more rollouts, a round and its count of minibatches may grow this many times before other sizes follow.
_FREE_GROWTH, _SHORTEST_ROLLOUT = 4, 32
# A default of more rollouts than these is for a large budget, and a smaller one still needs enough rounds.
_MANY_ROLLOUTS, _ROUNDS_OF_MANY = 128, 50


def fit_to_envs(job: Job, agent: Agent, given: Collection[str], say: Say) -> tuple[Job, Agent]:
    """Gives a round a rollout for each environment, with a length and a minibatch that suit so many.

    It changes `rollouts`, `length` and `minibatch`, if the agent has those settings and they are not `given`.
    """
    run, config, source = job.run, job.config, main_source(agent)[1]
    if not (has_rounds(source) and getattr(config, "rollouts", None) == source.batch):
        return job, agent
    usual, free = job.preset_config or config, {name for name in vars(config) if f"agent.{name}" not in given}
    budget = run.steps or defaults.STEPS
    if "rollouts" in free and not (run.envs or run.envs_per_actor):
        return _with_enough_rounds(job, agent, free, budget // source.length, say)
    in_turn = run.envs_per_actor and run.envs_per_actor * (run.actors or 1)
    new = {"rollouts": max(config.rollouts, run.envs or 0) if "rollouts" in free else config.rollouts}
    rollouts = max(new["rollouts"], run.envs_per_actor or 0, (in_turn or 0) * (run.launcher == "compiled"))
    length, usual_steps = source.length, usual.rollouts * getattr(usual, "length", source.length)
    while (
        "length" in free
        and length % (2 * _SHORTEST_ROLLOUT) == 0
        and rollouts * length > _FREE_GROWTH * usual_steps
    ):
        length = new["length"] = length // 2
    steps = rollouts * length
    if rollouts * source.length > budget and steps * _ROUNDS > budget:  # Then `fit` shortens the round.
        steps, new["length"] = budget // _ROUNDS, getattr(config, "length", 0)
    if "minibatch" in free and rollouts > usual.rollouts:
        new["minibatch"] = max(config.minibatch, config.minibatch * steps // (_FREE_GROWTH * usual_steps))
    return _changed(job, agent, new, f"For {rollouts:,} environments", say)


def _with_enough_rounds(
    job: Job, agent: Agent, free: set[str], all_rollouts: int, say: Say
) -> tuple[Job, Agent]:
    """Halves a preset's thousands of rollouts, and its minibatch with them, to suit a smaller budget."""
    divisor = 1
    while job.config.rollouts // divisor > max(_MANY_ROLLOUTS, all_rollouts // _ROUNDS_OF_MANY):
        divisor *= 2
    new = {
        name: max(1, getattr(job.config, name) // divisor)
        for name in sorted(free & {"rollouts", "minibatch"})
    }
    return _changed(job, agent, new, "To have enough rounds", say)


def _changed(job: Job, agent: Agent, new: dict[str, int], why: str, say: Say) -> tuple[Job, Agent]:
    config = job.config
    if not (changed := {name: value for name, value in new.items() if value != getattr(config, name, value)}):
        return job, agent
    listed = ", ".join(f"agent.{name} is {value:,}" for name, value in changed.items())
    say(f"{why}, {listed}.")
    return dataclasses.replace(job, config=fields.override(config, changed)).with_agent()


def _sizes(source: Source, run: RunSettings) -> tuple[int, int]:
    """How many rollouts or items are gathered in one go, and the steps in each that cannot be avoided."""
    envs = run.envs_per_actor or 1
    in_all = (run.actors or 1) * envs
    if isinstance(source, Queue):
        for_an_update = math.ceil(source.batch / envs) * envs
        count = max(for_an_update, in_all) if source.max_lag else for_an_update
        return count, 1 if source.episodes else source.length
    if isinstance(source, Replay) and in_all > SHARED_ENVS:  # With fewer, the excess is a few hundred steps.
        return in_all, source.pack * source.stride
    return 0, 0


def _smaller(job: Job, source: Source, size: str, wanted: int, given: Collection[str]) -> Job | None:
    """The job with a smaller `size` in its source, if a setting that the user has not given decides that.

    The setting is found by trying those that have the size's value, so that it may have any name. An agent
    may refuse `wanted`, as PPO with memory needs whole sequences. The powers of two above it come next.
    """
    now = getattr(source, size)
    values = [wanted, *(2**power for power in range(wanted.bit_length(), now.bit_length()))]
    for name in fields.hints(job.config):
        is_free = (
            type(old := getattr(job.config, name)) is int and old == now and f"agent.{name}" not in given
        )
        for value in (each for each in values if is_free and each < now):
            with contextlib.suppress(Exception):  # A factory may refuse a value in any way.
                tried = dataclasses.replace(job, config=fields.override(job.config, {name: value}))
                if getattr(main_source(tried.agent())[1], size) != value:
                    break
                return dataclasses.replace(tried, shortened={**job.shortened, name: (now, value)})
    return None


def fit(
    job: Job, agent: Agent, given: Collection[str], run_for: Callable[[Source], RunSettings], say: Say
) -> tuple[Job, Agent]:
    """The job and its agent, with shorter rollouts if need be, and fewer of them if that is not enough.

    `given` names the settings that the user has chosen. `run_for` works out the run's defaults for a source.
    """
    source, steps = main_source(agent)[1], job.run.steps or 0
    needed = math.prod(_sizes(source, job.run))
    gives_envs = bool({"envs", "envs_per_actor"} & set(given))
    for size in ["pack"] if isinstance(source, Replay) else ["length", "batch"]:
        if (at_once := math.prod(_sizes(source, job.run))) <= steps:
            break
        if size == "length" and getattr(source, "episodes", False):
            continue  # That would cut the episodes short.
        wanted = max(1, getattr(source, size) * steps // (at_once * _ROUNDS))
        if smaller := _smaller(job, source, size, wanted, given):
            job, agent = smaller.with_agent()
            source = main_source(agent)[1]
            job = dataclasses.replace(job, run=run_for(source))
    count, length = _sizes(source, job.run)
    # With no rounds, the default number of environments may alone exceed a budget of a few steps.
    if count * length > steps and (length > 1 or count > SHARED_ENVS or gives_envs):
        what = (
            f"A round of {count:,} rollouts"
            if isinstance(source, Queue)
            else f"{count:,} environments' items"
        )
        own = "agent.rollouts or agent.length" if isinstance(source, Queue) else "agent.pack"
        raise UsageError(
            f"{what} would take {count * length:,} steps, and the run's budget is {steps:,}. "
            f"Raise --steps, or lower --envs-per-actor, {own}, or the sizes in your agent's factory."
        )
    if job.shortened:
        listed = " and ".join(
            f"agent.{name} is {new}, not {old}" for name, (old, new) in job.shortened.items()
        )
        say(f"The actors would gather {needed:,} steps at once, and the budget is {steps:,}. So {listed}.")
    return job, agent
