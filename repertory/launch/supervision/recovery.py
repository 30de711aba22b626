"""Going on after a fault: which checkpoint to return to, and when to give up."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from repertory.core.errors import UsageError
from repertory.core.run.experiment import Experiment, Node
from repertory.core.sources import Replay
from repertory.core.storage import checkpoint
from repertory.core.storage.checkpoint import Start
from repertory.launch.job.job import Job
from repertory.launch.records.display import say
from repertory.launch.records.result import RunFailed
from repertory.launch.records.run_writer import Recorder

_HEALTHY_SECONDS = 600.0


class Saved(NamedTuple):
    """A checkpoint that has passed its checksums."""

    folder: Path
    manifest: dict[str, Any]


def latest(out: Path) -> Saved | None:
    """The newest whole checkpoint, or None if there never was one."""
    folders = checkpoint.folders(out / "checkpoints")
    for folder in reversed(folders):
        try:
            return Saved(folder, checkpoint.verify(folder))
        except checkpoint.Damaged as damage:
            say(f"The checkpoint {folder} is damaged ({damage}), so it is passed over.")
    if folders:
        raise UsageError(f"Every checkpoint in {out} is damaged. To start over, move `checkpoints` away.")
    return None


def _items(saved: Saved, experiment: Experiment) -> int:
    if not isinstance(experiment.plan.source, Replay):
        return 0
    items = checkpoint.saved_items(saved.folder)
    if items is not None and saved.manifest["item_layout"] == experiment.items.signature:
        return min(items, experiment.table.size)
    why = "was not saved" if items is None else "was saved with other settings, such as pack or n_step"
    say(f"Replay {why}, so it is refilled before learning goes on.")
    return 0


def rewind(saved: Saved | None, job: Job, experiment: Experiment, recorder: Recorder) -> Start:
    """Takes the run's records back to a checkpoint, and says where the next learner starts."""
    checkpoint.clear_unfinished(job.out / "checkpoints")
    if saved is None:
        say("There is no checkpoint yet, so the run starts from the beginning.")
        recorder.rewind(0, 0)
        return Start()
    updates = saved.manifest["updates"]
    env_steps = recorder.rewind(updates, saved.manifest["env_steps"])
    say(f"Going on from checkpoint {saved.folder.name}, at {env_steps:,} steps and {updates:,} updates.")
    return Start(str(saved.folder), env_steps, _items(saved, experiment))


class Restarts:
    """Allows each node `max_restarts` in a row. Ten minutes of health, and a checkpoint, clear its record."""

    def __init__(self, job: Job, recorder: Recorder | None) -> None:
        """A host that has joined a run has neither its recorder nor its checkpoints."""
        self._job, self._recorder = job, recorder
        self._faults: dict[str, list[str]] = {}
        self._last: dict[str, tuple[float, list[Path]]] = {}

    def allow(self, node: Node, fault: str, stalled: float) -> None:
        """Reports a restart, or raises RunFailed with the first fault of the row."""
        now, saved = time.monotonic(), checkpoint.folders(self._job.out / "checkpoints")
        then, saved_then = self._last.get(node.name, (now, saved))
        if now - then - stalled > _HEALTHY_SECONDS and (saved != saved_then or self._recorder is None):
            del self._faults[node.name]
        self._last[node.name] = now, saved
        faults, most = self._faults.setdefault(node.name, []), self._job.run.max_restarts
        faults.append(f"{node.name} {fault}")
        if len(faults) > most:
            again = (
                f"\n{node.name} failed {len(faults)} times in a row (see --max-restarts). That was the first."
            )
            raise RunFailed(faults[0] + again * (most > 0))
        lines = faults[-1].splitlines()
        summary = lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1].strip()}"
        say(f"{summary}\nRestarting {node.name} ({len(faults)} of {most}). See {log_file(self._job, node)}")
        if self._recorder is not None:
            self._recorder.note("restart", node=node.name, cause=faults[-1])


def log_file(job: Job, node: Node) -> Path:
    return job.out / "logs" / f"{node.role}-{node.number}.log"
