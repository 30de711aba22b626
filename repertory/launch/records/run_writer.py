"""Turns what the nodes say into the run folder and the display. Every launcher uses the same one."""

import contextlib
import dataclasses
import hashlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from repertory.core.run.experiment import Experiment
from repertory.core.storage import file_io as storage
from repertory.launch.job.job import Job
from repertory.launch.policies.saving import PolicyWriter
from repertory.launch.records import bottleneck
from repertory.launch.records import json_lines as journal
from repertory.launch.records.display import Display, say
from repertory.launch.records.result import Caller, Result
from repertory.launch.records.tensorboard import EventFile


class Recorder:
    """The only writer of the run folder, apart from the nodes' logs and the learner's checkpoints.

    Attributes:
        counts: the steps and the updates so far.
        goal_met: an evaluation has reached `stop_at_return`, and its parameters are the saved policy.
        learner_started: the learner has reported, so there is something to save.
        learner_ending: the learner has sent its last parameters.
        learner_done: the learner has saved its state too.
        timed: the last row that says where the time goes.
        unwritten: why the policy that was last sent is not on disk, if it is not.
    """

    def __init__(self, job: Job, experiment: Experiment, caller: Caller) -> None:
        self._job, self._plan = job, experiment.plan
        self.policy = PolicyWriter(job, experiment)
        self._metrics, self._history_file = job.out / "metrics.jsonl", job.out / "history.jsonl"
        self._history = list(journal.read(self._history_file))
        self._caller = caller
        self._started = caller.started - max(
            (row["seconds"] for row in journal.read(self._metrics)), default=0
        )
        self._events = EventFile(job.out / "tensorboard")
        self._display = Display(self._plan, live=not job.run.debug)
        self.counts = {"env_steps": 0, "updates": 0}
        self._rates: Mapping[str, float] = {}
        self._first_update: float | None = None
        self._scored: tuple[str, float] | None = None
        self._warned = self.goal_met = False
        self.timed: Mapping[str, Any] = {}
        self.unwritten: str | None = None
        self._begin()

    @property
    def life(self) -> str:
        """A name for nodes that start now, which no earlier node of the run has had."""
        return str(len(self._history) or "")

    @property
    def satisfied(self) -> bool:
        """Whether the run should save and end before its budget is spent."""
        return self.goal_met or self._caller.has_had_enough

    def nodes(self, nodes: Iterable[tuple[str, int, str, int]]) -> None:
        listed = [dict(zip(("role", "index", "host", "pid"), node, strict=True)) for node in nodes]
        with self._writing("nodes.json"):
            storage.write_json(self._job.out / "nodes.json", listed)

    def note(self, event: str, **fields: str) -> None:
        """Adds a restart or a resume to the run's history."""
        self._history.append({"event": event, "seconds": self._seconds(), **self.counts, **fields})
        with self._writing("history.jsonl"):
            journal.append(self._history_file, self._history[-1:])

    def rewind(self, updates: int, env_steps: int) -> int:
        """Goes back to a checkpoint's counts, or to zeros. Returns the count of steps to go on from.

        Later rows move to a file of their own, so that the metrics are those of the run that survives.
        """
        kept, limit = 0, updates if env_steps or updates else -1
        for row in itertools.takewhile(lambda row: row["updates"] <= limit, journal.read(self._metrics)):
            kept, env_steps = kept + 1, max(env_steps, row["env_steps"])
        with self._writing("metrics.jsonl"):
            if abandoned := list(itertools.islice(journal.read(self._metrics), kept, None)):
                journal.append(self._job.out / "logs/abandoned-metrics.jsonl", abandoned)
            self._events.forget_after(self._plan.position(env_steps, updates))
        journal.keep_first(self._metrics, kept)
        self.counts = {"env_steps": env_steps, "updates": updates}
        self._display.forget()
        self._begin()
        return env_steps

    def hear(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None:
        """Takes one message from a node."""
        if kind == "metrics":
            self.learner_started = True
            self.timed = fields if bottleneck.name(fields) else self.timed
            self._write(fields)
        elif kind == "notice":
            say(fields["text"])
        elif kind == "evaluation" and not self.goal_met:
            self._hear_evaluation(fields, payload)
        elif kind == "policy" and not self.goal_met:
            self.learner_ending = fields["last"]
            self._save(payload)
        elif kind == "learned":
            self.learner_done, self._rates = True, fields["rates"]
        # The learner cannot have heard of a round that an actor was still gathering at the end.
        for actor, steps in fields.get("actor_steps", {}).items():
            self._actor_steps[actor] = max(steps, self._actor_steps.get(actor, 0))

    def close(self, status: str) -> Result:
        total = self._begun["env_steps"] + sum(self._actor_steps.values())
        if self.learner_done and total > self.counts["env_steps"]:
            self._write({"env_steps": total})
        self._display.close()
        with contextlib.suppress(OSError):
            self._events.close()
        sha256, rates = self.policy.sha256, self._rates if self._first_update else {}
        result = Result(
            out=self._job.out,
            status=status,
            env_steps=self.counts["env_steps"],
            updates=self.counts["updates"],
            eval_return=self._scored[1] if self._scored and self._scored[0] == sha256 else None,
            seconds=self._seconds(),
            first_update_seconds=self._first_update,
            steps_per_second=rates.get("steps_per_second"),
            updates_per_second=rates.get("updates_per_second"),
            restarts=sum(each["event"] == "restart" for each in self._history),
            params_sha256=sha256,
        )
        stored = {name: value for name, value in dataclasses.asdict(result).items() if name != "out"}
        with self._writing("result.json"):
            storage.write_json(self._job.out / "result.json", stored)
        return result

    def _begin(self) -> None:
        self._begun = dict(self.counts)
        self._actor_steps: dict[str, int] = {}
        self.learner_started = self.learner_done = self.learner_ending = False

    def _hear_evaluation(self, fields: Mapping[str, Any], payload: bytes) -> None:
        self._write(fields)
        score, goal = fields["eval_return"], self._job.run.stop_at_return
        self._scored = hashlib.sha256(payload).hexdigest(), score
        self.goal_met = goal is not None and score >= goal
        if self.goal_met or not self.learner_ending:
            self._save(payload)
        with self._writing("the best policy"):
            self.policy.offer_best(payload, score, fields["eval_env_steps"], fields["eval_updates"])

    def _save(self, payload: bytes) -> None:
        try:
            self.policy.save(payload)
            self.unwritten = None
        except OSError as error:
            self.unwritten = f"Cannot write the policy: {error.strerror}."

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """A full disk is no reason to stop learning: there may be room again by the next checkpoint."""
        try:
            yield
        except OSError as error:
            if not self._warned:
                say(f"Cannot write {what} in {self._job.out}: {error.strerror}.")
            self._warned = True

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def _write(self, fields: Mapping[str, Any]) -> None:
        # An evaluation arrives late. Its row takes the present counts, so that they never run backwards.
        self.counts = {name: fields.get(name, count) for name, count in self.counts.items()}
        row = {**self.counts, "seconds": self._seconds(), **fields}
        if self._first_update is None and row["updates"] > self._begun["updates"]:
            self._first_update = round(time.monotonic() - self._caller.started, 3)
        curves = {name: value for name, value in fields.items() if not name.endswith("env_steps")}
        counts = (row.get(f"eval_{name}", row[name]) for name in self.counts)
        with self._writing("the metrics"):
            journal.append(self._metrics, [row])
            self._events.add(self._plan.position(*counts), curves)
        self._display.update(row, learning=row["updates"] > self._begun["updates"])
        self._caller.hear(row)
