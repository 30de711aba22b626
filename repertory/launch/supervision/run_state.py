"""What the launcher knows about a run from its nodes' messages, and what it writes to the run folder."""

import contextlib
import hashlib
import itertools
import socket
import struct
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from repertory.data.plan import Plan
from repertory.job import agent_lookup
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.supervision import display
from repertory.launch.supervision.display import Display
from repertory.launch.supervision.signals import StopSignals
from repertory.runtime import file_io
from repertory.runtime.console import say
from repertory.runtime.files import live_location
from repertory.store import metrics_file, run_folder
from repertory.store.callback import Caller
from repertory.store.checkpoint import Manifest
from repertory.store.policy_writer import PolicyWriter
from repertory.store.result import Result, RunFailed, write_result


class EventFile:
    """Writes records directly: tensorboardX's writers add a thread, or wait for the disk at every flush."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = open(folder / name, "wb")  # noqa: SIM115 (`close` closes it)
        self._write(file_version="brain.Event:2")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def forget_after(self, step: int) -> None:
        """Makes TensorBoard hide the points after `step`, which a return to a checkpoint has undone."""
        for _ in range(2):  # TensorBoard takes a run's first START for its beginning, and hides nothing then.
            self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        for part in (struct.pack("<Q", len(event)), event):
            self._file.write(part + struct.pack("<I", masked_crc32c(part)))
        self._file.flush()


def _is_after(row: Mapping[str, Any], updates: int, env_steps: int, with_envs: bool) -> bool:
    """Whether a row is later than a checkpoint with these counts. All rows are later than the beginning."""
    is_beginning = not (updates or env_steps)
    return is_beginning or row["updates"] > updates or (with_envs and row["env_steps"] > env_steps)


class RunWriter:
    """Every row of metrics passes through here, on its way to disk, to the display and to the callback.

    Attributes:
        counts: the environment steps and the updates so far.
        initial_counts: the counts from which the present learner started.
        time_shares: the last row that says where the time goes.
    """

    def __init__(self, out: Path, plan: Plan, caller: Caller, live_display: bool) -> None:
        self._out, self._plan, self._caller = out, plan, caller
        self._metrics_file, self._history_file = out / metrics_file.NAME, out / metrics_file.HISTORY
        self._history = list(file_io.read_json_lines(self._history_file))
        # The clock of a resumed run goes on from its last row.
        earlier = itertools.chain(metrics_file.rows(out), filter(metrics_file.has_counts, self._history))
        seconds_before = max((row["seconds"] for row in earlier), default=0)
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
        with self.tolerating_disk_errors("nodes.json"):
            run_folder.write_nodes(self._out, nodes)
            return True
        return False

    def add_to_history(self, event: str, **fields: str | bool) -> None:
        """Records a restart or a resume."""
        self._history.append({"event": event, "seconds": self._seconds(), **self.counts, **fields})
        with self.tolerating_disk_errors("history.jsonl"):
            file_io.append_json_lines(self._history_file, self._history[-1:])

    def write_metrics(self, fields: Mapping[str, Any]) -> None:
        """Adds a row. An evaluation's has no counts, and takes the present ones so that they never fall."""
        self.counts = {name: fields.get(name, count) for name, count in self.counts.items()}
        row = {**self.counts, "seconds": self._seconds(), **fields}
        is_learning = row["updates"] > self.initial_counts["updates"]
        if is_learning and self._first_update_seconds is None:
            self._first_update_seconds = round(time.monotonic() - self._caller.started, 3)
        if display.bottleneck(fields):
            self.time_shares = fields
        curves = {
            name: value for name, value in fields.items() if name not in ("env_steps", "eval_env_steps")
        }
        counts = (row.get(f"eval_{name}", row[name]) for name in self.counts)
        with self.tolerating_disk_errors("the metrics"):
            file_io.append_json_lines(self._metrics_file, [row])
            self._tensorboard.add(self._plan.position(*counts), curves)
        self._display.update(row, learning=is_learning)
        self._caller.hear(row)

    def has_rows_after(self, saved: Manifest) -> bool:
        """Whether a return to that checkpoint would abandon any rows of metrics."""
        counts = saved.updates, saved.env_steps, saved.has_envs
        return any(_is_after(row, *counts) for row in metrics_file.rows(self._out))

    def rewind(self, updates: int, env_steps: int, with_envs: bool = False) -> int:
        """Goes back to a checkpoint's counts, or to zeros. Returns the count of steps to go on from.

        Later rows move to a file of their own, so that `metrics.jsonl` describes only the learning that
        the checkpoint holds. Steps that were taken before its next update still count, unless it is
        `with_envs`, which will take those steps again.
        """
        kept, counts = 0, (updates, env_steps, with_envs)
        for row in file_io.read_json_lines(self._metrics_file):
            if metrics_file.has_counts(row):
                if _is_after(row, *counts):
                    break
                env_steps = max(env_steps, int(row["env_steps"]))
            kept += 1
        with self.tolerating_disk_errors("metrics.jsonl"):
            if abandoned := list(itertools.islice(file_io.read_json_lines(self._metrics_file), kept, None)):
                file_io.append_json_lines(self._out / "logs/abandoned-metrics.jsonl", abandoned)
            self._tensorboard.forget_after(self._plan.position(env_steps, updates))
        file_io.keep_first_lines(self._metrics_file, kept)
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
            out=live_location(self._out),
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
            write_result(result)
        return result

    @contextlib.contextmanager
    def tolerating_disk_errors(self, what: str) -> Iterator[None]:
        """Warns once and lets learning go on, since a full disk may have room by the next checkpoint."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                say(f"Cannot write {what} in {live_location(self._out)}: {error.strerror}.")
            self._has_warned = True

    def _seconds(self) -> float:
        return round(time.monotonic() - self._clock_start, 3)


class RunState:
    """Takes each message to the run folder, and tracks how near the run is to its end.

    Attributes:
        goal_met: an evaluation has reached `stop_at_return`, and its parameters are the saved policy.
        learner_started: the learner has reported, so it has something to save.
        learner_ending: the learner has sent its last parameters.
        learner_done: the learner has saved its last checkpoint too.
        policy_error: why the latest policy could not be written, if it could not.
        failure: why the run can no longer be recorded. It is to be raised once the learner has saved.
    """

    def __init__(self, job: Job, experiment: Experiment, caller: Caller, signals: StopSignals) -> None:
        self._goal, self._caller, self.signals = job.run.stop_at_return, caller, signals
        self.policy_writer = PolicyWriter(job, experiment)
        self.writer = RunWriter(job.out, experiment.plan, caller, live_display=not job.run.debug)
        self._out, self._is_fine_tuning, self.goal_met = job.out, job.has_trust_region, False
        self._is_users_own = not agent_lookup.is_built_in(job.agent_name)
        self.policy_error: str | None = None
        self.failure: RunFailed | None = None
        self._rates: Mapping[str, float] = {}
        self._latest_score: dict[str | None, float] = {}  # By the SHA-256 of the parameters that earned it.
        self._expect_new_learner()

    @property
    def stop_requested(self) -> bool:
        """Whether a signal, the goal, the callback or a failure says that the run should save and end now."""
        return bool(self.signals.received or self.goal_met or self._caller.wants_to_stop or self.failure)

    def hear(self, message: messages.Message) -> None:
        """Takes a message about the run. It raises no error, which would keep the learner from saving."""
        try:
            self._hear(message)
        except Exception as error:
            if self.failure is None:
                self.failure = RunFailed(f"Could not record the run:\n{traceback.format_exc().rstrip()}")
                self.failure.__cause__ = error

    def _hear(self, message: messages.Message) -> None:
        match message:
            case messages.Metrics(row):
                self.learner_started = True
                self._check_folder()
                self.writer.write_metrics(row)
                if self._is_users_own and row.get("updates"):
                    self.policy_writer.prepare()  # If their code cannot be exported, they should hear early.
            case messages.Notice(text):
                say(text)
            case messages.Evaluation() if not self.goal_met:
                self._hear_evaluation(message)
            case messages.PolicyToSave(params, is_last) if not self.goal_met:
                self.learner_ending = is_last
                self._save_policy(params)
            case messages.ActorDone(actor_steps):
                self._count(actor_steps)
            case messages.LearnerDone(rates, actor_steps):
                self.learner_done, self._rates = True, rates
                self._count(actor_steps)

    def rewind(self, updates: int, env_steps: int, with_envs: bool = False) -> int:
        """Goes back to a checkpoint's counts. Returns the count of steps to go on from."""
        self._expect_new_learner()
        return self.writer.rewind(updates, env_steps, with_envs)

    def close(self, status: str) -> Result:
        """Writes the run's last records."""
        # An actor may have finished one more rollout after the learner's last row.
        total = self.writer.initial_counts["env_steps"] + sum(self._actor_steps.values())
        if self.learner_done and total > self.writer.counts["env_steps"]:
            self.writer.write_metrics({"env_steps": total})
        if self._is_fine_tuning and not self.goal_met:
            with self.writer.tolerating_disk_errors("the policy"):
                self._keep_no_worse_than_source()
        sha256 = self.policy_writer.sha256
        return self.writer.close(status, self._rates, self._latest_score.get(sha256), sha256)

    def _keep_no_worse_than_source(self) -> None:
        """A run may end on a policy that its trust region would have rejected. That one is not kept."""
        last = self._latest_score.get(self.policy_writer.sha256)
        rows = metrics_file.evaluations(self._out)
        source = next((row["eval_return"] for row in rows if row.get("eval_env_steps") == 0), None)
        is_worse = last is not None and source is not None and last < source
        if is_worse and (best := self.policy_writer.fall_back_to_best()) is not None:
            self._latest_score = {self.policy_writer.sha256: best}
            say(
                f"The last policy scored {last:.4g}, below the source's {source:.4g}. "
                "The run keeps its best one."
            )

    def _check_folder(self) -> None:
        if self.failure is None and not self._out.joinpath("run.json").exists():
            self.failure = RunFailed(
                f"The run folder {live_location(self._out)} has been deleted, or moved where the run cannot "
                "follow it, such as to another disk. Nothing more could be saved, so the run has ended."
            )

    def _expect_new_learner(self) -> None:
        self._actor_steps: dict[str, int] = {}
        self.learner_started = self.learner_ending = self.learner_done = False

    def _count(self, actor_steps: Mapping[str, int]) -> None:
        for actor, steps in actor_steps.items():
            self._actor_steps[actor] = max(steps, self._actor_steps.get(actor, 0))

    def _hear_evaluation(self, evaluation: messages.Evaluation) -> None:
        row, params = evaluation.row, evaluation.params
        self.writer.write_metrics(row)
        score = row["eval_return"]
        self._latest_score = {hashlib.sha256(params).hexdigest(): score}
        self.goal_met = self._goal is not None and score >= self._goal
        if self.goal_met or not self.learner_ending:
            self._save_policy(params)
        with self.writer.tolerating_disk_errors("the best policy"):
            self.policy_writer.offer_best(params, score, row["eval_env_steps"], row["eval_updates"])

    def _save_policy(self, params: bytes) -> None:
        try:
            self.policy_writer.save(params)
            self.policy_error = None
        except OSError as error:
            self.policy_error = f"Cannot write the policy: {error.strerror}."
