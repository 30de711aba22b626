"""Heartbeats: telling a node that is stuck from one that is slow, compiling, saving or waiting its turn."""

import sys
import threading
import traceback
from typing import Any

BEAT_SECONDS = 0.25
WORKING, IDLE, STUCK, CALLING = "working", "idle", "stuck", "waiting for replay"
COMPILING, LOADING, SAVING = "compiling", "loading", "saving"
_LONGEST_EXCUSE = 600.0
_PLACES = {
    COMPILING: (
        "<frozen importlib",
        "repertory/core/compute/background_compile.py",
        "jax/_src/compiler.py",
        "jax/_src/interpreters/partial_eval.py",
        "jax/_src/interpreters/mlir.py",
    ),
    LOADING: (
        "repertory/core/storage/saved_replay.py",
        "repertory/launch/datasets/convert.py",
        "repertory/core/run/dataset_sampler.py",
        "repertory/launch/nodes/profiler.py",
    ),
    CALLING: ("repertory/core/replay/reverb_service.py", "repertory/launch/launchers/ray/replay_access.py"),
}


class Pulse:
    """Counts a thread's turns, for another thread to read. A step of an environment is a turn too."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._turns = self._work = 0
        self._seen = 0, 0
        self.worker: Any = None

    def turn(self, worked: bool) -> None:
        self._turns, self._work = self._turns + 1, self._work + worked

    def read(self) -> str:
        """What the thread has been doing since the reading before."""
        envs = getattr(self.worker, "envs", None)
        before, self._seen = self._seen, (self._turns, self._work + (0 if envs is None else envs.steps))
        if self._seen != before:
            return IDLE if self._seen[1] == before[1] else WORKING
        for frame, _ in traceback.walk_stack(sys._current_frames()[self._thread]):
            file = frame.f_code.co_filename
            if (
                file.endswith("repertory/launch/nodes/checkpointing.py")
                and frame.f_code.co_name == "_await_save"
            ):
                return SAVING
            for state, places in _PLACES.items():
                if any(place in file for place in places):
                    return state
        return STUCK


class Watch:
    """Adds up how long a node has been in one state.

    Attributes:
        state: the last that was heard. A node starts by importing, which counts as compiling.
        seconds: spent in it.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self.state, self.seconds = timeout, COMPILING, 0.0

    def hear(self, state: str) -> None:
        if state != self.state or state in (WORKING, IDLE):
            self.state, self.seconds = state, 0.0

    def is_overdue(self, passed: float) -> bool:
        """After so many more seconds. Time for which the watcher was itself suspended does not count."""
        self.seconds += min(passed, 1.0)
        if self._timeout is None:
            return False
        # Whoever waits for replay outwaits it, so that the blame falls in the right place.
        limits = {
            CALLING: 2 * self._timeout + 5,
            **dict.fromkeys([COMPILING, LOADING, SAVING], max(self._timeout, _LONGEST_EXCUSE)),
        }
        return self.seconds > limits.get(self.state, max(self._timeout, 4 * BEAT_SECONDS))

    @property
    def complaint(self) -> str:
        doing = STUCK if self.state in (WORKING, IDLE) else self.state
        return f"was {doing} for {self.seconds:.0f} s (see --stall-timeout)"
