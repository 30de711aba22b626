"""Finds the checkpoint that goes with a saved policy. It has the other networks, such as critics."""

import contextlib
from pathlib import Path

from repertory.core.storage import checkpoint


def checkpoint_beside(policy: Path) -> Path | None:
    """The run's newest whole checkpoint. A `best` folder has none, since it may be from much earlier."""
    for folder in reversed(
        checkpoint.folders(policy.parent / "checkpoints") if policy.name == "policy" else []
    ):
        with contextlib.suppress(checkpoint.Damaged):
            checkpoint.verify(folder, with_replay=False)
            return folder
    return None
