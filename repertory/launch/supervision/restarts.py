"""How often a node may be restarted before the run gives up."""

import time
from pathlib import Path

from repertory.core.run.node import Node
from repertory.job.job import Job
from repertory.launch.records.live_folder import location
from repertory.launch.records.run_writer import RunWriter
from repertory.runtime.console import say
from repertory.store import checkpoint
from repertory.store.result import RunFailed

_HEALTHY_SECONDS = 600.0


class Restarts:
    """Allows each node `max_restarts` restarts in a row.

    A node's count starts again once it has run well for ten minutes, and a checkpoint has been saved since
    its last fault. A joined host has no run folder, so there the time alone counts.
    """

    def __init__(self, job: Job, writer: RunWriter | None) -> None:
        self._job, self._writer = job, writer
        self._faults: dict[str, list[str]] = {}
        self._at_last_fault: dict[str, tuple[float, list[Path]]] = {}

    def allow(self, node: Node, fault: str, stalled_seconds: float, log: Path | None = None) -> None:
        """Reports a restart, or raises RunFailed with the first fault, which is the likeliest cause."""
        now, checkpoints = time.monotonic(), checkpoint.folders(self._job.out / "checkpoints")
        then, checkpoints_then = self._at_last_fault.get(node.name, (now, checkpoints))
        has_progressed = checkpoints != checkpoints_then or not (self._job.out / "run.json").exists()
        if now - then - stalled_seconds > _HEALTHY_SECONDS and has_progressed:
            del self._faults[node.name]
        self._at_last_fault[node.name] = now, checkpoints
        faults, limit = self._faults.setdefault(node.name, []), self._job.run.max_restarts
        faults.append(f"{node.name} {fault}")
        if len(faults) > limit:
            count = f"{node.name} failed {len(faults)} times in a row (see --max-restarts)."
            raise RunFailed(f"{faults[0]}\n{count} The fault above was the first." if limit else faults[0])
        lines = faults[-1].splitlines()
        summary = lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1].strip()}"
        log = location(log or self._job.log_file(node))
        say(f"{summary}\nRestarting {node.name} ({len(faults)} of {limit}). See {log}")
        if self._writer is not None:
            self._writer.add_to_history("restart", node=node.name, cause=faults[-1])
