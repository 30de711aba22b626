"""One run from start to end: check, claim the folder, launch, record."""

import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError
from repertory.core.run.experiment import Experiment
from repertory.core.storage import checkpoint
from repertory.core.storage.checkpoint import Start
from repertory.launch.records import bottleneck
from repertory.launch.datasets import dataset_files
from repertory.launch.datasets import convert as datasets
from repertory.launch.settings import fields
from repertory.launch.runs import preflight
from repertory.launch.report import report_page as report
from repertory.launch.records import run_folder
from repertory.launch.settings import overrides as settings
from repertory.launch.launchers.launchpad import connection as wire
from repertory.launch.records.display import say
from repertory.launch.supervision.signals import Interrupts
from repertory.launch.job.job import Job
from repertory.launch.records.result import Caller, Result, RunFailed
from repertory.launch.records.run_writer import Recorder

_LAUNCHERS = {"inline": "launchers.inline", "launchpad": "launchers.launchpad.program", "ray": "launchers.ray.cluster"}


def split_dataset(flags: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """The flags that a settings file could hold, and a dataset that it could not."""
    if isinstance(flags.get("dataset"), str | os.PathLike | None):
        return flags, None
    return {name: value for name, value in flags.items() if name != "dataset"}, flags["dataset"]


def check_launcher(job: Job) -> Any:
    """The launcher's module, once it is known that the job can be stored and sent."""
    launcher = importlib.import_module(f"repertory.launch.{_LAUNCHERS[str(job.run.launcher)]}")
    settings.to_toml(job.run, job.config)
    if job.run.launcher != "inline":
        job.serialise()
    if job.run.ray_address:
        launcher.ray_session.check(job.run.ray_address)
    if job.run.port and job.run.replay_host:
        wire.split(f"{job.run.replay_host}:{job.run.port}")
    elif job.run.port:
        wire.check_port(job.run.port)
    return launcher


def train(agent: Any, env: Any, out: Any, config: Any, flags: Mapping[str, Any], caller: Caller) -> Result:
    (flags, arrays), out = split_dataset(flags), run_folder.choose(out, agent, env)
    own_dataset = None if arrays is None else run_folder.OWN_DATASET
    run_folder.check_free(out, own_dataset)
    job, experiment = preflight.prepare(
        agent, env, out, [settings.as_layer(config), (flags, "")], say, arrays
    )
    check_launcher(job)
    with run_folder.locked(out):
        run_folder.check_free(out, own_dataset)  # Another run may have come and gone meanwhile.
        if arrays is not None:
            _store(arrays, job)
        try:
            return launch("Training", job, experiment, caller, lambda recorder: Start())
        except UsageError:  # From the learner, as it started. The mended command should find the folder free.
            run_folder.discard(out, own_dataset)
            raise


def _store(arrays: Any, job: Job) -> None:
    """Other processes, and a later resume, need the dataset as a file."""
    with dataset_files.opened(arrays) as columns, run_folder.writing(job.out):
        used = {
            name: each.read()
            for name, each in columns.fields.items()
            if name.partition("/")[0] in datasets.FIELDS
        }
        dataset_files.write(job.out / run_folder.OWN_DATASET, used, columns.spaces, compress=False)


def _report(out: Path) -> None:
    try:
        report.write([out], None)
    except UsageError as error:  # It can be made later, so it is no reason to fail a run.
        say(str(error))


def launch(
    verb: str, job: Job, experiment: Experiment, caller: Caller, begin: Callable[[Recorder], Start]
) -> Result:
    """Runs a job whose folder is locked."""
    launcher, run, unit = check_launcher(job), job.run, "updates" if experiment.plan.offline else "steps"
    with Interrupts() as interrupts:
        run_folder.write_description(job)
        with run_folder.writing(job.out):
            (job.out / "logs").mkdir(exist_ok=True)
            (job.out / "result.json").unlink(missing_ok=True)
            actors = f"{run.actors} x {run.envs_per_actor} envs" if run.actors else "no actors"
            actors += f", open on port {run.port}" if run.port else ""
            say(f"{verb} {job.title} for {run.steps:,} {unit} ({run.launcher}, {actors}) into {job.out}")
            recorder, status = Recorder(job, experiment, caller), "failed"
        try:
            launcher.run(job, experiment, recorder, interrupts, begin(recorder))
            if recorder.unwritten:
                raise RunFailed(f"{recorder.unwritten} The checkpoint is whole, so `resume` can write it.")
            plan, counts = experiment.plan, recorder.counts
            short = (
                plan.position(counts["env_steps"], counts["updates"]) < plan.steps and not recorder.goal_met
            )
            status = "stopped" if interrupts.received or (caller.has_had_enough and short) else "finished"
        finally:
            result = recorder.close("stopped" if interrupts.insisted else status)
            checkpoint.clear_unfinished(job.out / "checkpoints")
            if not interrupts.insisted:
                _report(job.out)
    if recorder.timed:
        say(bottleneck.advice(recorder.timed, fields.hints(job.config)))
    score = "" if result.eval_return is None else f" Evaluation return: {result.eval_return:.4g}."
    steps = f"{result.env_steps:,} steps and " if unit == "steps" else ""
    done = f"{steps}{result.updates:,} updates"
    say(f"{result.status.capitalize()} after {done}, in {result.seconds:.1f} s.{score}")
    if interrupts.received:
        raise interrupts.exception()
    if caller.error is not None:
        raise caller.error
    return result
