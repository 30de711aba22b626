"""Compiling in another thread. XLA takes seconds over an update, on one core and without Python's lock."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from repertory.core.chunk import Tree
from repertory.core.compute import xla
from repertory.core.compute.activity import Activity, doing


class BackgroundCompile:
    """A jitted function for arguments of these shapes. It is traced at once, so its own errors come here."""

    def __init__(self, jitted: Any, *shapes: Tree, small: int | None = None) -> None:
        """`small` is for a function of small arrays on one CPU device: how much to optimise, from 1 to 3."""
        self._jitted, self._future = jitted, None
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            lowered, pool = jitted.lower(*shapes), ThreadPoolExecutor(1, "compiler")
            self._future = pool.submit(lowered.compile, xla.for_small_arrays(lowered, small) if small else {})
            pool.shutdown(wait=False)

    def ready(self) -> Any:
        """The compiled function, once there is one."""
        if self._future is None:
            return self._jitted
        with doing(Activity.COMPILING):
            return self._future.result()
