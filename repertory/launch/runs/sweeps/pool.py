"""Keeps several of a sweep's or a study's runs going at once, each batch of them in a worker's process."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from repertory.core.run.plan import Plan
from repertory.launch.base.console import say
from repertory.launch.job.job import Job
from repertory.launch.records import run_folder
from repertory.launch.records.callback import Callback, Caller
from repertory.launch.runs import resuming
from repertory.launch.runs.sweeps.progress import SweepProgress
from repertory.launch.runs.sweeps.worker_main import Batch
from repertory.launch.runs.sweeps.workers import Heard, Worker
from repertory.launch.supervision.signals import StopSignals


class Hooks(NamedTuple):
    """Lets a study follow its trials, by their folders. A run stops if `on_row` returns True."""

    on_row: Callable[[Path, Mapping[str, Any]], bool] = lambda out, row: False
    on_end: Callable[[Path], None] = lambda out: None


class Pool:
    """Works until all batches have run, or a signal or the callback's error stops it.

    Attributes:
        failures: why each run that failed did, by its folder.
        error: the exception that the callback has raised, if any.
    """

    def __init__(self, whole: Plan, callback: Callback, signals: StopSignals, hooks: Hooks = Hooks()) -> None:  # noqa: B008
        """`whole` is the plan of any of the runs, with the steps of them all."""
        self._callback, self._signals, self._hooks = callback, signals, hooks
        self._callers: dict[Path, Caller] = {}
        self._plans: dict[Path, Plan] = {}
        self._progress = SweepProgress(whole)
        self._workers: set[Worker] = set()
        self._heard: queue.Queue[Heard] = queue.Queue()
        self.failures: dict[Path, str] = {}
        self.error: Exception | None = None

    def run(self, batches: Iterator[tuple[Batch, Plan]], jobs: int) -> None:
        """It takes the next batch only once there is room for it."""
        while True:
            while len(self._workers) < jobs and not self.is_stopping and (found := next(batches, None)):
                if not self.is_stopping:
                    self._start(*found, shares_devices=jobs > 1)
            if not self._workers:
                return
            for worker in self._workers if self.is_stopping else ():
                worker.stop()
            with contextlib.suppress(queue.Empty):
                self._hear(self._heard.get(timeout=0.1))

    def close(self) -> None:
        self._progress.close()
        for worker in self._workers:
            worker.close()

    @property
    def is_stopping(self) -> bool:
        return bool(self._signals.received or self.error)

    def _start(self, batch: Batch, plan: Plan, shares_devices: bool) -> None:
        for seed, out in batch.folders.items():
            self._plans[out], self._callers[out] = plan, Caller(0, self._callback).follow(batch.job_for(seed))
        self._workers.add(Worker(batch, self._heard, shares_devices))

    def _hear(self, heard: Heard) -> None:
        worker, seed, kind, content = heard
        folders = list(worker.batch.folders.values()) if seed is None else [worker.batch.folders[seed]]
        if kind == "row":
            (out,), caller = folders, self._callers[folders[0]]
            self._progress.update(out, content)
            caller.hear({**content, "run": out.name})
            self.error = self.error or caller.error
            worker.answer(should_stop=self._hooks.on_row(out, content) or caller.wants_to_stop)
        elif kind == "failure":
            for out in folders:
                self.failures.setdefault(out, content)
            worker.answer(should_stop=True)
        else:
            self._workers.remove(worker)
            worker.close()
            for each in worker.batch.folders:
                self._conclude(worker.batch.job_for(each), content, worker.log)
                self._hooks.on_end(worker.batch.folders[each])

    def _conclude(self, job: Job, exit_status: int, log: Path) -> None:
        out, result = job.out, run_folder.read_result(job.out)
        self._progress.end(out, self._plans[out])
        # A compiled seed may have finished before its process failed.
        if has_finished := resuming.finished_result(job, self._plans[out]):
            self.failures.pop(out, None)
        ended_well = (exit_status == 0 or self.is_stopping) and out not in self.failures
        if result and result.status != "failed" and (has_finished or ended_well):
            score = "" if result.eval_return is None else f" Evaluation return: {result.eval_return:.4g}."
            done = f"{result.env_steps:,} steps and {result.updates:,} updates"
            say(f"{out.name}: {result.status} after {done}.{score}")
        elif out in self.failures or not self.is_stopping:
            how = (
                f"exited with status {exit_status}"
                if exit_status >= 0
                else f"was killed by signal {-exit_status}"
            )
            why = self.failures.setdefault(out, f"Its process {how}.")
            say(f"{out.name}: failed. {why.splitlines()[-1]} See {log}.")
