"""The learner's worker, which takes checkpoints in a thread while learning goes on, and profiles."""

import contextlib
import functools
import math
import shutil
import threading
import time
from pathlib import Path
from typing import Any

import jax

from repertory.core.errors import one_line
from repertory.core.sources import Replay
from repertory.data.datasets.sampler import DatasetSampler
from repertory.data.replay.service import Client, Unavailable
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.nodes import messages
from repertory.launch.nodes.messages import Notice, Send
from repertory.loops.compiled.seed_learner import SeedLearner
from repertory.loops.learner import Learner
from repertory.loops.ring_learner import RingLearner
from repertory.runtime.devices import Devices
from repertory.runtime.nodes import Activity, doing
from repertory.settings import settings_file
from repertory.store import checkpoint, curriculum_file, run_folder
from repertory.store.result import RunFailed

# The start of the name of the folder, beside the checkpoints, into which Reverb saves its tables.
REVERB_SCRATCH = ".partial-reverb-"
_SLOW_SAVE_SECONDS = 600.0
# The calls of the update between which the profiler traces.
_FIRST_CALL, _LAST_CALL = 3, 13


class Profiler:
    """Traces a few of the learner's updates into a folder. If the folder is None, it does nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._tracing = folder, False
        self._calls, self._updates = -1, -1

    def follow(self, updates: int) -> None:
        """Takes the learner's count of updates after each of its steps."""
        if self._folder is None or updates == self._updates:
            return
        self._calls, self._updates = self._calls + 1, updates
        if self._calls == _FIRST_CALL:
            options = jax.profiler.ProfileOptions()
            options.host_tracer_level = 3  # At lower levels, the trace does not name the CPU's operations.
            with doing(Activity.LOADING):
                jax.profiler.start_trace(self._folder, profiler_options=options)
            self._tracing = True
        elif self._calls == _LAST_CALL:
            self.stop()

    def stop(self) -> None:
        if self._tracing:
            self._tracing = False
            with doing(Activity.SAVING):
                jax.profiler.stop_trace()


def describe_run(job: Job, experiment: Experiment) -> dict[str, Any]:
    """What a checkpoint records about its run, so that a resume can tell what has changed."""
    return {
        "settings": settings_file.to_toml(job.run, job.config),
        "spaces": job.env.describe_spaces(),
        "item_layout": experiment.items.signature,
        "env_changes": "",
    }


def mention_hardware(devices: Devices, send: Send) -> None:
    if str(devices) != "1 x cpu":
        send(Notice(f"The learner runs on {devices}."))


class Checkpointing:
    """Steps a learner, and saves a checkpoint every `checkpoint_every` seconds and once more at the end."""

    def __init__(self, job: Job, experiment: Experiment, learner: Learner | SeedLearner, send: Send) -> None:
        self._learner = learner
        self._profiler = Profiler(job.out / "profile" if job.run.profile else None)
        self._job, self._send, self._description = job, send, describe_run(job, experiment)
        self._env_changes = curriculum_file.Reader(job)
        self._with_replay = job.run.checkpoint_replay and isinstance(experiment.plan.source, Replay)
        self._saved_counts = self._counts
        self._next_save_at = time.monotonic() + job.run.checkpoint_every
        self._warn_at = math.inf
        # The saving thread, and what it leaves for the learner's own thread to report.
        self._thread: threading.Thread | None = None
        self._notices: list[str] = []
        self._error: BaseException | None = None

    @property
    def finished(self) -> bool:
        return self._learner.finished

    def step(self) -> bool:
        did_work = self._learner.step()
        try:
            self._profiler.follow(self._learner.run_metrics.updates)
        except Exception as error:
            self._profiler = Profiler(None)
            self._send(Notice(f"Could not write the profile. {one_line(error)}. The run goes on."))
        if self._thread is not None and not self._thread.is_alive() and (problem := self._finish_save()):
            self._send(Notice(f"{problem} The run goes on."))
        if self._thread is not None and time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            self._send(Notice("A checkpoint has taken ten minutes so far. No other can start."))
        may_save = self._thread is None and not self.finished
        if may_save and time.monotonic() >= self._next_save_at and self._counts != self._saved_counts:
            self._start_save(self._with_replay, is_last=False)
        return did_work

    def finish(self) -> None:
        """Saves the last checkpoint, unless the learner is still restoring one and so has nothing new."""
        if self._learner.started:
            self.start_last_save()
            self.wait_for_last_save()
        self._profiler.stop()

    def start_last_save(self) -> None:
        with_replay, replay_answers = self._with_replay, self._stop_learning()
        self._rates = self._learner.run_metrics.rates_since_first_update()
        if with_replay and not replay_answers:
            self._send(Notice("Replay does not answer, so the last checkpoint is without it."))
            with_replay = False
        self._finish_save()
        self._start_save(with_replay, is_last=True)

    def wait_for_last_save(self) -> None:
        if problem := self._finish_save():
            raise RunFailed(problem)
        actor_steps = {name: event["env_steps"] for name, event in self._learner.run_metrics.actors.items()}
        self._send(messages.LearnerDone(self._rates, actor_steps))

    def close(self) -> None:
        self._wait_for_save()
        self._profiler.stop()

    @property
    def _counts(self) -> tuple[int, int]:
        return self._learner.run_metrics.env_steps, self._learner.run_metrics.updates

    def _stop_learning(self) -> bool:
        """Says whether replay still answers. It gets three tries, since one answer may just be slow."""
        for _ in range(3):
            with contextlib.suppress(Unavailable):
                if not self.finished:
                    self._learner.finish()
                break
        return self.finished

    def _start_save(self, with_replay: bool, is_last: bool) -> None:
        snapshot, params, run = self._learner.snapshot(), self._learner.payload, self._job.run
        self._saved_counts, self._next_save_at = self._counts, time.monotonic() + run.checkpoint_every

        folder = self._job.out / "checkpoints"
        about = {**self._description, "env_changes": self._env_changes()}
        write = functools.partial(checkpoint.save, folder, snapshot, about, keep=run.keep_checkpoints)

        write_replay = self._learner.replay_writer() if with_replay else None

        def save() -> None:
            try:
                try:
                    write(write_replay)
                except Exception as error:
                    if not with_replay:
                        raise
                    for leftover in folder.glob(f"{REVERB_SCRATCH}*/*"):
                        shutil.rmtree(leftover, ignore_errors=True)
                    write(None)  # The learner's state is much smaller than replay, and matters more.
                    why = getattr(error, "strerror", None) or one_line(error).rstrip(".")
                    self._notices.append(f"The checkpoint is without replay: {why}.")
                run_folder.note_checkpoint(self._job.out)
            except BaseException as error:
                self._error = error

        self._warn_at = time.monotonic() + _SLOW_SAVE_SECONDS
        self._thread = threading.Thread(target=save, name="checkpoint", daemon=True)
        self._thread.start()
        self._send(messages.PolicyToSave(params, is_last))

    @doing(Activity.SAVING)
    def _wait_for_save(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _finish_save(self) -> str | None:
        """Waits for the save under way. Returns a disk error as a message, and raises any other error."""
        self._wait_for_save()
        while self._notices:
            self._send(Notice(self._notices.pop()))
        error, self._error, self._thread = self._error, None, None
        if isinstance(error, OSError):
            self._saved_counts = -1, -1
            earlier = "The one before is whole." if checkpoint.folders(self._job.out / "checkpoints") else ""
            return f"Could not save a checkpoint: {error.strerror or error}. {earlier}".strip()
        if error is not None:
            raise error
        return None


class CheckpointingLearner(Checkpointing):
    """The learner's worker, under every launcher that has actors."""

    _learner: Learner

    def __init__(
        self,
        job: Job,
        experiment: Experiment,
        sampler: DatasetSampler | None,
        start: checkpoint.StartPoint,
        send: Send,
    ) -> None:
        learner = (RingLearner if experiment.replay_on == "device" else Learner)(
            experiment,
            lambda row: send(messages.Metrics(row)),
            start,
            sampler,
            job.run.launcher == "inline",
            curriculum_file.Reader(job),
        )
        mention_hardware(learner.devices, send)
        super().__init__(job, experiment, learner, send)

    def connect(self, client: Client) -> None:
        self._learner.connect(client)
