"""Writes a run's metrics, history, list of nodes and result, and keeps the progress display up to date."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from repertory.data.plan import Plan
from repertory.launch.records import bottleneck, metrics_file
from repertory.launch.records.callback import Caller
from repertory.launch.records.live_folder import location
from repertory.launch.records.tensorboard import EventFile
from repertory.launch.supervision.display import Display
from repertory.runtime import file_io, files
from repertory.runtime.console import say
from repertory.store import run_folder
from repertory.store.result import Result


class RunWriter:
    """Every row of metrics passes through here, on its way to disk, to the display and to the callback.

    Attributes:
        counts: the environment steps and the updates so far.
        initial_counts: the counts from which the present learner started.
        time_shares: the last row that says where the time goes.
    """

    def __init__(self, out: Path, plan: Plan, caller: Caller, live_display: bool) -> None:
        self._out, self._plan, self._caller = out, plan, caller
        self._metrics_file, self._history_file = out / metrics_file.NAME, out / "history.jsonl"
        self._history = list(files.read(self._history_file))
        # The clock of a resumed run goes on from its last row.
        seconds_before = max((row["seconds"] for row in metrics_file.rows(out)), default=0)
        self._clock_start = caller.started - seconds_before
        self._tensorboard = EventFile(out / "tensorboard")
        self._display = Display(plan, live=live_display)
        self.counts = self.initial_counts = {"env_steps": 0, "updates": 0}
        self.time_shares: Mapping[str, Any] = {}
        self._first_update_seconds: float | None = None
        self._has_warned = False

    @property
    def incarnation(self) -> str:
        """The incarnation for nodes that start now. It changes with every restart and every resume."""
        return str(len(self._history) or "")

    def list_nodes(self, nodes: Iterable[tuple[str, int, str, int]]) -> bool:
        """Writes `nodes.json`, from each node's role, index, host and process id. Says whether it could."""
        listed = [dict(zip(("role", "index", "host", "pid"), node, strict=True)) for node in nodes]
        with self.tolerating_disk_errors("nodes.json"):
            file_io.write_json(self._out / "nodes.json", listed)
            return True
        return False

    def add_to_history(self, event: str, **fields: str) -> None:
        """Records a restart or a resume."""
        self._history.append({"event": event, "seconds": self._seconds(), **self.counts, **fields})
        with self.tolerating_disk_errors("history.jsonl"):
            files.append(self._history_file, self._history[-1:])

    def write_metrics(self, fields: Mapping[str, Any]) -> None:
        """Adds a row. An evaluation's has no counts, and takes the present ones so that they never fall."""
        self.counts = {name: fields.get(name, count) for name, count in self.counts.items()}
        row = {**self.counts, "seconds": self._seconds(), **fields}
        is_learning = row["updates"] > self.initial_counts["updates"]
        if is_learning and self._first_update_seconds is None:
            self._first_update_seconds = round(time.monotonic() - self._caller.started, 3)
        if bottleneck.name(fields):
            self.time_shares = fields
        curves = {
            name: value for name, value in fields.items() if name not in ("env_steps", "eval_env_steps")
        }
        counts = (row.get(f"eval_{name}", row[name]) for name in self.counts)
        with self.tolerating_disk_errors("the metrics"):
            files.append(self._metrics_file, [row])
            self._tensorboard.add(self._plan.position(*counts), curves)
        self._display.update(row, learning=is_learning)
        self._caller.hear(row)

    def rewind(self, updates: int, env_steps: int, with_envs: bool = False) -> int:
        """Goes back to a checkpoint's counts, or to zeros. Returns the count of steps to go on from.

        Later rows move to a file of their own, so that `metrics.jsonl` describes only the learning that
        the checkpoint holds. Steps that were taken before its next update still count, unless it is
        `with_envs`, which will take those steps again.
        """
        kept, limit = 0, updates if env_steps or updates else -1
        for row in files.read(self._metrics_file):
            if metrics_file.has_counts(row):
                if row["updates"] > limit or (with_envs and row["env_steps"] > env_steps):
                    break
                env_steps = max(env_steps, int(row["env_steps"]))
            kept += 1
        with self.tolerating_disk_errors("metrics.jsonl"):
            if abandoned := list(itertools.islice(files.read(self._metrics_file), kept, None)):
                files.append(self._out / "logs/abandoned-metrics.jsonl", abandoned)
            self._tensorboard.forget_after(self._plan.position(env_steps, updates))
        files.keep_first(self._metrics_file, kept)
        self.counts = self.initial_counts = {"env_steps": env_steps, "updates": updates}
        self._display.reset_rates()
        return env_steps

    def close(
        self, status: str, rates: Mapping[str, float], eval_return: float | None, params_sha256: str | None
    ) -> Result:
        """Ends the display, and writes `result.json`."""
        self._display.close()
        with contextlib.suppress(OSError):
            self._tensorboard.close()
        rates = rates if self._first_update_seconds else {}
        result = Result(
            out=location(self._out),
            status=status,
            env_steps=self.counts["env_steps"],
            updates=self.counts["updates"],
            eval_return=eval_return,
            seconds=self._seconds(),
            first_update_seconds=self._first_update_seconds,
            steps_per_second=rates.get("steps_per_second"),
            updates_per_second=rates.get("updates_per_second"),
            restarts=sum(each.get("event") == "restart" for each in self._history),
            params_sha256=params_sha256,
        )
        with self.tolerating_disk_errors("result.json"):
            run_folder.write_result(result)
        return result

    @contextlib.contextmanager
    def tolerating_disk_errors(self, what: str) -> Iterator[None]:
        """Warns once and lets learning go on, since a full disk may have room by the next checkpoint."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                say(f"Cannot write {what} in {location(self._out)}: {error.strerror}.")
            self._has_warned = True

    def _seconds(self) -> float:
        return round(time.monotonic() - self._clock_start, 3)
