"""Compiles in another thread. XLA takes seconds to compile an update, on one core and without the GIL."""

import functools
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax

from repertory.core.chunk import Tree
from repertory.core.compute import xla
from repertory.runtime.nodes import COMPILER_THREAD, Activity, doing


@functools.cache
def _start_compiler() -> None:
    """Compiles a trivial function, since XLA's first use of LLVM in a process is not safe across threads.

    If one thread loads a function from the cache while another makes the first compilation, the first adds to
    LLVM's list of options while the second reads it, which can end in a segmentation fault.
    """
    jax.jit(lambda: 0).lower().compile()


class BackgroundCompile:
    """Starts compiling a jitted function for arguments of the given shapes.

    The function is traced at once, in the calling thread, so the constructor raises any error in it.
    """

    def __init__(self, jitted: Any, *shapes: Tree, small: int | None = None) -> None:
        """For a function of small arrays on one CPU device, `small` is XLA's optimisation level, 1 to 3."""
        self._jitted, self._future = jitted, None
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            _start_compiler()
            lowered, pool = jitted.lower(*shapes), ThreadPoolExecutor(1, COMPILER_THREAD)
            self._future = pool.submit(lowered.compile, xla.for_small_arrays(lowered, small) if small else {})
            pool.shutdown(wait=False)

    def is_done(self, wait_seconds: float) -> bool:
        """Whether `ready` would return at once, after waiting up to `wait_seconds` for that."""
        return self._future is None or bool(wait([self._future], wait_seconds).done)

    def ready(self) -> Any:
        """Waits for the compilation to finish, and returns the compiled function."""
        if self._future is None:
            return self._jitted
        with doing(Activity.COMPILING):
            return self._future.result()
