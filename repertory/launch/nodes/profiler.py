"""A JAX profiler trace of a few of the learner's calls, once it has settled into its stride."""

from pathlib import Path

import jax

from repertory.core.compute.activity import Activity, doing

_FIRST_CALL, _LAST_CALL = 3, 13


class Profiler:
    """With no folder, it does nothing."""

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
            options.host_tracer_level = 3  # Below this, the CPU's operations have no names.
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
