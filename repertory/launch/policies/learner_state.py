"""Finds the checkpoint that goes with a saved policy. It has the other networks, such as critics."""

from pathlib import Path

from repertory.store import checkpoint


def checkpoint_beside(policy: Path) -> Path | None:
    """The run's newest whole checkpoint. A `best` folder has none, since it may be from much earlier."""
    if policy.name != "policy":
        return None
    found = checkpoint.newest_whole(policy.parent / "checkpoints", lambda *_: None, with_replay=False)
    return found[0] if found else None
