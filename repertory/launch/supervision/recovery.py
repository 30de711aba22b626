"""Returning to a checkpoint, after a fault or for `resume`."""

from pathlib import Path
from typing import Any, NamedTuple

from repertory.core.errors import UsageError
from repertory.core.sources import Replay
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.records.live_folder import location
from repertory.launch.supervision.run_state import RunState
from repertory.runtime.console import say
from repertory.store import checkpoint, run_folder
from repertory.store.checkpoint import StartPoint


class VerifiedCheckpoint(NamedTuple):
    """A checkpoint whose files all match their checksums."""

    folder: Path
    manifest: dict[str, Any]


def latest_checkpoint(out: Path) -> VerifiedCheckpoint | None:
    """A run's newest undamaged checkpoint, or None if it has never had one."""

    def pass_over(folder: Path, damage: checkpoint.Damaged) -> None:
        say(f"The checkpoint {location(folder)} is damaged ({damage}), so it is passed over.")

    if found := checkpoint.newest_whole(out / "checkpoints", pass_over):
        return VerifiedCheckpoint(*found)
    folders = checkpoint.folders(out / "checkpoints")
    if folders or run_folder.has_had_a_checkpoint(out):
        out = location(out)
        problem = f"Every checkpoint in {out} is damaged" if folders else f"The checkpoints of {out} are gone"
        raise UsageError(
            f"{problem}, and starting again would overwrite what it has learned. "
            "Restore `checkpoints`, or train into another --out."
        )
    return None


def _restorable_items(saved: VerifiedCheckpoint, experiment: Experiment) -> int:
    """How many of the checkpoint's replay items the run can use with its present settings."""
    if not isinstance(experiment.plan.source, Replay):
        return 0
    items = checkpoint.saved_items(saved.folder)
    if items is not None and saved.manifest["item_layout"] == experiment.items.signature:
        return min(items, experiment.table.size)
    why = "was not saved" if items is None else "was saved with other settings, such as pack or n_step"
    say(f"Replay {why}, so it is refilled before learning goes on.")
    return 0


def rewind(saved: VerifiedCheckpoint | None, job: Job, experiment: Experiment, state: RunState) -> StartPoint:
    """Takes the run's records back to a checkpoint, and says where the next learner starts."""
    checkpoint.clear_unfinished(job.out / "checkpoints")
    if saved is None:
        say("There is no checkpoint yet, so the run starts from the beginning.")
        state.rewind(0, 0)
        return StartPoint()
    updates = saved.manifest["updates"]
    env_steps = state.rewind(updates, saved.manifest["env_steps"], checkpoint.has_envs(saved.manifest))
    say(f"Going on from checkpoint {saved.folder.name}, at {env_steps:,} steps and {updates:,} updates.")
    return StartPoint(str(saved.folder), env_steps, _restorable_items(saved, experiment))
