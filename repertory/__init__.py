"""Distributed actor-learner reinforcement learning on JAX.

The functions here train agents, and load, compare and export the results. `repertory.core` is for writing
agents.
"""

from repertory.api import (
    export,
    load_agent,
    load_export,
    load_metrics,
    load_policy,
    report,
    resume,
    sweep,
    train,
    tune,
)
from repertory.store.callback import ActorEnvs
from repertory.store.result import Result, RunFailed
from repertory.version import VERSION

__version__ = VERSION
__all__ = [
    "ActorEnvs",
    "Result",
    "RunFailed",
    "export",
    "load_agent",
    "load_export",
    "load_metrics",
    "load_policy",
    "report",
    "resume",
    "sweep",
    "train",
    "tune",
]
