"""The process in which a sweep trains or resumes one run, or all seeds of a compiled program.

It reads its Batch from standard input. It then writes lines of JSON to what was its standard output: each
row of metrics, to which the answer says whether that run should stop, and each failure.
"""

import contextlib
import dataclasses
import functools
import json
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from repertory.core.compute import seeds
from repertory.core.errors import UsageError, one_line
from repertory.launch.base import accelerators, allocator, leaving, threads
from repertory.launch.job.job import Job
from repertory.launch.job.resolve import OWN_DATASET
from repertory.launch.launchers.registry import LAUNCHERS
from repertory.launch.launchers.subprocesses import entry
from repertory.launch.records import curriculum, run_folder
from repertory.launch.records.callback import Caller
from repertory.launch.records.result import Result, RunFailed
from repertory.launch.runs import resuming, stored_settings, training
from repertory.launch.runs.preflight import Prepared
from repertory.launch.supervision import recovery


class Batch(NamedTuple):
    """The runs of one process: a job, and the folder of each seed. `arrays` is a dataset in no file yet."""

    job: Job
    folders: dict[int, Path]
    arrays: Any

    def job_for(self, seed: int) -> Job:
        out, run = self.folders[seed], dataclasses.replace(self.job.run, seed=seed)
        if self.arrays is not None:
            run = dataclasses.replace(run, dataset=str(out / OWN_DATASET))
        has_curriculum = self.job.has_curriculum or (out / curriculum.FILE_NAME).exists()
        return dataclasses.replace(self.job, out=out, run=run, has_curriculum=has_curriculum)


def _open(prepared: Prepared, arrays: Any, stack: contextlib.ExitStack) -> training.Opened | Result:
    job = prepared.job
    if not (job.out / "run.json").exists():
        return stack.enter_context(training.opening(prepared, arrays))
    stack.enter_context(run_folder.locked(job.out))
    saved = recovery.latest_checkpoint(job.out)
    return resuming.reopen(prepared, saved, stored_settings.in_folder(job.out, saved, job.factory))


def _run(batch: Batch, tell: Callable[..., bool]) -> None:
    started, first = time.monotonic(), batch.job_for(min(batch.folders))
    experiment, in_process = first.experiment(), LAUNCHERS[str(first.run.launcher)].in_process
    sampler = first.load_dataset(experiment.agent, batch.arrays) if in_process else None
    with contextlib.ExitStack() as stack:
        runs = {}
        for seed in batch.folders:
            try:
                opened = _open(
                    Prepared(batch.job_for(seed), experiment.with_seed(seed), sampler), batch.arrays, stack
                )
            except UsageError as error:
                tell(seed, "failure", str(error))
                continue
            if isinstance(opened, training.Opened):
                runs[seed] = opened, Caller(started, functools.partial(tell, seed, "row"))
        outcomes = training.launch_together(list(runs.values())) if runs else []
        for seed, outcome in zip(runs, outcomes, strict=True):
            if isinstance(outcome, RunFailed):
                tell(seed, "failure", str(outcome))


def _tell(requests: BinaryIO, answers: BinaryIO, seed: int | None, kind: str, content: Any) -> bool:
    """Returns whether the run should stop, as it must if the sweep has gone."""
    with contextlib.suppress(OSError):
        requests.write(json.dumps([seed, kind, content]).encode() + b"\n")
        requests.flush()
        return answers.readline() != b"go\n"
    return True


def main() -> None:
    entry.die_with_parent()
    # Whatever an environment prints must go to the log, and it must not read the sweep's answers.
    with open(os.dup(1), "wb") as requests, open(os.dup(0), "rb") as answers, open(os.devnull) as nothing:
        os.dup2(2, 1)
        os.dup2(nothing.fileno(), 0)
        tell = functools.partial(_tell, requests, answers)
        threads.call_directly()
        allocator.keep_freed_memory()
        try:
            with leaving.at_once_if_compiling(), accelerators.hidden_from_jax():
                with seeds.importing():
                    batch = pickle.load(answers)
                _run(batch, tell)
        except Exception as error:
            traceback.print_exc()
            tell(
                None, "failure", str(error) if isinstance(error, UsageError | RunFailed) else one_line(error)
            )
            sys.exit(1)
