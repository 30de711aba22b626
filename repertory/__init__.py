"""Distributed actor-learner reinforcement learning on JAX.

`train`, `resume` and `load_policy` are for running agents. `repertory.core` is for writing them.
"""

from repertory.launch.api import load_policy, resume, train
from repertory.launch.records.result import Result, RunFailed
from repertory.version import VERSION

__version__ = VERSION
__all__ = ["Result", "RunFailed", "load_policy", "resume", "train"]
