"""The learner's whole state on disk."""

from pathlib import Path

from repertory.core import storage
from repertory.core.chunk import Tree
from repertory.core.messages import named_leaves

FORMAT = 1


def save(checkpoints: Path, state: Tree, *, env_steps: int, updates: int) -> None:
    """Writes one checkpoint's folder. The manifest goes last: a folder without one is unfinished."""
    folder = checkpoints / f"{env_steps:012d}"
    folder.mkdir(parents=True, exist_ok=True)
    storage.write_arrays(folder / "state.safetensors", named_leaves(state))
    storage.write_json(
        folder / "manifest.json", {"format": FORMAT, "env_steps": env_steps, "updates": updates}
    )
