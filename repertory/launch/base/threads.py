"""Which threads XLA may use in each role's process."""

import os

import jax

from repertory.core.run.experiment import Experiment
from repertory.launch.base import cores

_DISPATCH = "jax_cpu_enable_async_dispatch"


def environment(role: str, experiment: Experiment, here: bool = True) -> dict[str, str]:
    """Variables for a node, here or on another machine. Only the learner may see an accelerator."""
    if role != "learner":
        return {**_threads(1, "NPROC", "OMP_NUM_THREADS"), "JAX_PLATFORMS": "cpu"}
    if experiment.is_small:
        return _threads(1, "NPROC")
    return _threads(cores.usable(), "NPROC") if here else {}  # XLA is blind to a quota.


def call_directly() -> None:
    """Has JAX run CPU calls in the caller's thread. Handing a policy's to another takes longer than it does.

    It must come before JAX opens its devices, and no environment variable sets it.
    """
    jax.config.update(_DISPATCH, False)


def fit_inline(experiment: Experiment) -> None:
    """Gives this process a learner's threads, for good, if its owner has asked for direct calls."""
    if not jax.config.read(_DISPATCH):
        os.environ.update(environment("learner", experiment))


def _threads(count: int, *names: str) -> dict[str, str]:
    """The user's own setting wins."""
    return {name: os.environ.get(name, str(count)) for name in names}
