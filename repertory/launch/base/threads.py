"""How many threads XLA may use in each kind of node's process."""

import os

import jax

from repertory.job.experiment import Experiment
from repertory.launch.base import cores

_DISPATCH = "jax_cpu_enable_async_dispatch"


def precision_environment() -> dict[str, str]:
    """A script may have turned 64 bits on, and every other process must trace the same dtypes."""
    return {"JAX_ENABLE_X64": "1"} if jax.config.jax_enable_x64 else {}  # type: ignore[attr-defined]


def environment(role: str, experiment: Experiment, here: bool = True) -> dict[str, str]:
    """Environment variables for a node, on this machine if `here`. Only the learner sees an accelerator."""
    x64 = precision_environment()
    if role != "learner":
        return {**x64, **_threads(1, "NPROC", "OMP_NUM_THREADS"), "JAX_PLATFORMS": "cpu"}
    if experiment.is_small:
        return {**x64, **_threads(1, "NPROC")}
    return {**x64, **_threads(cores.usable(), "NPROC")} if here else x64  # XLA ignores a CPU quota.


def call_directly() -> None:
    """Makes JAX run CPU computations in the calling thread.

    For a small policy, handing a call to another thread takes longer than computing it. This must be called
    before JAX opens its devices, and JAX has no environment variable for it.
    """
    jax.config.update(_DISPATCH, False)


def fit_inline(experiment: Experiment) -> None:
    """If JAX's asynchronous CPU dispatch is off, permanently gives this process a learner's threads."""
    if not jax.config.read(_DISPATCH):
        os.environ.update(environment("learner", experiment))


def _threads(count: int, *names: str) -> dict[str, str]:
    """Each variable with the value `count`, or with the user's own value if it has one."""
    return {name: os.environ.get(name, str(count)) for name in names}
