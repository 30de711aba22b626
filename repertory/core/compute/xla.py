"""How XLA should compile for the CPU. An accelerator gets its defaults."""

import os
import re
from typing import Any

import jax

# Numbers in the learner's state, times steps in its batch. DQN at 2x256 is below this, and SAC far above.
SMALL_UPDATE = 64e6


def for_small_arrays(lowered: Any, optimisation: int) -> dict[str, Any]:
    """Compiler options for one device, where handing work to threads costs more than the arithmetic.

    jax 0.6's older runtime starts a call sooner, and unlike its newer one, vectorises arithmetic in place.
    Its oneDNN pass aborts the process on a product with weights that left a loop. Without that pass it
    sums 16-bit floats coarsely, and cannot convolve them. Whatever XLA_FLAGS sets is left as it is there.
    """
    if jax.__version_info__[:2] != (0, 6) or re.search("[<x]b?f16>", lowered.as_text()):
        return {}
    options = {
        "xla_cpu_use_thunk_runtime": False,
        "xla_disable_hlo_passes": "onednn-contraction-rewriter,cpu-parallel-task-assigner",
        "xla_backend_optimization_level": optimisation,
    }
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}
