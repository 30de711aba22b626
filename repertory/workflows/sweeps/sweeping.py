"""A sweep from start to end: check it, work through the runs that are left, and write one report."""

import collections
import dataclasses
import functools
import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from repertory.core.errors import UsageError
from repertory.data.plan import Plan
from repertory.envs import maker
from repertory.job import agent_lookup, origins, resolve
from repertory.job.job import Job
from repertory.launch.registry import LAUNCHERS
from repertory.launch.supervision.signals import StopSignals
from repertory.runtime import files
from repertory.runtime.console import say
from repertory.settings import fields, settings_file
from repertory.store import run_description, run_folder
from repertory.store.callback import Callback, Caller
from repertory.store.result import Result, RunFailed, read_result
from repertory.workflows import changes, preflight, resuming, training
from repertory.workflows.changes import ENV_ARGUMENT
from repertory.workflows.init_from import source_run
from repertory.workflows.preflight import Prepared
from repertory.workflows.sweeps import batches, pool
from repertory.workflows.sweeps.batches import Batch


def convert(factory: Any, layers: resolve.Layers, name: str, value: Any) -> Any:
    """Checks one setting's value on top of the layers, and returns it in its type."""
    run, own = resolve.apply_settings(factory, None, [*layers, ({name: value}, "")])
    return getattr(own, name.removeprefix("agent.")) if name.startswith("agent.") else getattr(run, name)


def checked_count(name: str, value: Any) -> int:
    """A number of seeds, trials or jobs."""
    return fields.convert(name, Annotated[int, pydantic.Field(ge=1, le=batches.MOST_RUNS)], value)


class Request:
    """What all the runs of a sweep or a study have in common.

    Attributes:
        flags: the settings that were given as keywords.
        arrays: a dataset that is in no file yet.
        layers: the settings file, and then `flags`.
        seed: the first run's.
        convert: checks one setting's value, and returns it in its type.
    """

    def __init__(
        self, agent: Any, env: Any, config: Any, callback: Callback, flags: Mapping[str, Any], jobs: int
    ) -> None:
        self._jobs = jobs
        self._agent, self._env, self._curriculum = agent, env, Caller(0, callback).curriculum
        self.flags, self.arrays = training.split_dataset(flags)
        self.factory = agent_lookup.find_agent(agent)
        self.layers = [settings_file.as_layer(config), (self.flags, "")]
        self.seed = resolve.apply_settings(self.factory, None, self.layers)[0].seed
        self.convert = functools.partial(convert, self.factory, self.layers)
        self._say_once = functools.cache(say)

    def prepare(self, values: Mapping[str, Any], are_given: bool = True) -> Prepared:
        """Checks the run that has these settings too, for any seed. Unless given, they may shrink."""
        agent, say_once = self._agent, self._say_once
        env, values = self._task_of(values)
        layers = source_run.with_source_settings(agent, [*self.layers, (values, "")], say_once)
        given = resolve.names_in(layers if are_given else self.layers)
        prepared = preflight.prepare(
            agent,
            env,
            Path(),
            layers,
            say_once,
            self.arrays,
            curriculum=self._curriculum,
            given=given,
            jobs=self._jobs,
        )
        training.check_launch(prepared.job)
        return prepared._replace(sampler=None)

    def convert_in_sweep(self, name: str, value: Any) -> Any:
        """Does what `convert` does. A sweep may also vary the environment, and any of its arguments."""
        if name == "env":
            if self._env is not None:
                raise UsageError("env is both in --vary and given as ENV. Leave one of them out.")
            maker.find_env(value)
            return value if isinstance(value, str) else origins.name_of(value) or origins.label(value)
        if name.startswith(ENV_ARGUMENT):
            return value if isinstance(value, str) else json.dumps(value, default=str)
        return self.convert(name, value)

    def _task_of(self, values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A point's environment, and its settings with any single arguments among the `env_kwargs`."""
        own = {name: value for name, value in values.items() if name.startswith(ENV_ARGUMENT)}
        settings = {name: value for name, value in values.items() if name not in {"env", *own}}
        if own:
            common = resolve.apply_settings(self.factory, None, [*self.layers, (settings, "")])[0].env_kwargs
            settings["env_kwargs"] = {
                **common,
                **{name.removeprefix(ENV_ARGUMENT): own[name] for name in own},
            }
        return values.get("env", self._env), settings

    def choose_folder(self, out: Any, jobs: int, runnable: Sequence[Job]) -> Path:
        """The folder for all the runs, of which `jobs` go at once."""
        if not (processes := LAUNCHERS["processes"]).is_installed():
            raise UsageError(f"Each run gets a process of its own, which {processes.requirement}.")
        if jobs > 1 and any(job.run.port for job in runnable):
            raise UsageError("Runs that go at once cannot share a port. Leave out --port, or --jobs.")
        out = run_folder.choose(out, self._agent, self._env)
        if run_description.exists(out):
            raise UsageError(
                f"{out} holds a run, and this needs a folder for all of its runs. Choose another --out."
            )
        return out


def say_start(news: str, out: Path, is_new_folder: bool) -> None:
    say(news)
    if is_new_folder:
        say(f"To go on after a stop, run it again with --out {shlex.quote(str(out))}")


def _prepare(request: Request, points: Sequence[batches.Point]) -> list[Prepared | UsageError]:
    """Checks the job of each point, once for all seeds. If none can run, that is the whole sweep's error."""
    found = list[Prepared | UsageError]()
    for point in points:
        try:
            found.append(request.prepare(point.values))
        except UsageError as error:
            found.append(error)
    if all(isinstance(each, UsageError) for each in found):
        raise found[0]  # type: ignore[misc]
    return found


def _left_to_run(batch: Batch, plan: Plan, arrays_digest: str | None) -> list[Batch]:
    """Leaves out the runs that have finished. Compiled, the rest share one process if they can."""
    jobs = {seed: batch.job_for(seed) for seed in batch.folders}
    for changed in {batches.check_same_experiment(job, arrays_digest) for job in jobs.values()} - {""}:
        say(
            f"This sweep changes {changed}. Runs that have nothing left to do stay as they are, and those "
            "that go on may differ from runs that had the new settings from the start."
        )
    batch.serialise()
    left = {seed: job.out for seed, job in jobs.items() if not resuming.finished_result(job, plan)}
    if batch.job.run.launcher == "compiled" and len(left) > 1:
        if not (why := batches.why_seeds_differ(batch.job)):
            return [batch._replace(folders=left)]
        say(f"The seeds cannot share one compiled program, since {why}.")
    return [batch._replace(folders={seed: folder}) for seed, folder in left.items()]


def sweep(
    agent: Any,
    env: Any,
    seeds: Any,
    vary: Any,
    jobs: Any,
    out: Any,
    config: Any,
    callback: Callback,
    flags: Mapping[str, Any],
) -> list[Result]:
    """Runs `repertory.sweep`, whose docstring gives the arguments."""
    seeds, jobs = checked_count("seeds", seeds), checked_count("jobs", jobs)
    request = Request(agent, env, config, callback, flags, jobs)
    points, arrays = batches.points(vary, seeds, request.flags, request.convert_in_sweep), request.arrays
    prepared = _prepare(request, points)
    runnable = [each.job for each in prepared if isinstance(each, Prepared)]
    is_new_folder, out = out is None, request.choose_folder(out, jobs, runnable)
    with run_folder.locked(out):
        earlier, processes = collections.defaultdict[Path | None, list[Path]](list), list[Prepared]()
        for folder in run_description.runs_in(out):
            earlier[changes.sweep_point(folder)].append(folder)
        arrays_digest = batches.dataset_digest(arrays) if arrays is not None and earlier else None
        everything, left, plans, failures = list[Path](), list[Batch](), dict[Path, Plan](), dict[Path, str]()
        for point, each in zip(points, prepared, strict=True):
            folders = {
                seed: out / point.folder_name(seed) for seed in range(request.seed, request.seed + seeds)
            }
            everything += folders.values()
            if isinstance(each, UsageError):
                say(f"{point.label}: cannot run. {each}")
                failures.update(dict.fromkeys(folders.values(), str(each)))
                continue
            batches.check_same_files(each.job, earlier[changes.sweep_point(folders[request.seed])])
            for batch in _left_to_run(Batch(each.job, folders, arrays), each.experiment.plan, arrays_digest):
                left.append(batch)
                processes.append(each)
                plans.update(dict.fromkeys(batch.folders.values(), each.experiment.plan))
        preflight.check_together(processes, jobs)
        done = len(everything) - len(plans) - len(failures)
        count = f"{len(everything):,} run{'s' * (len(everything) > 1)}" + f", {done:,} finished" * bool(done)
        titles = list(dict.fromkeys(job.title for job in runnable))
        title = titles[0] + f" and {len(titles) - 1:,} more" * (len(titles) > 1)
        say_start(f"Sweeping {title} into {out}: {count}", out, is_new_folder)
        return _work_through(left, plans, jobs, callback, out, everything, failures)


def _work_through(
    left: Sequence[Batch],
    plans: Mapping[Path, Plan],
    jobs: int,
    callback: Callback,
    out: Path,
    folders: Sequence[Path],
    failures: dict[Path, str],
) -> list[Result]:
    with StopSignals() as signals, files.following_folder(out) as followed:
        outcome = pool.Outcome(signals)
        if left:
            whole = dataclasses.replace(
                next(iter(plans.values())), steps=sum(each.steps for each in plans.values())
            )
            with_plans = ((each.under(followed), plans[each.folders[min(each.folders)]]) for each in left)
            used = {each for batch in left for each in batch.job.checksums}
            outcome = pool.work_through(with_plans, min(jobs, len(left)), whole, used, callback, signals)
        out = files.live_location(followed)
        folders = [out / each.name for each in folders]
        if begun := list(filter(run_description.exists, folders)):
            training.write_report(begun, out / "report.html")
            say(f"The report is {out / 'report.html'}")
    outcome.raise_if_stopped()
    failures = failures | outcome.failures
    results = [result for each in folders if (result := read_result(each))]
    if failures:
        first, why = next(iter(failures.items()))
        failed = RunFailed(
            f"{len(failures):,} of {len(folders):,} runs failed. The first was {first.name}: {why}"
        )
        failed.results = results
        raise failed
    return results
