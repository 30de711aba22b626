"""From what a user asked for to a Job that will run. Whatever can be refused is refused here."""

import contextlib
import dataclasses
import importlib.util
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
from gymnasium.envs.registration import EnvSpec

from repertory.core import seeds
from repertory.core.agent import experience_source
from repertory.core.environments import EnvMaker
from repertory.core.errors import SpaceError, UsageError, one_line
from repertory.core.experiment import Experiment
from repertory.core.sources import Queue, Replay
from repertory.core.task import Task
from repertory.launch import lookup, run_folder, settings, surveying
from repertory.launch.job import Job, build_agent
from repertory.launch.settings import RunSettings

Say = Callable[[str], None]
_ENVS_PER_ACTOR = 8
_GOAL_CHECK_STEPS = 5_000
_REVERB_BYTES_PER_ITEM = 1500


def prepare(
    agent: Any, env: Any, out: Any, config: Any, flags: Mapping[str, Any], say: Say
) -> tuple[Job, Experiment]:
    """Resolves names and settings, and traces the agent. Nothing is started or written."""
    factory, source = lookup.find_agent(agent), lookup.find_env(env)
    run, agent_config = RunSettings(), lookup.default_config(factory)
    if isinstance(source, EnvSpec) and (built_in := lookup.built_in_name(factory)):
        run, agent_config = settings.apply(run, agent_config, settings.preset(built_in, source.id))
    if isinstance(config, Mapping):
        run, agent_config = settings.apply(run, agent_config, config)
    elif isinstance(config, str | os.PathLike):
        run, agent_config = settings.apply(run, agent_config, settings.read_file(config), f"{config}: ")
    elif config is not None:
        raise UsageError(f"config should be a settings file or a dict, not {type(config).__name__}.")
    run, agent_config = settings.apply(run, agent_config, flags)
    if run.stop_at_return is not None and not run.eval_episodes:
        raise UsageError("stop_at_return needs an evaluator, and eval_episodes is 0.")
    if getattr(agent_config, "schedule", None) == "plateau" and not run.eval_episodes:
        raise UsageError("The plateau schedule needs an evaluator, and eval_episodes is 0.")

    agent_name, env_name = lookup.name_of(agent), lookup.name_of(env)
    with blame(f"Cannot make the environment {env_name or ''}".strip()):
        survey = surveying.survey(EnvMaker(source, run.env_kwargs), seeds.derive(run.seed, "preflight"))
        task = survey.task()
    try:
        with blame("Cannot build the agent"):
            _, experience = experience_source(build_agent(factory, task, agent_config))
    except SpaceError as error:
        space = " ".join(str(survey.action_space).split())
        raise UsageError(
            f"{agent_name or 'The agent'} cannot serve {env_name or 'this environment'}, whose action "
            f"space is {space}: {error}. Agents that can: {', '.join(_able(task))}."
        ) from error
    job = Job(
        agent_name=agent_name,
        env_name=env_name,
        factory=factory,
        config=agent_config,
        env=survey,
        run=_complete(run, experience, say),
        out=run_folder.choose(out, agent_name, env_name),
    )
    with blame("Cannot build the agent"):
        experiment = job.experiment()
    _check_plan(experiment, say)
    return job, experiment


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Turns an exception from a user's code into a line that says where it arose."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        package = str(Path(__file__).parents[1])
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith((package, "<", os.path.dirname(os.__file__)))]
        own = [f for f in own if "site-packages" not in f.filename]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UsageError(f"{what}. {one_line(error)}{where}") from error


def _able(task: Task) -> Iterator[str]:
    for name in lookup.AGENTS:
        with contextlib.suppress(SpaceError):
            lookup.find_agent(name)(task)
            yield name


def _launcher(run: RunSettings, say: Say) -> Any:
    if run.debug:
        if run.launcher == "launchpad":
            raise UsageError("debug runs inline, and launcher is launchpad. Add --launcher inline.")
        return "inline"
    installed = all(importlib.util.find_spec(name) for name in ("launchpad", "reverb"))
    needs = "needs Python 3.10 on Linux x86-64, where installing Repertory brings Launchpad and Reverb"
    if run.launcher == "launchpad" and not installed:
        raise UsageError(f"The launchpad launcher is not installed. It {needs}. Or use --launcher inline.")
    if run.launcher is None and not installed:
        say(f"Running inline, in one process. The launchpad launcher {needs}.")
    return run.launcher or ("launchpad" if installed else "inline")


def _complete(run: RunSettings, source: Replay | Queue, say: Say) -> RunSettings:
    launcher = _launcher(run, say)
    if run.replay_process and launcher == "inline":
        raise UsageError("replay_process needs the launchpad launcher: inline has one process.")
    actors = run.actors or (1 if launcher == "inline" else 2)
    envs = _ENVS_PER_ACTOR
    if isinstance(source, Queue) and source.max_lag == 0:
        envs = max(n for n in range(1, max(1, source.batch // actors) + 1) if source.batch % n == 0)
    # With a goal, the budget is often only a generous upper bound.
    longest = run.steps if run.stop_at_return is None else _GOAL_CHECK_STEPS
    return dataclasses.replace(
        run,
        launcher=launcher,
        actors=actors,
        envs_per_actor=run.envs_per_actor or envs,
        eval_every=run.eval_every or min(longest, max(1, run.steps // 20)),
    )


def _memory() -> int:
    """Bytes that this process and its children can have."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _check_plan(experiment: Experiment, say: Say) -> None:
    plan, source, memory = experiment.plan, experiment.plan.source, _memory()
    item_bytes = experiment.items.item_bytes + _REVERB_BYTES_PER_ITEM
    limit = f"and this machine has {memory / 1e9:,.1f} GB of memory"
    if plan.batch * item_bytes > memory / 4:
        raise UsageError(f"One batch would take about {plan.batch * item_bytes / 1e9:,.1f} GB, {limit}.")
    if isinstance(source, Queue):
        if plan.batch != source.batch:
            say(f"A round has {plan.batch} rollouts, not {source.batch}: a multiple of envs_per_actor.")
        return
    full = source.capacity // plan.advance * item_bytes
    estimate = f"A replay of {source.capacity:,} steps would take about {full / 1e9:,.1f} GB, {limit}."
    if experiment.table.size * item_bytes > memory:
        raise UsageError(f"{estimate} Lower agent.capacity.")
    if full > memory:
        say(f"{estimate} This run is too short to fill it.")
    if plan.steps <= source.warmup:
        say(f"Nothing will be learned: the run ends within its warm-up of {source.warmup:,} steps.")
