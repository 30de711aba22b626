"""A sweep from start to end: check it, work through the runs that are left, and write one report."""

import collections
import contextlib
import functools
import queue
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from repertory.core.errors import UsageError
from repertory.core.run.plan import Plan
from repertory.launch.base.console import say
from repertory.launch.job import resolve
from repertory.launch.job.job import Job
from repertory.launch.lookup import agent_names
from repertory.launch.records import run_folder
from repertory.launch.records.callback import Caller
from repertory.launch.records.result import Result, RunFailed
from repertory.launch.runs import preflight, resuming, training
from repertory.launch.runs.preflight import Prepared
from repertory.launch.runs.sweeps import batches, grid, workers
from repertory.launch.runs.sweeps.progress import SweepProgress
from repertory.launch.runs.sweeps.worker_main import Batch
from repertory.launch.runs.sweeps.workers import Heard, Worker
from repertory.launch.settings import fields, overrides
from repertory.launch.supervision.signals import StopSignals

_Count = Annotated[int, pydantic.Field(ge=1, le=grid.MOST_RUNS)]
Callback = Callable[[dict[str, Any]], object] | None


class _Sweep:
    """Keeps `jobs` workers busy until all batches have run, or a signal or the callback's error stops it.

    Attributes:
        failures: why each run that failed did, by its folder.
        error: the exception that the callback has raised, if any.
    """

    def __init__(self, plans: Mapping[Path, Plan], callback: Callback, signals: StopSignals) -> None:
        self._callers = {out: Caller(0, callback) for out in plans}
        self._plans, self._progress, self._signals = plans, SweepProgress(plans), signals
        self._workers: set[Worker] = set()
        self._heard: queue.Queue[Heard] = queue.Queue()
        self.failures: dict[Path, str] = {}
        self.error: Exception | None = None

    def run(self, left: Sequence[Batch], jobs: int) -> None:
        waiting = collections.deque(left)
        while self._workers or (waiting and not self._is_stopping):
            while waiting and len(self._workers) < jobs and not self._is_stopping:
                self._workers.add(Worker(waiting.popleft(), self._heard, min(jobs, len(left)) > 1))
            for worker in self._workers if self._is_stopping else ():
                worker.stop()
            with contextlib.suppress(queue.Empty):
                self._hear(self._heard.get(timeout=0.1))

    def close(self) -> None:
        self._progress.close()
        for worker in self._workers:
            worker.close()

    @property
    def _is_stopping(self) -> bool:
        return bool(self._signals.received or self.error)

    def _hear(self, heard: Heard) -> None:
        worker, seed, kind, content = heard
        folders = list(worker.batch.folders.values()) if seed is None else [worker.batch.folders[seed]]
        if kind == "row":
            (out,), caller = folders, self._callers[folders[0]]
            self._progress.update(out, content)
            caller.hear({**content, "run": out.name})
            self.error = self.error or caller.error
            worker.answer(should_stop=caller.wants_to_stop)
        elif kind == "failure":
            for out in folders:
                self.failures.setdefault(out, content)
            worker.answer(should_stop=True)
        else:
            self._workers.remove(worker)
            worker.close()
            for each in worker.batch.folders:
                self._conclude(worker.batch.job_for(each), content, worker.log)

    def _conclude(self, job: Job, exit_status: int, log: Path) -> None:
        out, result = job.out, run_folder.read_result(job.out)
        self._progress.end(out)
        # A compiled seed may have finished before its process failed.
        if has_finished := resuming.finished_result(job, self._plans[out]):
            self.failures.pop(out, None)
        ended_well = (exit_status == 0 or self._is_stopping) and out not in self.failures
        if result and result.status != "failed" and (has_finished or ended_well):
            score = "" if result.eval_return is None else f" Evaluation return: {result.eval_return:.4g}."
            done = f"{result.env_steps:,} steps and {result.updates:,} updates"
            say(f"{out.name}: {result.status} after {done}.{score}")
        elif out in self.failures or not self._is_stopping:
            how = (
                f"exited with status {exit_status}"
                if exit_status >= 0
                else f"was killed by signal {-exit_status}"
            )
            why = self.failures.setdefault(out, f"Its process {how}.")
            say(f"{out.name}: failed. {why.splitlines()[-1]} See {log}.")


def _prepare(
    agent: Any, env: Any, layers: resolve.Layers, points: Sequence[grid.Point], arrays: Any
) -> list[Prepared | UsageError]:
    """Checks the job of each point, once for all seeds. If none can run, that is the whole sweep's error."""
    say_once, found = functools.cache(say), list[Prepared | UsageError]()
    for point in points:
        try:
            prepared = preflight.prepare(agent, env, Path(), [*layers, (point.values, "")], say_once, arrays)
            training.check_launch(prepared.job)
            found.append(prepared._replace(sampler=None))
        except UsageError as error:
            found.append(error)
    if all(isinstance(each, UsageError) for each in found):
        raise found[0]  # type: ignore[misc]
    return found


def _left_to_run(batch: Batch, plan: Plan, arrays_digest: str | None) -> list[Batch]:
    """Leaves out the runs that have finished. Compiled, the rest share one process if they can."""
    jobs = {seed: batch.job_for(seed) for seed in batch.folders}
    for changes in {batches.check_same_experiment(job, arrays_digest) for job in jobs.values()} - {""}:
        say(
            f"This sweep changes {changes}. Runs that have nothing left to do stay as they are, and those "
            "that go on may differ from runs that had the new settings from the start."
        )
    workers.serialise(batch)
    left = {seed: job.out for seed, job in jobs.items() if not resuming.finished_result(job, plan)}
    together = batch.job.run.launcher == "compiled" and len(left) > 1
    if together and (why := batches.why_seeds_differ(batch.job)):
        say(f"The seeds cannot share one compiled program, since {why}.")
        together = False
    return batches.split(batch._replace(folders=left), together)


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
    Caller(0, callback)  # This refuses what is no function.
    seeds, jobs = fields.convert("seeds", _Count, seeds), fields.convert("jobs", _Count, jobs)
    (flags, arrays), factory = training.split_dataset(flags), agent_names.find_agent(agent)
    layers = [overrides.as_layer(config), (flags, "")]

    def convert(name: str, value: Any) -> Any:
        run, own = resolve.apply_settings(factory, None, [*layers, ({name: value}, "")])
        return getattr(own, name.removeprefix("agent.")) if name.startswith("agent.") else getattr(run, name)

    first_seed = resolve.apply_settings(factory, None, layers)[0].seed
    points = grid.points(vary, seeds, flags, convert)
    prepared = _prepare(agent, env, layers, points, arrays)
    runnable = [each.job for each in prepared if isinstance(each, Prepared)]
    if jobs > 1 and any(job.run.port for job in runnable):
        raise UsageError("Runs that go at once cannot share a port. Leave out --port, or --jobs.")
    is_new_folder, out = out is None, run_folder.choose(out, agent, env)
    if (out / "run.json").exists():
        raise UsageError(
            f"{out} holds a run, and a sweep needs a folder for all of its runs. Choose another --out."
        )
    with run_folder.locked(out):
        has_earlier_runs = any(out.glob("*/run.json"))
        arrays_digest = batches.dataset_digest(arrays) if arrays is not None and has_earlier_runs else None
        everything, left, plans, failures = list[Path](), list[Batch](), dict[Path, Plan](), dict[Path, str]()
        for point, each in zip(points, prepared, strict=True):
            folders = {seed: out / point.folder_name(seed) for seed in range(first_seed, first_seed + seeds)}
            everything += folders.values()
            if isinstance(each, UsageError):
                say(f"{point.label}: cannot run. {each}")
                failures.update(dict.fromkeys(folders.values(), str(each)))
                continue
            for batch in _left_to_run(Batch(each.job, folders, arrays), each.experiment.plan, arrays_digest):
                left.append(batch)
                plans.update(dict.fromkeys(batch.folders.values(), each.experiment.plan))
        done = len(everything) - len(plans) - len(failures)
        count = f"{len(everything):,} run{'s' * (len(everything) > 1)}" + f", {done:,} finished" * bool(done)
        say(f"Sweeping {runnable[0].title} into {out}: {count}")
        if is_new_folder:
            say(f"To go on after a stop, run it again with --out {shlex.quote(str(out))}")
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
    error = None
    with StopSignals() as signals:
        if left:
            with contextlib.closing(_Sweep(plans, callback, signals)) as running:
                running.run(left, jobs)
            failures, error = {**failures, **running.failures}, running.error
        if begun := [each for each in folders if (each / "run.json").exists()]:
            training.write_report(begun, out / "report.html")
            say(f"The report is {out / 'report.html'}")
    if signals.received:
        raise signals.exception()
    if error:
        raise error
    results = [result for each in folders if (result := run_folder.read_result(each))]
    if failures:
        first, why = next(iter(failures.items()))
        failed = RunFailed(
            f"{len(failures):,} of {len(folders):,} runs failed. The first was {first.name}: {why}"
        )
        failed.results = results
        raise failed
    return results
