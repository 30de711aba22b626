"""One run from start to end: check it, claim its folder, launch it, and write its result and report."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from repertory.core.errors import UsageError
from repertory.data.datasets import dataset_files
from repertory.envs.evaluation import STEP_CAP
from repertory.job.job import Job
from repertory.job.resolve import OWN_DATASET
from repertory.launch.launchpad.serving import Announcer
from repertory.launch.registry import LAUNCHERS, LauncherModule
from repertory.launch.supervision.run_state import RunState
from repertory.launch.supervision.run_supervisor import Launch
from repertory.launch.supervision.signals import StopSignals, end_process
from repertory.runtime import files
from repertory.runtime.console import say
from repertory.settings import settings_file
from repertory.store import checkpoint, metrics_file, run_description, run_folder, trust
from repertory.store.callback import Caller
from repertory.store.checkpoint import StartPoint
from repertory.store.policy_files import BestScore
from repertory.store.result import Result, RunFailed
from repertory.workflows import advice, placement, preflight
from repertory.workflows.init_from import source_run, starting
from repertory.workflows.preflight import Prepared
from repertory.workflows.report import writing

_MOST_REPORTS = 16


def split_dataset(flags: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """Takes a dataset that was given as arrays, and so is no setting, out of the keywords of `train`."""
    if isinstance(flags.get("dataset"), str | os.PathLike | None):
        return flags, None
    return {name: value for name, value in flags.items() if name != "dataset"}, flags["dataset"]


def check_launch(job: Job) -> None:
    """Refuses a job whose settings cannot be stored, or that its launcher cannot run."""
    settings_file.to_toml(job.run, job.config)
    LAUNCHERS[str(job.run.launcher)].load().check(job)


class Opened(NamedTuple):
    """A job that has passed `check_launch`, and whose folder is locked.

    Attributes:
        restarted_after: the fault for which a sweep has started the run again, if it has.
    """

    verb: str
    prepared: Prepared
    find_start: Callable[[RunState], StartPoint]
    restarted_after: str = ""


def train(agent: Any, env: Any, out: Any, config: Any, flags: Mapping[str, Any], caller: Caller) -> Result:
    """Runs `repertory.train`, whose docstring gives the arguments."""
    (flags, arrays), out = split_dataset(flags), run_folder.choose(out, agent, env)
    run_folder.check_free(out, None if arrays is None else OWN_DATASET)
    layers = source_run.with_source_settings(agent, [settings_file.as_layer(config), (flags, "")], say)
    prepared = preflight.prepare(agent, env, out, layers, say, arrays, curriculum=caller.curriculum)
    check_launch(prepared.job)
    with opening(prepared, arrays) as opened:
        return launch(opened, caller)


@contextlib.contextmanager
def opening(prepared: Prepared, arrays: Any) -> Iterator[Opened]:
    """Claims the folder of a new run, for the length of a `with` block."""
    out, own_dataset = prepared.job.out, None if arrays is None else OWN_DATASET
    warm_start = starting.WarmStart(prepared, arrays) if prepared.job.run.init_from else None
    with run_folder.locked(out):
        run_folder.check_free(out, own_dataset)  # Another run may have used the folder in the meantime.
        if run_description.exists(out):
            say(f"The run in {out} ended before it had anything to keep, so this one takes its place.")
            with run_folder.writing(out):
                run_folder.discard(out, own_dataset)
        if arrays is not None:
            _store_dataset(arrays, out)
        try:
            if warm_start:
                warm_start.save()
            yield Opened("Training", prepared, warm_start.begin if warm_start else lambda state: StartPoint())
        except UsageError:  # The learner refused to start. The corrected command should find the folder free.
            if not run_folder.has_run_to_keep(out):
                run_folder.discard(out, own_dataset)
            raise


def _store_dataset(arrays: Any, out: Path) -> None:
    """Other processes, and a later resume, need the dataset as a file."""
    with dataset_files.opened(arrays) as columns, run_folder.writing(out):
        used = {name: each.read() for name, each in columns.of_steps().items()}
        dataset_files.write(out / OWN_DATASET, used, columns.spaces, compress=False)


class _Recorded:
    """A run whose records are open. It counts as failed unless `conclude` finds otherwise."""

    def __init__(self, opened: Opened, caller: Caller, signals: StopSignals, together: int) -> None:
        """`together` is the number of seeds that share its program."""
        self._opened, self._caller, self._together = opened, caller, together
        self._result: Result | None = None
        job, experiment, _ = opened.prepared
        located = dataclasses.replace(job, out=files.live_location(job.out))
        description = run_description.of_job(located)
        trust.mark_job(located, description)
        run_folder.write_description(located, description)
        with run_folder.writing(located.out):
            (job.out / "logs").mkdir(exist_ok=True)
            (job.out / "result.json").unlink(missing_ok=True)
            _say_start(opened.verb, opened.prepared)
            self._state = RunState(job, experiment, caller.follow(job), signals)

    def ready(self, announce_end: Callable[[], None], abandon: Callable[[str, bool], NoReturn]) -> Launch:
        (job, experiment, sampler), state = self._opened.prepared, self._state
        start = self._opened.find_start(state)
        if self._opened.restarted_after:
            state.writer.add_to_history("restart", node="run", cause=self._opened.restarted_after)
        return Launch(
            job=job,
            experiment=experiment,
            sampler=sampler,
            start=start,
            state=state,
            announce_end=announce_end,
            abandon=abandon,
        )

    def conclude(self, failure: RunFailed | None) -> Result | RunFailed:
        """Takes what the launcher has said of the run's end, and closes its records."""
        state, plan = self._state, self._opened.prepared.experiment.plan
        failure = state.failure or failure
        if state.policy_error and not failure:
            failure = RunFailed(f"{state.policy_error} The checkpoint is whole, so `resume` can write it.")
        if failure:
            self.close()
            return failure
        is_short = plan.position(**state.writer.counts) < plan.steps and not state.goal_met
        is_stopped = (state.signals.received and not state.goal_met) or (
            self._caller.wants_to_stop and is_short
        )
        result = self.close("stopped" if is_stopped else "finished")
        _say_end(self._opened.prepared, state, result)
        return result

    def close(self, status: str = "failed") -> Result:
        """Only the first call has any effect."""
        out, signals = self._opened.prepared.job.out, self._state.signals
        if self._result is None:
            self._result = self._state.close("stopped" if signals.repeated else status)
            checkpoint.clear_unfinished(out / "checkpoints")
            # Many seeds' reports would hold up the exit, and their sweep has one of its own.
            if not signals.repeated and self._together <= (1 if signals.received else _MOST_REPORTS):
                write_report([files.live_location(out)], None)
        return self._result


def _abandon(recorded: Sequence[_Recorded], stall: str, has_failed: bool) -> NoReturn:
    try:
        for each in recorded:
            each.conclude(RunFailed(stall) if has_failed else None)
    finally:
        say(f"repertory: {stall}. Native code cannot be interrupted, so the process ends.")
        end_process()


def launch(opened: Opened, caller: Caller) -> Result:
    """Runs one job."""
    (outcome,) = launch_together([(opened, caller)])
    if isinstance(outcome, RunFailed):
        raise outcome
    if caller.error is not None:
        raise caller.error
    return outcome


def _run(launcher: LauncherModule, launch: Launch) -> RunFailed | None:
    try:
        launcher.run(launch)
    except RunFailed as failure:
        return failure
    except UsageError as error:  # That error says that nothing was started.
        if not launch.state.learner_started:
            raise
        return RunFailed(str(error))
    return None


def launch_together(runs: Sequence[tuple[Opened, Caller]]) -> list[Result | RunFailed]:
    """Runs one job, or several seeds of a compiled one. A failure of just one of those is returned."""
    job, experiment, _ = runs[0][0].prepared
    launcher: Any = LAUNCHERS[str(job.run.launcher)].load()
    with StopSignals() as signals, contextlib.ExitStack() as stack:
        recorded = []
        for opened, caller in runs:
            prepared = opened.prepared
            out = stack.enter_context(files.following_folder(prepared.job.out))
            opened = opened._replace(
                prepared=prepared._replace(job=dataclasses.replace(prepared.job, out=out))
            )
            records = _Recorded(opened, caller, signals, len(runs))
            recorded.append(stack.enter_context(contextlib.closing(records)))
        announcer = Announcer(job, experiment, signals)
        launches = [
            each.ready(announcer.announce_end, functools.partial(_abandon, recorded)) for each in recorded
        ]
        with announcer:
            ends = launcher.run_together(launches) if len(runs) > 1 else [(0, _run(launcher, *launches))]
        # A seed is concluded as soon as it ends, so that no later signal or crash can reopen it.
        by_index = {index: recorded[index].conclude(failure) for index, failure in ends}
    outcomes = [by_index[index] for index in range(len(runs))]
    if signals.received and any(isinstance(each, Result) for each in outcomes):
        raise signals.exception()
    return outcomes


def write_report(folders: Sequence[Path], file: Path | None) -> None:
    try:
        writing.write(folders, file)
    except UsageError as error:  # A report can be written later, so this is no reason to fail the run.
        say(str(error))


def _say_start(verb: str, prepared: Prepared) -> None:
    job, run = prepared.job, prepared.job.run
    budget = f"{run.steps:,} {'updates' if prepared.experiment.plan.offline else 'steps'}"
    actors = f"{run.actors} x {run.envs_per_actor} envs" if run.actors else "no actors"
    if run.launcher == "compiled":
        actors = f"{run.envs_per_actor} envs"
    actors += ", acting in the learner" * job.run.acts_in_learner
    actors += ", replay on the device" * (run.replay_on == "device")
    actors += f", open on port {run.port}" if run.port else ""
    say(f"{verb} {job.title} for {budget} ({run.launcher}, {actors}) into {files.live_location(job.out)}")


def describe_scores(result: Result, job: Job) -> str:
    """Sentences on the last policy's return, and on the best's if that is higher. Each follows a space."""
    last, text, rows = result.eval_return, "", metrics_file.evaluations(result.out)

    def cut(score: float) -> str:
        capped = next((row.get("eval_capped") for row in reversed(rows) if row["eval_return"] == score), 0)
        episodes, cap = f"{capped} episode{'s' * (capped != 1)}", job.run.eval_max_steps or STEP_CAP
        return f", with {episodes} cut short at {cap:,} steps (see --eval-max-steps)" if capped else ""

    if last is not None:
        text = f" Evaluation return: {last:.4g}{cut(last)}."
    with contextlib.suppress(UsageError):  # The run may have no `best`.
        best = BestScore.read(result.out / "best").eval_return
        if last is None or (best > last and f"{best:.4g}" != f"{last:.4g}"):
            text += f" The policy in best/ scored {best:.4g}{cut(best)}. To use that one, add --best."
    return text


def _say_end(prepared: Prepared, state: RunState, result: Result) -> None:
    if state.writer.time_shares:
        job, settings = prepared.job, run_folder.flattened(run_folder.settings_to_store(prepared.job))
        here = placement.Machine(job.runs_at_once)
        source = prepared.experiment.plan.source
        actors = placement.useful_actors(job.run, source, job.env, here) if job.run.actors else 0
        say(advice.about(state.writer.time_shares, settings, advice.Here(here, job.env.has_images, actors)))
    steps = "" if prepared.experiment.plan.offline else f"{result.env_steps:,} steps and "
    score = describe_scores(result, prepared.job)
    done = f"{steps}{result.updates:,} updates"
    say(f"{result.status.capitalize()} after {done}, in {result.seconds:.1f} s.{score}")
