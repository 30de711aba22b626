"""Turns what the nodes say into the run folder and the display. Every launcher uses the same one."""

import dataclasses
import hashlib
import json
import socket
import time
from collections.abc import Iterable, Mapping
from typing import Any

from repertory.core import storage
from repertory.core.experiment import Experiment
from repertory.launch.display import Display
from repertory.launch.events import EventFile
from repertory.launch.job import Job
from repertory.launch.outcome import Result
from repertory.launch.policy_writer import PolicyWriter


class Recorder:
    """The only writer of the run folder, apart from the nodes' logs and the learner's checkpoints.

    Attributes:
        goal_met: an evaluation has reached `stop_at_return`, and its parameters are the saved policy.
        learner_started: the learner has reported, so there is something to save.
        learner_done: the learner has saved its state and sent its last parameters.
    """

    def __init__(self, job: Job, experiment: Experiment, started: float) -> None:
        self._job, self._started = job, started
        self._policy = PolicyWriter(job, experiment)
        self._metrics = open(job.out / "metrics.jsonl", "a", buffering=1)  # noqa: SIM115 (see close)
        self._events = EventFile(job.out / "tensorboard")
        self._display = Display(job.run.steps, live=not job.run.debug)
        self._counts = {"env_steps": 0, "updates": 0}
        self._actor_steps: dict[str, int] = {}
        self._rates: Mapping[str, float] = {}
        self._first_update: float | None = None
        self._scored: tuple[str, float] | None = None
        self.goal_met = self.learner_started = self.learner_done = False

    def nodes(self, nodes: Iterable[tuple[str, int, int]]) -> None:
        """Lists each node's role, index and process."""
        host = socket.gethostname()
        listed = [{"role": role, "index": index, "host": host, "pid": pid} for role, index, pid in nodes]
        storage.write_json(self._job.out / "nodes.json", listed)

    def hear(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None:
        """Takes one message from a node."""
        if kind == "metrics":
            self.learner_started = True
            self._write(fields)
        elif kind == "evaluation" and not self.goal_met:
            self._write(fields)
            self._scored = hashlib.sha256(payload).hexdigest(), fields["eval_return"]
            goal = self._job.run.stop_at_return
            self.goal_met = goal is not None and fields["eval_return"] >= goal
            if self.goal_met or not self.learner_done:
                self._policy.save(payload)
        elif kind == "learned":
            self.learner_done, self._rates = True, fields["rates"]
            if not self.goal_met:
                self._policy.save(payload)
        # The learner cannot have heard of a round that an actor was still gathering at the end.
        for actor, steps in fields.get("actor_steps", {}).items():
            self._actor_steps[actor] = max(steps, self._actor_steps.get(actor, 0))

    def close(self, status: str) -> Result:
        try:
            if (total := sum(self._actor_steps.values())) > self._counts["env_steps"]:
                self._write({"env_steps": total})
        finally:
            self._display.close()
            self._events.close()
            self._metrics.close()
        sha256, rates = self._policy.sha256, self._rates if self._counts["updates"] else {}
        result = Result(
            out=self._job.out,
            status=status,
            env_steps=self._counts["env_steps"],
            updates=self._counts["updates"],
            eval_return=self._scored[1] if self._scored and self._scored[0] == sha256 else None,
            seconds=self._seconds(),
            first_update_seconds=self._first_update,
            steps_per_second=rates.get("steps_per_second"),
            updates_per_second=rates.get("updates_per_second"),
            restarts=0,
            params_sha256=sha256,
        )
        stored = {name: value for name, value in dataclasses.asdict(result).items() if name != "out"}
        storage.write_json(self._job.out / "result.json", stored)
        return result

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def _write(self, fields: Mapping[str, Any]) -> None:
        # An evaluation arrives late. Its row takes the present counts, so that they never run backwards.
        self._counts = {name: fields.get(name, count) for name, count in self._counts.items()}
        row = {**self._counts, "seconds": self._seconds(), **fields}
        if self._first_update is None and row["updates"]:
            self._first_update = row["seconds"]
        self._metrics.write(json.dumps(row) + "\n")
        curves = {name: value for name, value in fields.items() if not name.endswith("env_steps")}
        self._events.add(row.get("eval_env_steps", row["env_steps"]), curves)
        self._display.update(row)
