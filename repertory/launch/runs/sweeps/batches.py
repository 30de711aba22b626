"""From the points of a grid to batches of runs, and from the folders of an earlier try to what is left."""

import json
import pickle
import random
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from repertory.core.compute import seeds
from repertory.core.envs.factory import takes_seed
from repertory.core.envs.jax_envs.libraries import JaxEnvFactory
from repertory.core.errors import UsageError
from repertory.launch.job.job import Job
from repertory.launch.job.resolve import OWN_DATASET
from repertory.launch.launchers.registry import LAUNCHERS
from repertory.launch.lookup import factories
from repertory.launch.records import run_folder
from repertory.launch.runs import stored_settings
from repertory.launch.runs.sweeps.worker_main import Batch
from repertory.launch.settings import settings_file

# A sweep that goes on may change these settings, as `resume` may. The others say what the experiment is.
_MAY_CHANGE = {"steps", "eval_every", "stop_at_return", "stall_timeout", "max_restarts", "profile", "debug"}
_MAY_CHANGE |= {"checkpoint_every", "checkpoint_replay", "keep_checkpoints"}
_MAY_CHANGE |= {"launcher", "inference", "actors", "envs_per_actor", "devices"}
_MAY_CHANGE |= {name for launcher in LAUNCHERS.values() for name in launcher.own_settings}


def _essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    has_own_dataset = str(settings.get("dataset")).endswith(OWN_DATASET)  # Its path moves with the folder.
    return {
        name: value
        for name, value in settings.items()
        if name not in _MAY_CHANGE and not (name == "dataset" and has_own_dataset)
    }


def default_folder(jobs: Sequence[Job]) -> Path:
    """A folder that the same sweep finds again, with more steps or seeds too."""
    described = [
        [
            run_folder.identity(job),
            _essential(tomlkit.parse(settings_file.to_toml(job.run, job.config)).unwrap()),
        ]
        for job in jobs
    ]
    name = run_folder.name_for(jobs[0].agent_name or jobs[0].factory, jobs[0].env_name)
    return Path(
        "runs", f"sweep-{name}-{zlib.crc32(json.dumps(described, default=str).encode()):08x}"
    ).absolute()


def check_same_experiment(job: Job) -> None:
    """Refuses a run folder from another sweep, whose results would pass for this one's."""
    if not (job.out / "run.json").exists():
        return run_folder.check_free(job.out)
    stored = run_folder.describe(job.out)
    if any(stored[name] != value for name, value in run_folder.identity(job).items()):
        raise UsageError(f"{job.out} has a run of another agent or environment. Choose another --out.")
    settings = run_folder.settings(job.out)
    if isinstance(steps := settings.get("steps"), int) and steps > (job.run.steps or 0):
        raise UsageError(
            f"{job.out} has a run of {steps:,} steps, and a sweep can only raise --steps. Choose another --out."
        )
    if changes := stored_settings.changes(_essential(settings), job):
        raise UsageError(
            f"{job.out} has a run with other settings: this sweep changes {changes}. Choose another --out."
        )


def why_seeds_differ(job: Job) -> str | None:
    """Why the seeds of a compiled job cannot share one program, if they cannot."""
    make_env: Any = job.env.make_env
    if job.run.profile:
        return "each has a profile of its own"
    if callable(make_env.source) and takes_seed(make_env.source) and "seed" not in make_env.kwargs:
        return "the environment's factory takes a seed"

    def generators() -> Any:
        return random.getstate(), pickle.dumps(np.random.get_state())

    with seeds.global_generators(job.run.seed):
        before = generators()
        factories.build_agent(job.factory, job.task, config=job.config)
        if callable(make_env.source) and not isinstance(make_env.source, JaxEnvFactory):
            make_env.source(**make_env.kwargs)
        return None if generators() == before else "a factory draws from Python's or NumPy's random numbers"


def split(batch: Batch, together: bool) -> list[Batch]:
    """One batch for all seeds, or one for each."""
    if together:
        return [batch] if batch.folders else []
    return [batch._replace(folders={seed: folder}) for seed, folder in batch.folders.items()]
