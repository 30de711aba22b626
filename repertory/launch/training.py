"""One run from start to end: check, claim the folder, launch, record."""

import importlib
from collections.abc import Mapping
from typing import Any

from repertory.launch import preflight, run_folder
from repertory.launch.display import say
from repertory.launch.interrupts import Interrupts
from repertory.launch.outcome import Result
from repertory.launch.recorder import Recorder

_LAUNCHERS = {"inline": "repertory.launch.inline", "launchpad": "repertory.launch.program"}


def run(agent: Any, env: Any, out: Any, config: Any, flags: Mapping[str, Any], started: float) -> Result:
    job, experiment = preflight.prepare(agent, env, out, config, flags, say)
    launcher = importlib.import_module(_LAUNCHERS[str(job.run.launcher)])
    if job.run.launcher == "launchpad":
        launcher.serialise(job)
    with Interrupts() as interrupts:
        run_folder.create(job)
        actors = f"{job.run.actors} x {job.run.envs_per_actor} envs"
        say(f"Training {job.title} for {job.run.steps:,} steps ({job.run.launcher}, {actors}) into {job.out}")
        recorder, status = Recorder(job, experiment, started), "failed"
        try:
            launcher.run(job, experiment, recorder, interrupts)
            status = "finished"
        finally:
            result = recorder.close("stopped" if interrupts.received else status)
    score = "" if result.eval_return is None else f" Evaluation return: {result.eval_return:.4g}."
    say(
        f"{result.status.capitalize()} after {result.env_steps:,} steps and {result.updates:,} updates, "
        f"in {result.seconds:.1f} s.{score}"
    )
    if interrupts.received:
        raise interrupts.exception()
    return result
