"""Saves and loads the learner's whole state, and replay. A checkpoint is either complete or absent."""

import dataclasses
import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.data.replay import saved_replay
from repertory.runtime import file_io
from repertory.runtime.trees import TRUST_REGION, is_key, named_leaves

# Format 2 adds the environments' state, and 3 a trust region. A checkpoint has the lowest that describes it.
FORMAT = 3
_STATE, _ENVS, _MANIFEST, _REPLAY = "state.safetensors", "envs.safetensors", "manifest.json", "replay"


class Snapshot(NamedTuple):
    """The learner's arrays, its counters as plain data, and the names of arrays that may hold infinity.

    Only a compiled run has `envs`: the state of its environments, and of its random streams.
    """

    state: Tree
    progress: Mapping[str, Any]
    unbounded: Collection[str] = ()
    envs: Tree = None


class Damaged(Exception):
    """A checkpoint's files are missing, or have changed since they were written."""


def _arrays(tree: Tree) -> dict[str, np.ndarray]:
    leaves = named_leaves(tree).items()
    return {name: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf) for name, leaf in leaves}


def not_finite(tree: Tree) -> list[str]:
    """Returns the names of the tree's arrays that hold NaN or infinity."""
    return [name for name, array in _arrays(tree).items() if not np.isfinite(array).all()]


def check_storable(shapes: Tree) -> None:
    """Refuses a state with an array that could not be saved and read back, which would lose the run."""
    for name, leaf in named_leaves(shapes).items():
        if not (is_key(leaf) or leaf.dtype.name in file_io.DTYPES.values()):
            raise UsageError(
                f"A checkpoint cannot hold the agent's {name}, whose dtype is {leaf.dtype}. "
                f"Use one of {', '.join(file_io.DTYPES.values())}."
            )


def _sha256(path: Path, sync: bool = False) -> str:
    digest = hashlib.sha256()
    with open(path, "r+b" if sync else "rb") as file:  # Windows syncs only a file that is open for writing.
        while block := file.read(2**20):
            digest.update(block)
        if sync:
            os.fsync(file.fileno())
    return digest.hexdigest()


def folders(checkpoints: Path) -> list[Path]:
    """Returns the folders of the complete checkpoints, oldest first."""
    found = [path for path in checkpoints.glob("*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def clear_unfinished(checkpoints: Path) -> None:
    """Deletes whatever an interrupted save left behind."""
    for path in checkpoints.glob(".partial-*"):
        shutil.rmtree(path, ignore_errors=True)


def save(
    checkpoints: Path,
    snapshot: Snapshot,
    about: Mapping[str, Any],
    save_replay: Callable[[Path], None] | None,
    keep: int,
) -> None:
    """Writes the next checkpoint under a temporary name and renames it. Only then are old ones deleted."""
    if broken := [name for name in not_finite(snapshot.state) if name not in snapshot.unbounded]:
        raise FloatingPointError(f"NaN or infinity in the learner's state, at {broken[0]}.")
    earlier = folders(checkpoints)
    name = f"{int(earlier[-1].name) + 1 if earlier else 1:06d}"
    partial = checkpoints / f".partial-{name}"
    try:
        checkpoints.mkdir(exist_ok=True)
        partial.mkdir()
        file_io.write_arrays(partial / _STATE, arrays := _arrays(snapshot.state))
        if snapshot.envs is not None:
            file_io.write_arrays(partial / _ENVS, _arrays(snapshot.envs))
        if save_replay is not None:
            save_replay(partial / _REPLAY)
        files = sorted(path for path in partial.rglob("*") if path.is_file())
        checksums = {path.relative_to(partial).as_posix(): _sha256(path, sync=True) for path in files}
        has_region = any(name.startswith(TRUST_REGION) for name in arrays)
        version = 3 if has_region else 1 if snapshot.envs is None else 2
        file_io.write_json(
            partial / _MANIFEST, {"format": version, **snapshot.progress, **about, "files": checksums}
        )
        file_io.write(partial / f"{_MANIFEST}.sha256", _sha256(partial / _MANIFEST).encode())
        partial.rename(checkpoints / name)
        file_io.sync_folder(checkpoints)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for old in earlier[: max(0, len(earlier) + 1 - keep)]:
        shutil.rmtree(old.rename(checkpoints / f".partial-{old.name}"))


def verify(folder: Path, with_replay: bool = True) -> dict[str, Any]:
    """Checks every checksum of a checkpoint, and returns its manifest.

    A damaged checkpoint raises Damaged. One from a later release raises TooNew, so that callers do not skip
    it.
    """
    try:
        manifest = file_io.read_json(folder / _MANIFEST, FORMAT)
    except file_io.TooNew:
        raise
    except UsageError as error:
        raise Damaged(f"{_MANIFEST} cannot be read") from error
    try:
        if _sha256(folder / _MANIFEST) != (folder / f"{_MANIFEST}.sha256").read_text(errors="replace"):
            raise Damaged(f"{_MANIFEST} does not match its checksum")
        for name, expected in manifest["files"].items():
            if (with_replay or not name.startswith(_REPLAY)) and _sha256(folder / name) != expected:
                raise Damaged(f"{name} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{Path(error.filename).name} cannot be read") from error
    return manifest


def newest_whole(
    checkpoints: Path, on_damaged: Callable[[Path, Damaged], None], with_replay: bool = True
) -> tuple[Path, dict[str, Any]] | None:
    """The folder and the manifest of the newest checkpoint that passes `verify`, if any does."""
    for folder in reversed(folders(checkpoints)):
        try:
            return folder, verify(folder, with_replay)
        except Damaged as damage:
            on_damaged(folder, damage)
    return None


def saved_items(folder: Path) -> int | None:
    """How many replay items a checkpoint holds, or None if replay was not saved."""
    return saved_replay.count(folder / _REPLAY) if (folder / _REPLAY).is_dir() else None


def has_envs(manifest: Mapping[str, Any]) -> bool:
    return _ENVS in manifest["files"]


def has_trust_region(manifest: Mapping[str, Any]) -> bool:
    return manifest["format"] >= 3


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    """The saved state's arrays, by their paths in it."""
    return file_io.read_arrays(folder / _STATE)


def read_state(folder: Path, like: Tree, file: str = _STATE, ignored: tuple[str, ...] = ()) -> Tree:
    """Reads the saved state, which must have exactly the names, shapes and dtypes of `like`.

    It may also have arrays whose names start with one of `ignored`.
    """
    saved, leaves = file_io.read_arrays(folder / file), []
    for name, leaf in named_leaves(like).items():
        plain = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        array = saved.pop(name, None)
        if array is None or (array.shape, array.dtype) != (plain.shape, plain.dtype):
            has = "none" if array is None else f"{array.dtype}{list(array.shape)}"
            needs = f"{plain.dtype}{list(plain.shape)}"
            raise UsageError(f"{folder} does not fit the agent, which needs {name} as {needs}. It has {has}.")
        leaves.append(jax.random.wrap_key_data(jnp.asarray(array)) if is_key(leaf) else array)
    if extra := [name for name in saved if not name.startswith(ignored)]:
        raise UsageError(f"{folder} does not fit the agent, which has no {extra[0]}.")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


@dataclasses.dataclass(frozen=True)
class StartPoint:
    """The point from which a learner and its replay start: a checkpoint, or the beginning.

    Attributes:
        checkpoint: a verified checkpoint's folder, or None for the beginning.
        env_steps: the step count to continue from. It may exceed the checkpoint's, if actors took steps that
            the learner had not counted when it saved.
        items: how many of the checkpoint's newest replay items to restore.
        run_folder: where the run folder is now, for a node in another process. The user may have moved it.
    """

    checkpoint: str | None = None
    env_steps: int = 0
    items: int = 0
    run_folder: str | None = None

    def progress(self) -> dict[str, Any]:
        """The checkpoint's counters, or an empty dict at the beginning."""
        if self.checkpoint is None:
            return {}
        return {**file_io.read_json(Path(self.checkpoint, _MANIFEST), FORMAT), "env_steps": self.env_steps}

    def state(self, like: Tree) -> Tree:
        return read_state(Path(str(self.checkpoint)), like)

    def envs(self, like: Tree) -> Tree:
        return read_state(Path(str(self.checkpoint)), like, _ENVS)

    def replay(self, item_bytes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of the items to restore, with their priorities."""
        if self.items:
            yield from saved_replay.blocks(Path(str(self.checkpoint), _REPLAY), self.items, item_bytes)
