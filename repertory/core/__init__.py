"""What an agent is written with: the contracts, the Trainer and their helpers.

Only the names in `__all__` are public. They load on first use, so that `repertory --help` and
`load_policy` do not pay for haiku, optax and rlax.
"""

import importlib
from typing import Any

_HOMES = {
    "Agent": "agent",
    "Context": "agent",
    "Policy": "agent",
    "Report": "agent",
    "Chunk": "chunk",
    "Dataset": "sources",
    "Priority": "sources",
    "Queue": "sources",
    "Replay": "sources",
    "Task": "task",
    "Network": "nets",
    "Objective": "trainer",
    "Target": "trainer",
    "Trainer": "trainer",
    "about": "config",
    "torso": "networks",
    "gae": "returns",
    "n_step": "returns",
    "vtrace": "returns",
    "normalise_observations": "normalise",
    "normalise_returns": "normalise",
    "distrax": "maths",
    "rlax": "maths",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
