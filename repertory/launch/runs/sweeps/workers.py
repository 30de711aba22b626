"""The processes of a sweep. Each has one Batch, so that not even a crash of one run can end another."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle

from repertory.core.errors import UsageError, one_line
from repertory.launch.base import threads
from repertory.launch.records import run_folder
from repertory.launch.runs.sweeps.worker_main import Batch

# The import path comes first, since a script may have made it find Repertory itself.
_START = (
    "import gc, json, sys; gc.set_threshold(20_000); sys.path[:] = json.loads(sys.argv[1]); "
    "from repertory.launch.runs.sweeps import worker_main; worker_main.main()"
)


class Heard(NamedTuple):
    """A "row" of metrics or a "failure" from a worker, or its "exit". With no seed, it is about them all."""

    worker: "Worker"
    seed: int | None
    kind: str
    content: Any


def serialise(batch: Batch) -> bytes:
    try:
        return cloudpickle.dumps(batch)
    except Exception as error:
        raise UsageError(
            f"Each run of a sweep has a process of its own, to which the agent, the environment or the "
            f"dataset cannot be sent. {one_line(error)}. Create such objects inside the factory."
        ) from error


class Worker:
    """Starts a Batch's process, and puts what it says into `heard`. All but its "exit" needs an `answer`.

    Attributes:
        log: the file that gets its output, which is in its first run's folder.
    """

    def __init__(self, batch: Batch, heard: queue.Queue[Heard], shares_devices: bool) -> None:
        self.batch, self.log = batch, batch.folders[min(batch.folders)] / "logs/output.log"
        # By default, the first process would take most of a GPU's memory.
        sharing: Mapping[str, str] = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if shares_devices else {}
        with contextlib.ExitStack() as stack:
            with run_folder.writing(self.log.parents[1]):
                self.log.parent.mkdir(parents=True, exist_ok=True)
                output = stack.enter_context(open(self.log, "ab"))
            # In a session of its own it gets a Ctrl-C only once, through `stop`.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps([os.path.abspath(each) for each in sys.path])],
                env={**sharing, **os.environ, **threads.precision_environment()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        self._is_stopping = False
        threading.Thread(target=self._listen, args=(serialise(batch), heard), daemon=True).start()

    def answer(self, should_stop: bool) -> None:
        self._send(b"stop\n" if should_stop else b"go\n")

    def stop(self) -> None:
        """Has the runs save and end. A second signal would end them at once, so it is sent only once."""
        if not self._is_stopping:
            self._is_stopping = True
            self._process.terminate()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # It has ended, which `_listen` reports.
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _listen(self, batch: bytes, heard: queue.Queue[Heard]) -> None:
        self._send(batch)
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # It was killed in mid-line.
                    heard.put(Heard(self, *json.loads(line)))
        heard.put(Heard(self, None, "exit", self._process.wait()))
