"""Takes the learner's checkpoints. A thread writes them while learning goes on."""

import contextlib
import functools
import math
import shutil
import threading
import time
from collections.abc import Mapping
from typing import Any, Protocol

from repertory.core.loops.learner import Learner
from repertory.core.replay.service import Client, Unavailable
from repertory.core.run.experiment import Experiment
from repertory.core.sources import Replay
from repertory.core.storage import checkpoint
from repertory.launch.datasets.dataset_files import describe_spaces
from repertory.launch.job.job import Job, load_windows
from repertory.launch.nodes.profiler import Profiler
from repertory.launch.records.result import RunFailed
from repertory.launch.settings import overrides as settings

REVERB_SCRATCH = ".partial-reverb-"
_SLOW_SAVE_SECONDS = 600.0


class Tell(Protocol):
    """Sends a message to the run's Recorder."""

    def __call__(self, kind: str, fields: Mapping[str, Any], payload: bytes = b"") -> None: ...


def identity(job: Job, experiment: Experiment) -> dict[str, Any]:
    """What a checkpoint says of its run, so that a resume can tell what has changed."""
    return {
        "settings": settings.to_toml(job.run, job.config),
        "spaces": describe_spaces(job.env.observation_space, job.env.action_space, job.env.masked),
        "item_layout": experiment.items.signature,
    }


class SavingLearner:
    """A Learner, and its checkpoints."""

    def __init__(self, job: Job, experiment: Experiment, start: checkpoint.Start, tell: Tell) -> None:
        if job.run.dataset is not None and experiment.windows is None:
            experiment.windows = load_windows(experiment.agent, job.env, job.run, job.run.dataset)
        self._learner = Learner(
            experiment, lambda row: tell("metrics", row), start, job.run.launcher == "inline"
        )
        if self._learner.hardware != "1 x cpu":
            tell("notice", {"text": f"The learner runs on {self._learner.hardware}."})
        self._profiler = Profiler(job.out / "profile" if job.run.profile else None)
        self._job, self._tell, self._identity = job, tell, identity(job, experiment)
        self._with_replay = job.run.checkpoint_replay and isinstance(experiment.plan.source, Replay)
        self._saved = self._counts
        self._due = time.monotonic() + job.run.checkpoint_every
        self._thread: threading.Thread | None = None
        self._overdue = math.inf
        self._notices: list[str] = []
        self._error: BaseException | None = None

    @property
    def finished(self) -> bool:
        return self._learner.finished

    def join(self, client: Client) -> None:
        self._client = client
        self._learner.join(client)

    def step(self) -> bool:
        moved = self._learner.step()
        self._profiler.follow(self._learner.tally.updates)
        if self._thread is not None and not self._thread.is_alive() and (problem := self._collect()):
            self._tell("notice", {"text": f"{problem} The run goes on."})
        if self._thread is not None and time.monotonic() > self._overdue:
            self._overdue = math.inf
            self._tell("notice", {"text": "A checkpoint has taken ten minutes so far. No other can start."})
        idle = self._thread is None and not self.finished
        if idle and time.monotonic() >= self._due and self._counts != self._saved:
            self._start_saving(self._with_replay, last=False)
        return moved

    def end(self) -> None:
        """Saves for the last time. A learner that is still restoring has nothing new."""
        learner, with_replay = self._learner, self._with_replay
        self._profiler.stop()
        if not learner.started:
            return
        if not self._wind_up() and with_replay:
            self._tell("notice", {"text": "Replay does not answer, so the last checkpoint is without it."})
            with_replay = False
        self._collect()
        self._start_saving(with_replay, last=True)
        if problem := self._collect():
            raise RunFailed(problem)
        actor_steps = {name: event["env_steps"] for name, event in learner.tally.actors.items()}
        self._tell("learned", {"rates": self._rates, "actor_steps": actor_steps})

    def close(self) -> None:
        self._profiler.stop()
        self._await_save()

    def _await_save(self) -> None:
        if self._thread is not None:
            self._thread.join()

    @property
    def _counts(self) -> tuple[int, int]:
        return self._learner.tally.env_steps, self._learner.tally.updates

    def _wind_up(self) -> bool:
        """Ends learning, and says whether replay is still there. One slow answer must not lose it."""
        for _ in range(3):
            with contextlib.suppress(Unavailable):
                if not self.finished:
                    self._learner.finish()
                break
        self._rates = self._learner.tally.warm_rates()
        return self.finished

    def _start_saving(self, with_replay: bool, last: bool) -> None:
        snapshot, run = self._learner.snapshot(), self._job.run
        self._tell("policy", {"last": last}, self._learner.payload)
        self._saved, self._due = self._counts, time.monotonic() + run.checkpoint_every

        folder = self._job.out / "checkpoints"
        write = functools.partial(
            checkpoint.save, folder, snapshot, self._identity, keep=run.keep_checkpoints
        )

        def save() -> None:
            try:
                try:
                    write(self._client.save if with_replay else None)
                except OSError as error:
                    if not with_replay:
                        raise
                    for remains in folder.glob(f"{REVERB_SCRATCH}*/*"):
                        shutil.rmtree(remains, ignore_errors=True)
                    write(None)  # The learner's state is small beside replay, and matters more.
                    self._notices.append(f"The checkpoint is without replay: {error.strerror or error}.")
            except BaseException as error:
                self._error = error

        self._overdue = time.monotonic() + _SLOW_SAVE_SECONDS
        self._thread = threading.Thread(target=save, name="checkpoint", daemon=True)
        self._thread.start()

    def _collect(self) -> str | None:
        """Waits for the save under way. Returns what the disk had against it, and raises anything else."""
        self._await_save()
        while self._notices:
            self._tell("notice", {"text": self._notices.pop()})
        error, self._error, self._thread = self._error, None, None
        if isinstance(error, OSError):
            self._saved = -1, -1
            earlier = "The one before is whole." if checkpoint.folders(self._job.out / "checkpoints") else ""
            return f"Could not save a checkpoint: {error.strerror or error}. {earlier}".strip()
        if error is not None:
            raise error
        return None
