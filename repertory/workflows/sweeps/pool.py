"""Keeps several of a sweep's or a study's runs going in workers' processes, under one progress display."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from repertory.data.plan import Plan
from repertory.job import checksums
from repertory.job.checksums import Checksum
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.supervision.display import Display
from repertory.launch.supervision.gil_monitor import SECONDS_TO_STOP
from repertory.launch.supervision.signals import StopSignals
from repertory.launch.supervision.spawner import Command, Subprocess, SubprocessSpawner
from repertory.launch.supervision.supervisor import Ending, Restarts, Supervisor, Watched
from repertory.runtime import devices
from repertory.runtime.cleanup import cleanup_after_exit, make_private_folder
from repertory.runtime.console import say
from repertory.runtime.files import live_location
from repertory.runtime.nodes import Node
from repertory.store import run_folder
from repertory.store.callback import Callback, Caller
from repertory.store.checkpoint import StartPoint
from repertory.store.result import RunFailed, read_result
from repertory.workflows import resuming, training
from repertory.workflows.sweeps import worker_main
from repertory.workflows.sweeps.batches import Batch

_SUMMED, _AVERAGED = ("env_steps", "updates"), ("episode_return", "eval_return", "validation_loss")
# A worker's own watchdog acts on a stall first, if it can, since it can save the run.
_STALL_MARGIN_SECONDS = 5.0


class SweepProgress:
    """Shows the steps of all runs together, and the mean returns of those that are running."""

    def __init__(self, whole: Plan) -> None:
        self._display = Display(whole, live=True)
        self._running: dict[Path, dict[str, Any]] = {}
        self._ended = dict.fromkeys(_SUMMED, 0)
        self.close = self._display.close

    def update(self, out: Path, row: Mapping[str, Any]) -> None:
        self._running.setdefault(out, {}).update(row)
        rows = self._running.values()
        shown: dict[str, Any] = {
            name: done + sum(each[name] for each in rows) for name, done in self._ended.items()
        }
        for name in _AVERAGED:
            if values := [each[name] for each in rows if name in each]:
                shown[name] = statistics.fmean(values)
        self._display.update(shown, learning=all(each["updates"] for each in rows))

    def end(self, out: Path, plan: Plan) -> None:
        """Counts the whole budget of a run as done, however it ended."""
        last = self._running.pop(out, {})
        self._ended["env_steps"] += 0 if plan.offline else plan.steps
        self._ended["updates"] += plan.steps if plan.offline else last.get("updates", 0)


class Hooks(NamedTuple):
    """Lets a study follow its trials, by their folders. A run stops if `on_row` returns True."""

    on_row: Callable[[Path, Mapping[str, Any]], bool] = lambda out, row: False
    on_end: Callable[[Path, "Outcome"], None] = lambda out, outcome: None


@dataclasses.dataclass
class Outcome:
    """What has come of a pool's work so far.

    Attributes:
        failures: why each run that failed did, by its folder.
        error: the exception that the callback has raised, if any.
        edit: the change to the user's code or data for which no more runs have started, if there was one.
    """

    signals: StopSignals
    failures: dict[Path, str] = dataclasses.field(default_factory=dict)
    error: BaseException | None = None
    edit: RunFailed | None = None

    @property
    def is_stopping(self) -> bool:
        return bool(self.signals.received or self.error)

    def raise_if_stopped(self) -> None:
        if self.signals.received:
            raise self.signals.exception()
        if error := self.error or self.edit:
            raise error


class _Work(NamedTuple):
    """A batch that has been started, with what outlasts each of its processes."""

    batch: Batch
    plan: Plan
    callers: dict[int, Caller]
    restarts: Restarts

    @property
    def first_folder(self) -> Path:
        return self.batch.folders[min(self.batch.folders)]

    @property
    def log(self) -> Path:
        return self.first_folder / "logs/output.log"


class _Pool(Supervisor):
    """A worker that crashes or stalls is started again, and its runs go on from their checkpoints."""

    def __init__(
        self,
        spawner: SubprocessSpawner,
        scratch: Path,
        batches: Iterator[tuple[Batch, Plan]],
        jobs: int,
        used: Collection[Checksum],
        callback: Callback,
        hooks: Hooks,
        progress: SweepProgress,
        outcome: Outcome,
    ) -> None:
        super().__init__(spawner)
        self._scratch, self._batches, self._jobs, self._callback = scratch, batches, jobs, callback
        self._hooks, self._progress, self._outcome = hooks, progress, outcome
        self._work: dict[Watched, _Work] = {}
        self._silences: dict[Watched, tuple[float, float]] = {}
        self._used, self._has_more = used, True

    def _is_stopping(self) -> bool:
        return self._outcome.is_stopping

    def _is_over(self) -> bool:
        return not self._running and (self._is_stopping() or not self._has_more)

    def _after_polling(self, elapsed: float) -> None:
        """It takes the next batch only once there is room for it."""
        if self._is_stopping():
            self._give_up_on_silent_workers(elapsed)
        while self._has_more and len(self._running) < self._jobs and not self._is_stopping():
            if (found := next(self._batches, None)) is None or self._has_seen_edit():
                self._has_more = False
            elif not self._is_stopping():
                batch, plan = found
                callers = {
                    seed: Caller(0, self._callback).follow(batch.job_for(seed)) for seed in batch.folders
                }
                work = _Work(batch, plan, callers, Restarts(batch.job_for(min(batch.folders)), None))
                self._start(work, batch)

    def _has_seen_edit(self) -> bool:
        """A new worker would read the files as they are now, and its results would be mixed with the rest."""
        if edited := sorted(map(str, checksums.outdated(self._used))):
            self._outcome.edit = RunFailed(
                f"No more runs were started after a change to {', '.join(dict.fromkeys(edited))}. "
                "Undo the change and run this again, or choose another --out."
            )
        return self._outcome.edit is not None

    def _give_up_on_silent_workers(self, elapsed: float) -> None:
        """A worker whose native code holds the GIL cannot answer a request to stop."""
        for watched in self._running:
            last_heard, seconds = self._silences.get(watched, (0.0, 0.0))
            # A longer gap is the pool's own, as in a slow callback.
            seconds = seconds + min(elapsed, 1.0) if last_heard == watched.child.last_heard else 0.0
            self._silences[watched] = watched.child.last_heard, seconds
            if seconds > SECONDS_TO_STOP:
                say(f"{self._work[watched].first_folder.name} does not answer, so it is killed unsaved.")
                watched.stop(0)

    def _start(self, work: _Work, batch: Batch) -> None:
        """`batch` has those of the work's runs that are left."""
        batch = batch._replace(job=dataclasses.replace(batch.job, runs_at_once=self._jobs))
        with run_folder.writing(live_location(work.first_folder)):
            work.log.parent.mkdir(parents=True, exist_ok=True)
        with (
            run_folder.writing(self._scratch),
            tempfile.NamedTemporaryFile(dir=self._scratch, delete=False) as file,
        ):
            file.write(batch.under(live_location(work.first_folder.parent)).serialise())
        environment = {"PYTHONUNBUFFERED": "1", **devices.precision_environment()}
        if self._jobs > 1:  # By default, the first process would take most of a GPU's memory.
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = os.environ.get(
                "XLA_PYTHON_CLIENT_PREALLOCATE", "false"
            )
        command = Command(["learner"], 0, [worker_main.__file__, file.name], environment)
        run = batch.job.run
        timeout = None if run.debug or not run.stall_timeout else run.stall_timeout + _STALL_MARGIN_SECONDS
        self._work[self._add(command, Node("learner"), StartPoint(), work.log, timeout)] = work

    def _hear(self, watched: Watched, message: messages.Message) -> None:
        work, outcome = self._work[watched], self._outcome
        match message:
            case messages.SeedMetrics(seed, row):
                out, caller = work.batch.folders[seed], work.callers[seed]
                self._progress.update(out, row)
                caller.hear({**row, "run": out.name})
                outcome.error = outcome.error or caller.error
                should_stop = self._hooks.on_row(out, row) or caller.wants_to_stop
                cast(Subprocess, watched.child).send(
                    worker_main.STOP_RUN if should_stop else worker_main.GO_ON
                )
            case messages.SeedFailed(seed, reason):
                outcome.failures.setdefault(work.batch.folders[seed], reason)

    def _after_ending(self, watched: Watched, ending: Ending) -> None:
        work, failures = self._work.pop(watched), self._outcome.failures
        os.remove(watched.command.arguments[-1])
        left = {
            seed: out
            for seed, out in work.batch.folders.items()
            if out not in failures and not resuming.finished_result(work.batch.job_for(seed), work.plan)
        }
        has_crashed = cast(Subprocess, watched.child).process.returncode != 0 and not self._is_stopping()
        try:
            if ending.raised:
                raise RunFailed(str(ending.fault).removeprefix("failed:\n"))
            if left and has_crashed:
                if self._has_seen_edit():
                    raise RunFailed(f"{work.first_folder.name} {ending.fault}")
                node, fault = Node(work.first_folder.name), str(ending.fault)
                work.restarts.allow(node, fault, watched.timer.seconds, work.log)
                return self._start(work, work.batch._replace(folders=left, fault=f"{node.name} {fault}"))
        except RunFailed as failure:
            failures.update(dict.fromkeys(left.values(), str(failure)))
        for seed, out in work.batch.folders.items():
            self._conclude(work.batch.job_for(seed), work)
            self._hooks.on_end(out, self._outcome)

    def _conclude(self, job: Job, work: _Work) -> None:
        out, result, failures = job.out, read_result(job.out), self._outcome.failures
        self._progress.end(out, work.plan)
        if out in failures:
            say(f"{out.name}: failed. {failures[out].splitlines()[-1]} See {live_location(work.log)}.")
        elif result:
            score = training.describe_scores(result, job)
            done = f"{result.env_steps:,} steps and {result.updates:,} updates"
            say(f"{out.name}: {result.status} after {done}.{score}")


def work_through(
    batches: Iterator[tuple[Batch, Plan]],
    jobs: int,
    whole: Plan,
    used: Collection[Checksum],
    callback: Callback,
    signals: StopSignals,
    hooks: Hooks = Hooks(),  # noqa: B008
) -> Outcome:
    """Runs `jobs` batches at a time until all have run, or a signal or the callback's error stops it.

    `whole` is the plan of any of the runs, with the steps of them all. `used` is their code and data.
    """
    outcome, scratch = Outcome(signals), make_private_folder()
    with (
        cleanup_after_exit([scratch]) as register_groups,
        contextlib.closing(SweepProgress(whole)) as progress,
    ):
        spawner = SubprocessSpawner(register_groups)
        _Pool(spawner, Path(scratch), batches, jobs, used, callback, hooks, progress, outcome).supervise()
    return outcome
