"""Saves and loads the learner's whole state, and replay. A checkpoint is either complete or absent."""

import dataclasses
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tomlkit

from repertory.core.chunk import Tree
from repertory.core.errors import UsageError
from repertory.data.replay import saved_replay
from repertory.envs.spec import EnvRules
from repertory.runtime import file_io, x64
from repertory.runtime.trees import TRUST_REGION, is_key, named_leaves

_STATE, _ENVS, _REPLAY = "state.safetensors", "envs.safetensors", "replay"
_MANIFEST_SHA256 = "manifest.json.sha256"


class Manifest(file_io.StoredModel):
    """`manifest.json`. Format 2 adds the environments' state, 3 a trust region, and 4 a curriculum.

    Attributes:
        progress: the learner's counters as plain data. In the file, they are keys beside the other fields.
        settings: the text of `config.toml` when the checkpoint was saved.
        spaces: the environment's spaces as plain data.
        item_layout: the signature of the replay items' layout.
        files: the SHA-256 of every other file, by its path in the checkpoint.
        has_trust_region: whether the state includes fine-tuning's. Format 3 says so only by its version.
        env_changes: the `text` of the curriculum's changes until then, or None if that was not recorded.
    """

    FILE = "manifest.json"
    LATEST = 4

    progress: dict[str, Any]
    settings: str
    spaces: dict[str, Any]
    item_layout: str
    env_changes: str | None = None
    files: dict[str, str]
    has_trust_region: bool

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        """Release 0.1.0 stored no `EnvRules` in the settings. The version does not show that, the keys do."""
        progress = {key: value for key, value in stored.items() if key not in ("format", *cls.model_fields)}
        progress |= {name: int(stored[name]) for name in ("env_steps", "updates")}
        settings = stored["settings"]
        if missing := set(EnvRules._fields) - tomlkit.parse(settings).keys():
            rules = EnvRules.of_format_1(stored["spaces"])._asdict()
            added = {
                name: "none" if rules[name] is None else rules[name] for name in rules if name in missing
            }
            settings = tomlkit.dumps(added) + settings
        return {"has_trust_region": version == 3, **stored, "progress": progress, "settings": settings}

    @property
    def version(self) -> int:
        return 4 if self.env_changes else 3 if self.has_trust_region else 2 if self.has_envs else 1

    def to_json(self) -> dict[str, Any]:
        others = self.model_dump(
            exclude={"progress"} if self.env_changes else {"progress", "has_trust_region"}
        )
        return {"format": self.version, **self.progress, **others}

    @property
    def env_steps(self) -> int:
        return self.progress["env_steps"]

    @property
    def updates(self) -> int:
        return self.progress["updates"]

    @property
    def has_envs(self) -> bool:
        return _ENVS in self.files


class Checkpoint(NamedTuple):
    """A checkpoint whose files match their checksums."""

    folder: Path
    manifest: Manifest

    def settings(self) -> dict[str, Any]:
        """The settings that it was saved with."""
        return tomlkit.parse(self.manifest.settings).unwrap()

    def has_64_bits(self) -> bool:
        """Whether its arrays or its replay items show that the run had JAX's 64-bit mode on."""
        files = [self.folder / name for name in (_STATE, _ENVS) if name in self.manifest.files]
        in_items = re.search(r"'leaf\d+', '<[fiu]8'", self.manifest.item_layout)
        return bool(in_items) or any(x64.is_needed_for(file_io.read_arrays(each).values()) for each in files)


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
    """Writes the next checkpoint under a temporary name and renames it. Only then are old ones deleted.

    `about` has the manifest's `settings`, `spaces`, `item_layout` and `env_changes`.
    """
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
        checksums = {
            path.relative_to(partial).as_posix(): file_io.sha256_of(path, sync=True) for path in files
        }
        has_region = any(path.startswith(TRUST_REGION) for path in arrays)
        progress = dict(snapshot.progress)
        Manifest(progress=progress, **about, files=checksums, has_trust_region=has_region).write(partial)
        file_io.write(partial / _MANIFEST_SHA256, file_io.sha256_of(partial / Manifest.FILE).encode())
        partial.rename(checkpoints / name)
        file_io.sync_folder(checkpoints)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for old in earlier[: max(0, len(earlier) + 1 - keep)]:
        shutil.rmtree(old.rename(checkpoints / f".partial-{old.name}"))


def verify(folder: Path, with_replay: bool = True) -> Manifest:
    """Checks every checksum of a checkpoint, and returns its manifest.

    It raises Damaged, or for a checkpoint from a later release TooNew, so that callers do not skip that one.
    """
    try:
        manifest = Manifest.read(folder)
        expected = {Manifest.FILE: (folder / _MANIFEST_SHA256).read_text(errors="replace"), **manifest.files}
        for name, checksum in expected.items():
            if (with_replay or not name.startswith(_REPLAY)) and file_io.sha256_of(folder / name) != checksum:
                raise Damaged(f"{name} does not match its checksum")
    except file_io.TooNew:
        raise
    except file_io.Damaged as error:
        raise Damaged(f"{Manifest.FILE} is not valid: {error.why}") from error
    except UsageError as error:
        raise Damaged(f"{Manifest.FILE} cannot be read") from error
    except OSError as error:
        raise Damaged(f"{Path(error.filename).name} cannot be read") from error
    return manifest


def newest_whole(
    checkpoints: Path, on_damaged: Callable[[Path, Damaged], None], with_replay: bool = True
) -> Checkpoint | None:
    """The newest checkpoint that passes `verify`, if any does."""
    for folder in reversed(folders(checkpoints)):
        try:
            return Checkpoint(folder, verify(folder, with_replay))
        except Damaged as damage:
            on_damaged(folder, damage)
    return None


def saved_items(folder: Path) -> int | None:
    """How many replay items a checkpoint holds, or None if replay was not saved."""
    return saved_replay.count(folder / _REPLAY) if (folder / _REPLAY).is_dir() else None


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    """The saved state's arrays, by their paths in it."""
    return file_io.read_arrays(folder / _STATE)


def read_state(folder: Path, like: Tree, file: str = _STATE, ignored: tuple[str, ...] = ()) -> Tree:
    """Reads the saved state, which must have exactly the names, shapes and dtypes of `like`.

    It may also have arrays whose names start with one of `ignored`. One that was saved with JAX's 64-bit mode
    set otherwise is converted.
    """
    saved, leaves = file_io.read_arrays(folder / file), []
    for name, leaf in named_leaves(like).items():
        plain = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        array = x64.with_width(saved.pop(name), plain.dtype) if name in saved else None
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
        return {**Manifest.read(Path(self.checkpoint)).progress, "env_steps": self.env_steps}

    def has_envs(self) -> bool:
        return self.checkpoint is not None and Manifest.read(Path(self.checkpoint)).has_envs

    def state(self, like: Tree) -> Tree:
        return read_state(Path(str(self.checkpoint)), like)

    def envs(self, like: Tree) -> Tree:
        return read_state(Path(str(self.checkpoint)), like, _ENVS)

    def replay(self, item_bytes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of the items to restore, with their priorities."""
        if self.items:
            yield from saved_replay.blocks(Path(str(self.checkpoint), _REPLAY), self.items, item_bytes)
