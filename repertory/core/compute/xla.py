"""How XLA should compile for the CPU. An accelerator gets its defaults."""

import os
import re
from typing import Any

import jax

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


def _unless_set(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}
