"""How XLA should use the CPU in each role's process."""

import os
from collections.abc import Mapping

import jax

from repertory.core.experiment import Experiment
from repertory.launch import cores

# Numbers in the learner's state, times steps in its batch. Default DQN is below this, and SAC far above.
_SMALL_UPDATE = 64e6
# Numbers in the state alone. Above this, the older runtime is the slower at the optimiser's arithmetic.
_SMALL_STATE = 100_000
_OLD_RUNTIME, _NEW_RUNTIME = "--xla_cpu_use_thunk_runtime=false", "--xla_cpu_use_thunk_runtime=true"


def _one_thread(old_runtime: bool = True) -> dict[str, str]:
    """For small arrays, on which handing work to other threads costs more than the arithmetic."""
    flags = ["--xla_cpu_multi_thread_eigen=false"]
    if old_runtime and jax.__version_info__[:2] == (0, 6):  # XLA aborts on a flag that it does not know.
        # The lower level of optimisation compiles in half the time, and runs such arrays as fast.
        flags += [_OLD_RUNTIME, "--xla_backend_optimization_level=1"]
    # The user's own flags come last, and so win.
    xla_flags = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()
    return {"XLA_FLAGS": xla_flags, "NPROC": os.environ.get("NPROC", "1")}


def environment(role: str, experiment: Experiment, here: bool = True) -> dict[str, str]:
    """Variables for a node, here or on another machine. Only the learner may see an accelerator."""
    if role == "learner":
        state = sum(leaf.size for leaf in jax.tree.leaves(experiment.state_shapes))
        small = state * experiment.plan.batch * experiment.plan.source.length < _SMALL_UPDATE
        # Inside a loop, the newer runtime takes ten times as long over a convolution's gradient.
        convolves = any(leaf.ndim >= 4 for leaf in jax.tree.leaves(experiment.state_shapes))
        if small:
            return _one_thread(old_runtime=convolves or state < _SMALL_STATE)
        # XLA is blind to a quota.
        threads = {"NPROC": os.environ.get("NPROC", str(cores.usable()))} if here else {}
        if convolves and jax.__version_info__[:2] == (0, 6):
            return {**threads, "XLA_FLAGS": f"{_OLD_RUNTIME} {os.environ.get('XLA_FLAGS', '')}".strip()}
        return threads
    return {
        **_one_thread(),
        "JAX_PLATFORMS": "cpu",
        "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }


def cautious(variables: Mapping[str, str]) -> dict[str, str]:
    """Without XLA's older runtime, whose compiler aborts on some products with weights that left a loop."""
    return {name: value.replace(_OLD_RUNTIME, _NEW_RUNTIME) for name, value in variables.items()}
