"""`repertory tune`: an Optuna study whose trials are ordinary runs, each in a process of its own."""

import dataclasses
import functools
import importlib.util
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomlkit

from repertory.core.errors import UsageError
from repertory.data.plan import Plan
from repertory.job import resolve
from repertory.job.job import Job
from repertory.launch.supervision.signals import StopSignals
from repertory.runtime import file_io, files
from repertory.runtime.console import say
from repertory.settings import fields
from repertory.store import metrics_file, run_description, run_folder
from repertory.store.callback import Callback
from repertory.store.result import RunFailed, read_result
from repertory.workflows import preflight, resuming
from repertory.workflows.preflight import Prepared
from repertory.workflows.sweeps import batches, pool, sweeping
from repertory.workflows.sweeps.batches import Batch

if TYPE_CHECKING:
    from repertory.workflows.sweeps.study import Study

BEST = "best.toml"


def _choose_metric(metric: str | None, first: Prepared) -> str:
    run = first.job.run
    if not run.eval_episodes:
        if metric is None and first.experiment.plan.offline and run.validation:
            return "validation_loss"
        raise UsageError("Trials are compared by their evaluations, so eval_episodes must be above 0.")
    if not (metric in (None, "eval_return", "eval_success") or str(metric).startswith("eval_info/")):
        raise UsageError(f"metric should be eval_return, eval_success or eval_info/KEY, not {metric!r}.")
    return metric or "eval_return"


class _Trials:
    """Turns the study's trials into runs, and tells it how they go."""

    def __init__(
        self, study: "Study", out: Path, request: sweeping.Request, given: set[str], is_own_search: bool
    ) -> None:
        """`given` names the run settings that go into best.toml. `is_own_search` is false for the agent's."""
        self._prepare = functools.partial(request.prepare, are_given=is_own_search)
        self._study, self._out, self._request, self._given = study, out, request, given
        self._running: dict[Path, tuple[Any, Batch, Plan]] = {}
        self._pruned: set[Path] = set()
        self._jobs: dict[int, Job] = {}
        self.first_failure: str | None = None

    def folder(self, number: int) -> Path:
        return self._out / f"trial-{number:03d}"

    def batches(self, total: int) -> Iterator[tuple[Batch, Plan]]:
        for trial, values in self._study.left_to_run(total):
            out = self.folder(trial.number)
            say(
                f"{out.name}: " + ", ".join(f"{name} = {fields.spell(each)}" for name, each in values.items())
            )
            try:
                job, experiment, _ = self._prepare(values)
            except UsageError as error:
                say(f"{out.name}: cannot run. {error}")
                self._fail(trial, str(error))
                continue
            self._jobs[trial.number] = job
            self._running[out] = trial, Batch(job, {job.run.seed: out}, self._request.arrays), experiment.plan
            yield self._running[out][1:]

    def on_row(self, out: Path, row: Mapping[str, Any]) -> bool:
        trial, batch, plan = self._running[out]
        if self._study.score_in(row) is not None:
            position = plan.position(
                *(row.get(f"eval_{name}", row[name]) for name in ("env_steps", "updates"))
            )
            evaluation = position // (batch.job.run.eval_every or 1)
            if self._study.should_prune(trial, row, evaluation, position / plan.steps):
                self._pruned.add(out)
        return out in self._pruned

    def on_end(self, out: Path, outcome: pool.Outcome) -> None:
        """A trial that a signal has cut short stays open, and the study's next start resumes its run."""
        trial, batch, plan = self._running.pop(out)
        has_finished = resuming.finished_result(batch.job_for(batch.job.run.seed), plan)
        scores = [each for each in map(self._study.score_in, metrics_file.rows(out)) if each is not None]
        if out in outcome.failures:
            self._fail(trial, outcome.failures[out])
        elif out in self._pruned or not (has_finished or outcome.is_stopping):
            self._study.prune(trial)
        elif has_finished and not scores:
            self._fail(trial, f"It has no {self._study.metric}.")
            say(f"{out.name}: it has no {self._study.metric}, and so counts as failed.")
        elif has_finished and (_has_last_evaluation(out, batch) or not outcome.is_stopping):
            self._study.complete(trial, scores[-1])
            self.write_best()

    def write_best(self) -> None:
        """It has all of the agent's settings, so that no later change of a default alters it."""
        if best := self._study.best():
            # The settings come from the user and the search. A trial's folder could name someone's code.
            if best.number not in self._jobs:
                self._jobs[best.number] = self._prepare(self._study.values_of(best)).job
            job = self._jobs[best.number]
            stored = run_folder.settings_to_store(job)
            if job.run.actors:  # A run stores only the share of each actor.
                stored["envs"] = job.run.actors * stored["envs_per_actor"]
            stored["agent"] = run_folder.settings(self.folder(best.number))["agent"]
            kept = {
                name: stored[name] for name in stored if name in self._given - {"seed"} or name == "agent"
            }
            heading = (
                f"# From {self.folder(best.number).name}, whose {self._study.metric} was {best.value:.6g}.\n"
            )
            with run_folder.writing(files.live_location(self._out)):
                file_io.write(self._out / BEST, (heading + tomlkit.dumps(kept)).encode())

    def _fail(self, trial: Any, why: str) -> None:
        self._study.fail(trial)
        self.first_failure = self.first_failure or why


def _has_last_evaluation(out: Path, batch: Batch) -> bool:
    result = read_result(out)
    return not batch.job.run.eval_episodes or (result is not None and result.eval_return is not None)


def tune(
    agent: Any,
    env: Any,
    trials: Any,
    search: Any,
    metric: str | None,
    jobs: Any,
    out: Any,
    config: Any,
    callback: Callback,
    flags: Mapping[str, Any],
) -> Path:
    """Runs `repertory.tune`, whose docstring gives the arguments."""
    if not importlib.util.find_spec("optuna"):
        raise UsageError("`tune` needs Repertory's extra `tune`: pip install '.[tune]' in a clone.")
    from repertory.workflows.sweeps.study import Study, agents_search_space, parse_search_space

    trials, jobs = sweeping.checked_count("trials", trials), sweeping.checked_count("jobs", jobs)
    request = sweeping.Request(agent, env, config, callback, flags, jobs)
    given, is_own_search = resolve.names_in(request.layers), bool(search)
    search = search or agents_search_space(request.factory, given)
    space = parse_search_space(search, request.flags, request.convert)
    first = request.prepare({})
    is_new_folder, out = out is None, request.choose_folder(out, jobs, [first.job])
    with run_folder.locked(out), files.following_folder(out) as followed:
        identity = batches.study_identity(first.job, space, request.arrays)
        study = Study(followed, space, _choose_metric(metric, first), first.job.run.seed, identity)
        batches.check_same_files(first.job, run_description.runs_in(out))
        running = _Trials(study, followed, request, given | set(space), is_own_search)
        left, plan = max(0, trials - study.ended), first.experiment.plan
        preflight.check_together([first] * min(jobs, left), jobs)
        count = f"{trials:,} trials" + f", {study.ended:,} done" * bool(study.ended)
        sweeping.say_start(f"Tuning {first.job.title} into {out}: {count}", out, is_new_folder)
        with StopSignals() as signals:
            whole = dataclasses.replace(plan, steps=plan.steps * max(1, left))
            hooks, jobs = pool.Hooks(running.on_row, running.on_end), min(jobs, max(1, left))
            outcome = pool.work_through(
                running.batches(trials), jobs, whole, first.job.checksums, callback, signals, hooks
            )
            running.write_best()
        out, best = files.live_location(followed), study.best()
    outcome.raise_if_stopped()
    if not best:
        wanted = "an eval_success above 0" if study.metric == "eval_success" else "a score"
        raise RunFailed(f"No trial has finished with {wanted}. {running.first_failure or ''}".strip())
    say(
        f"The best is {running.folder(best.number).name}, with {study.metric} {best.value:.4g}. "
        f"To train with its settings, add --config {shlex.quote(str(out / BEST))}"
    )
    return out / BEST
