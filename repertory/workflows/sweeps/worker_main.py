"""The process in which a sweep trains or resumes one run, or all seeds of a compiled program.

It is started as `worker_main.py FILE`, where FILE holds the pickled Batch. The pool answers each row of
metrics with whether that run should stop.
"""

import contextlib
import functools
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repertory.core.errors import UsageError, one_line
from repertory.launch.nodes import entry, messages
from repertory.launch.nodes.link import STOP, PipeLink
from repertory.launch.supervision import signals
from repertory.runtime.nodes import Activity, doing
from repertory.store.callback import Caller
from repertory.store.result import Result, RunFailed

# The heartbeats start before JAX is imported.
if TYPE_CHECKING:
    from repertory.workflows.preflight import Prepared
    from repertory.workflows.sweeps.batches import Batch
    from repertory.workflows.training import Opened

GO_ON, STOP_RUN = b"g", b"s"


class _PoolLink(PipeLink):
    """Reads what the pool sends, in a thread.

    Attributes:
        is_launched: whether a launcher is at work. That has a watchdog or a supervisor of its own for
            stalls, so a heartbeat then only has to show that this process is alive.
    """

    def __init__(self) -> None:
        self.is_launched, self._answers = False, queue.SimpleQueue[bytes]()
        super().__init__()
        threading.Thread(target=self._read, name="pool", daemon=True).start()

    def report_row(self, seed: int, row: Mapping[str, Any]) -> bool:
        """Returns whether the run should stop."""
        self.send(messages.SeedMetrics(seed, row))
        with doing(Activity.SAVING):  # The pool may be busy with a slow callback.
            return self._answers.get() == STOP_RUN

    def _activity(self) -> Activity:
        activity = super()._activity()
        return Activity.WORKING if self.is_launched and activity == Activity.STUCK else activity

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while word := self._pipe.recv(1):
                if word == STOP:
                    signals.request_stop()
                else:
                    self._answers.put(word)


def _open(prepared: "Prepared", batch: "Batch", stack: contextlib.ExitStack) -> "Opened | Result":
    from repertory.store import run_folder
    from repertory.workflows import resuming, training

    job = prepared.job
    if not run_folder.has_run_to_keep(job.out):
        return stack.enter_context(training.opening(prepared, batch.arrays))
    stack.enter_context(run_folder.locked(job.out))
    saved = run_folder.latest_checkpoint(job.out)
    return resuming.reopen(prepared, saved, resuming.settings_in_folder(job.out, saved, job.factory))


def _run(file: Path, link: _PoolLink) -> None:
    from repertory.launch.registry import LAUNCHERS
    from repertory.runtime import devices, machine, process_setup, seeds
    from repertory.workflows import training
    from repertory.workflows.preflight import Prepared

    entry.allow_many_open_files()
    devices.call_directly()
    process_setup.keep_freed_memory()
    with machine.accelerators_hidden(), contextlib.ExitStack() as stack:
        with doing(Activity.LOADING):
            with seeds.importing():
                batch: Batch = pickle.loads(file.read_bytes())
            started, first, runs = time.monotonic(), batch.job_for(min(batch.folders)), {}
            experiment, in_process = first.experiment(), LAUNCHERS[str(first.run.launcher)].in_process
            sampler = first.load_dataset(experiment.agent, batch.arrays) if in_process else None
            for seed in batch.folders:
                try:
                    opened = _open(
                        Prepared(batch.job_for(seed), experiment.with_seed(seed), sampler), batch, stack
                    )
                except UsageError as error:
                    link.send(messages.SeedFailed(seed, str(error)))
                    continue
                if isinstance(opened, training.Opened):
                    caller = Caller(started, functools.partial(link.report_row, seed))
                    runs[seed] = opened._replace(restarted_after=batch.fault), caller
        link.is_launched = True
        outcomes = training.launch_together(list(runs.values())) if runs else []
        link.is_launched = False
        for seed, outcome in zip(runs, outcomes, strict=True):
            if isinstance(outcome, RunFailed):
                link.send(messages.SeedFailed(seed, str(outcome)))


def main(file: Path) -> None:
    with signals.ending_the_process():
        link = _PoolLink()
        try:
            _run(file, link)
        except Exception as error:
            traceback.print_exc()
            link.send(
                messages.Failed(str(error) if isinstance(error, UsageError | RunFailed) else one_line(error))
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
