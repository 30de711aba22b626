"""Restores the `policy` folder of a finished run, if it is missing or damaged."""

import dataclasses
import hashlib
from pathlib import Path

import jax

from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.loops import fused_update
from repertory.runtime.console import say
from repertory.store import checkpoint, policy_files, run_folder
from repertory.store.policy_writer import PolicyWriter
from repertory.store.result import Result


def ensure_policy(job: Job, experiment: Experiment, saved: Path, result: Result) -> Result:
    """Returns the run's result, corrected if the policy that it described could not be had again."""
    if policy_files.read_params_if_intact(job.out / "policy") is not None:
        return result
    # A run that ended at `stop_at_return` kept the parameters that were evaluated, which `best` has too.
    params, source = policy_files.read_params_if_intact(job.out / "best"), "best"
    if params is None or hashlib.sha256(params).hexdigest() != result.params_sha256:
        shapes = jax.eval_shape(fused_update.without_weak_types, experiment.state_shapes)
        published = jax.jit(experiment.agent.publish)(checkpoint.read_state(saved, shapes))
        params, source = experiment.params.to_bytes(published), f"checkpoint {saved.name}"
    writer = PolicyWriter(job, experiment)
    with run_folder.writing(job.out):
        writer.save(params)
        if writer.sha256 != result.params_sha256:
            result = dataclasses.replace(result, params_sha256=writer.sha256, eval_return=None)
            run_folder.write_result(result)
    say(f"The policy was missing or damaged, and has been rebuilt from {source}.")
    return result
