"""What the launcher's process knows about a run, from the messages of its nodes."""

import hashlib
import traceback
from collections.abc import Mapping

from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.records import metrics_file
from repertory.launch.records.callback import Caller
from repertory.launch.records.live_folder import location
from repertory.launch.records.run_writer import RunWriter
from repertory.launch.supervision.signals import StopSignals
from repertory.runtime.console import say
from repertory.store.policy_writer import PolicyWriter
from repertory.store.result import Result, RunFailed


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
        source = next(
            (row["eval_return"] for row in metrics_file.rows(self._out) if row.get("eval_env_steps") == 0),
            None,
        )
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
                f"The run folder {location(self._out)} has been deleted, or moved where the run cannot "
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
