"""Writes a JAX profiler trace of ten of the learner's calls. It skips the first, which are slower."""

from pathlib import Path

import jax

from repertory.runtime.nodes import Activity, doing

_FIRST_CALL, _LAST_CALL = 3, 13


class Profiler:
    """Traces into a folder. If the folder is None, it does nothing."""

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
