"""One run from start to end: check it, claim its folder, launch it, and write its result and report."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.storage import checkpoint
from repertory.core.storage.checkpoint import StartPoint
from repertory.launch.base.console import say
from repertory.launch.datasets import dataset_files
from repertory.launch.datasets.columns import FIELDS
from repertory.launch.job.job import Job
from repertory.launch.job.resolve import OWN_DATASET
from repertory.launch.launchers.registry import LAUNCHERS
from repertory.launch.multihost.serving import Announcer
from repertory.launch.records import bottleneck, run_folder
from repertory.launch.records.callback import Caller
from repertory.launch.records.result import Result, RunFailed
from repertory.launch.report import report_page
from repertory.launch.runs import preflight
from repertory.launch.runs.preflight import Prepared
from repertory.launch.settings import fields, overrides, settings_file
from repertory.launch.supervision.run_state import RunState
from repertory.launch.supervision.run_supervisor import Launch
from repertory.launch.supervision.signals import StopSignals


def split_dataset(flags: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """Takes a dataset that was given as arrays, and so is no setting, out of the keywords of `train`."""
    if isinstance(flags.get("dataset"), str | os.PathLike | None):
        return flags, None
    return {name: value for name, value in flags.items() if name != "dataset"}, flags["dataset"]


def check_launch(job: Job) -> None:
    """Refuses a job whose settings cannot be stored, or that its launcher cannot run."""
    settings_file.to_toml(job.run, job.config)
    LAUNCHERS[str(job.run.launcher)].load().check(job)


def train(agent: Any, env: Any, out: Any, config: Any, flags: Mapping[str, Any], caller: Caller) -> Result:
    """Runs `repertory.train`, whose docstring gives the arguments."""
    (flags, arrays), out = split_dataset(flags), run_folder.choose(out, agent, env)
    own_dataset = None if arrays is None else OWN_DATASET
    run_folder.check_free(out, own_dataset)
    prepared = preflight.prepare(agent, env, out, [overrides.as_layer(config), (flags, "")], say, arrays)
    check_launch(prepared.job)
    with run_folder.locked(out):
        run_folder.check_free(out, own_dataset)  # Another run may have used the folder in the meantime.
        if arrays is not None:
            _store_dataset(arrays, out)
        try:
            return launch("Training", prepared, caller, lambda state: StartPoint())
        except UsageError:  # The learner refused to start. The corrected command should find the folder free.
            run_folder.discard(out, own_dataset)
            raise


def _store_dataset(arrays: Any, out: Path) -> None:
    """Other processes, and a later resume, need the dataset as a file."""
    with dataset_files.opened(arrays) as columns, run_folder.writing(out):
        used = {name: each.read() for name, each in columns.under(*FIELDS).items()}
        dataset_files.write(out / OWN_DATASET, used, columns.spaces, compress=False)


def launch(
    verb: str, prepared: Prepared, caller: Caller, find_start: Callable[[RunState], StartPoint]
) -> Result:
    """Runs a job that has passed `check_launch`, and whose folder is locked."""
    job, experiment, _ = prepared
    with StopSignals() as signals:
        run_folder.write_description(job)
        with run_folder.writing(job.out):
            (job.out / "logs").mkdir(exist_ok=True)
            (job.out / "result.json").unlink(missing_ok=True)
            _say_start(verb, prepared)
            state, status = RunState(job, experiment, caller, signals), "failed"
        try:
            _run(prepared, state, find_start(state))
            is_short = (
                experiment.plan.position(**state.writer.counts) < experiment.plan.steps and not state.goal_met
            )
            status = "stopped" if signals.received or (caller.wants_to_stop and is_short) else "finished"
        finally:
            result = state.close("stopped" if signals.repeated else status)
            checkpoint.clear_unfinished(job.out / "checkpoints")
            if not signals.repeated:
                _write_report(job.out)
    _say_end(prepared, state, result)
    if signals.received:
        raise signals.exception()
    if caller.error is not None:
        raise caller.error
    return result


def _run(prepared: Prepared, state: RunState, start: StartPoint) -> None:
    job, experiment, sampler = prepared
    with Announcer(job, experiment, state.signals) as announcer:
        LAUNCHERS[str(job.run.launcher)].load().run(
            Launch(
                job=job,
                experiment=experiment,
                sampler=sampler,
                start=start,
                state=state,
                announce_end=announcer.announce_end,
            )
        )
    if state.policy_error:
        raise RunFailed(f"{state.policy_error} The checkpoint is whole, so `resume` can write it.")


def _write_report(out: Path) -> None:
    try:
        report_page.write([out], None)
    except UsageError as error:  # A report can be written later, so this is no reason to fail the run.
        say(str(error))


def _say_start(verb: str, prepared: Prepared) -> None:
    job, run = prepared.job, prepared.job.run
    budget = f"{run.steps:,} {'updates' if prepared.experiment.plan.offline else 'steps'}"
    actors = f"{run.actors} x {run.envs_per_actor} envs" if run.actors else "no actors"
    actors += ", acting in the learner" * job.acts_in_learner
    actors += f", open on port {run.port}" if run.port else ""
    say(f"{verb} {job.title} for {budget} ({run.launcher}, {actors}) into {job.out}")
    if run.launcher == "launchpad" and not run.port:
        say(
            "Reverb listens on every network interface, with no authentication. "
            "To avoid that, use --launcher processes, or a firewall."
        )


def _say_end(prepared: Prepared, state: RunState, result: Result) -> None:
    if state.writer.time_shares:
        say(bottleneck.advice(state.writer.time_shares, fields.hints(prepared.job.config)))
    steps = "" if prepared.experiment.plan.offline else f"{result.env_steps:,} steps and "
    score = "" if result.eval_return is None else f" Evaluation return: {result.eval_return:.4g}."
    done = f"{steps}{result.updates:,} updates"
    say(f"{result.status.capitalize()} after {done}, in {result.seconds:.1f} s.{score}")
