"""Distributed actor-learner reinforcement learning on JAX.

`train`, `resume`, `sweep`, `load_policy` and `load_export` run agents. `repertory.core` is for writing them.
"""

from repertory.launch.api import load_export, load_policy, resume, sweep, train
from repertory.launch.records.result import Result, RunFailed
from repertory.version import VERSION

__version__ = VERSION
__all__ = ["Result", "RunFailed", "load_export", "load_policy", "resume", "sweep", "train"]
