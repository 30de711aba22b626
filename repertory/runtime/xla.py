"""How XLA compiles: its options, and compiling in the background."""

import functools
import os
import re
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax

from repertory.core.chunk import Tree
from repertory.runtime.nodes import COMPILER_THREAD, Activity, doing

# An update is small if the size of the learner's state times the steps in its batch is below this. DQN with
# two layers of 256 is below it, and SAC is far above.
SMALL_UPDATE = 64e6


def for_small_arrays(lowered: Any, optimisation: int) -> dict[str, Any]:
    """Compiler options for small arrays on one CPU device, where threading costs more than it saves.

    The options apply only to jax 0.6. They select its older runtime, which starts a call sooner and, unlike
    the newer one, vectorises in-place arithmetic. They turn off that runtime's oneDNN pass, which aborts the
    process on a matrix product whose weights are the output of a loop. Without that pass the runtime sums
    16-bit floats imprecisely and cannot convolve them, so a program that has them gets no options. An option
    that XLA_FLAGS sets is left as it is.
    """
    if jax.__version_info__[:2] != (0, 6) or re.search("[<x]b?f16>", lowered.as_text()):
        return {}
    options = {
        "xla_cpu_use_thunk_runtime": False,
        "xla_disable_hlo_passes": "onednn-contraction-rewriter,cpu-parallel-task-assigner",
        "xla_backend_optimization_level": optimisation,
    }
    return _unless_set(options)


def less_optimised(level: int) -> dict[str, Any]:
    """Compiler options for a program on which full optimisation would take more time than it saves."""
    return _unless_set({"xla_backend_optimization_level": level})


def repeatable(is_wanted: bool) -> dict[str, Any]:
    """Compiler options with which a GPU sums in a fixed order, and chooses the same kernels each time."""
    return _unless_set({"xla_gpu_deterministic_ops": True}) if is_wanted else {}


def _unless_set(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


@functools.cache
def _start_compiler() -> None:
    """Compiles a trivial function, since XLA's first use of LLVM in a process is not safe across threads.

    If one thread loads a function from the cache while another makes the first compilation, the first adds to
    LLVM's list of options while the second reads it, which can end in a segmentation fault.
    """
    jax.jit(lambda: 0).lower().compile()


_STARTED = weakref.WeakSet[Future[Any]]()
_SECONDS_FROM_CACHE = 0.7  # By then, a program that was in the compilation cache has usually loaded.


def while_compiling(*chores: Callable[[], Any]) -> None:
    """Starts each piece of work that will be needed later only if something is still being compiled."""
    awaited = list(_STARTED)
    wait(awaited, _SECONDS_FROM_CACHE)
    for chore in chores:
        if not all(each.done() for each in awaited):
            chore()


class BackgroundCompile:
    """Starts compiling a jitted function for arguments of the given shapes.

    The function is traced at once, in the calling thread, so the constructor raises any error in it.
    See "Speed tricks" in docs/benchmarks.md.
    """

    def __init__(self, jitted: Any, *shapes: Tree, small: int | None = None) -> None:
        """For a function of small arrays on one CPU device, `small` is XLA's optimisation level, 1 to 3."""
        self._jitted, self._future = jitted, None
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            _start_compiler()
            lowered, pool = jitted.lower(*shapes), ThreadPoolExecutor(1, COMPILER_THREAD)
            self._future = pool.submit(lowered.compile, for_small_arrays(lowered, small) if small else {})
            _STARTED.add(self._future)
            pool.shutdown(wait=False)

    def is_done(self, wait_seconds: float) -> bool:
        """Whether `ready` would return at once, after waiting up to `wait_seconds` for that."""
        return self._future is None or bool(wait([self._future], wait_seconds).done)

    def ready(self) -> Any:
        """Waits for the compilation to finish, and returns the compiled function."""
        if self._future is None:
            return self._jitted
        if self._future.done():  # To declare an activity would send a heartbeat, at every call.
            return self._future.result()
        with doing(Activity.COMPILING):
            return self._future.result()
