"""The files of a `policy` or `best` folder, and the checksums by which damage to any of them is found.

The parameters are replaced again and again while the other files stay, so they carry their own checksum.
`policy.json` has its own too, and those of the exported functions.
"""

import contextlib
import hashlib
import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from repertory.core.errors import UsageError
from repertory.envs.spec import EnvRules
from repertory.runtime import console, file_io
from repertory.runtime.file_io import Damaged
from repertory.store.result import read_result

PARAMS = "params.safetensors"
EXPORTS = {"greedy": "greedy.jaxexport", "sample": "sample.jaxexport"}
_FORMAT_THAT_ADDED_RULE = {"raw_observations": 4, "action_unit": 4, "critic_keys": 5}


def sha256(*pieces: bytes) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _description_checksum(stored: Mapping[str, Any]) -> str:
    """It ignores the file's layout, and the agent's name, which a user may have to edit when code moves."""
    covered = {key: value for key, value in stored.items() if key not in ("sha256", "agent")}
    return sha256(json.dumps(covered, sort_keys=True).encode())


def _params_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    return sha256(json.dumps(layout).encode(), *(arrays[name].tobytes() for name in sorted(arrays)))


class CarryArray(pydantic.BaseModel, defer_build=True):
    """One array of a policy's carry, for one episode."""

    shape: list[int]
    dtype: str


class PolicyDescription(file_io.StoredModel):
    """`policy.json`. Format 2 adds the rules and the checksums. Format 3 is a policy with no exports.

    Format 4 has the rule `raw_observations` on or an `action_unit`, and format 5 has `critic_keys`. Those two
    may or may not have exports.

    Attributes:
        agent: the agent's name, if it has an importable one.
        config: the agent's settings.
        has_env: whether the spaces are an environment's, and not a dataset's. None if that is not recorded.
        params: the names of the parameters, in the order in which the exported functions take them.
        carry_is_noise: whether only sampling uses the carry.
        export_error: why JAX could not export the policy, which is then saved as its parameters alone.
        files: the SHA-256 of each exported function, by its file's name.
    """

    FILE = "policy.json"
    LATEST = 5

    agent: str | None
    config: dict[str, Any]
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    takes_mask: bool
    roster: dict[str, Any] | None = None
    rules: dict[str, Any]
    joint_actions: bool
    goal_functions: tuple[str, ...]
    has_env: bool | None
    has_dataset: bool
    add_normaliser: bool
    seed: int
    params: list[str]
    carry: list[CarryArray]
    carry_is_noise: bool
    export_error: str | None = None
    files: dict[str, str]
    has_checksums: bool = True

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        """Some keys came without a change of version, so that any file may lack them."""
        absent: dict[str, Any] = {"agent": None, "has_env": None, "goal_functions": (), "seed": 0}
        absent |= dict.fromkeys(["joint_actions", "has_dataset", "add_normaliser", "carry_is_noise"], False)
        absent["files"] = {}
        rules = dict(stored["rules"]) if "rules" in stored else EnvRules.of_format_1(stored)._asdict()
        rules["critic_keys"] = tuple(rules.get("critic_keys", ()))
        return {**absent, **stored, "rules": rules, "has_checksums": "sha256" in stored}

    @classmethod
    def matches_checksum(cls, stored: dict[str, Any], version: int) -> bool:
        if version == 1 and "sha256" not in stored:
            return True
        return stored.get("sha256") == _description_checksum(stored)

    @property
    def version(self) -> int:
        needed = [version for name, version in _FORMAT_THAT_ADDED_RULE.items() if self.rules.get(name)]
        return max(needed, default=2 if self.export_error is None else 3)

    def to_json(self) -> dict[str, Any]:
        stored = super().to_json()
        for name, version in _FORMAT_THAT_ADDED_RULE.items():
            if version > self.version:
                stored["rules"].pop(name, None)
        return stored

    @property
    def why_not_exported(self) -> str | None:
        """`export_error` in a form that is safe to print."""
        return self.export_error and console.inert(self.export_error)

    def write(self, folder: Path) -> None:
        """Unlike other formats, it may hold infinity, which an agent's setting can be."""
        # The checksum is of the data as a reader will see it, in which every key is text.
        stored = json.loads(json.dumps(self.to_json(), default=str))
        text = json.dumps({**stored, "sha256": _description_checksum(stored)}, indent=2)
        file_io.write(folder / self.FILE, f"{text}\n".encode())


class BestScore(file_io.StoredModel):
    """`score.json` in `best`: that policy's evaluation, and the counts at which it was published."""

    FILE = "score.json"

    eval_return: float
    env_steps: int | None = None
    updates: int | None = None


def _cure(folder: Path) -> str:
    """A sentence on how to get a run's policy back, or nothing if that is not possible."""
    if folder.name == "policy" and any(folder.parent.glob("checkpoints/[0-9]*")):
        return f" `repertory resume {shlex.quote(str(folder.parent))}` rebuilds it from a checkpoint."
    return ""


@contextlib.contextmanager
def suggesting_cure(folder: Path) -> Iterator[None]:
    """Adds to the error about a damaged file how to get the policy back."""
    try:
        yield
    except file_io.TooNew:
        raise
    except UsageError as error:
        raise UsageError(f"{str(error).rstrip('.')}.{_cure(folder)}") from error


def find_folder(path: Path) -> Path:
    """The folder that has `policy.json`, given that folder or a run's."""
    for folder in (path, path / "policy"):
        if (folder / PolicyDescription.FILE).is_file():
            return folder
    if path.is_file():
        raise UsageError(
            f"{path} is a file, not a run folder. `repertory.load_export` opens an exported policy."
        )
    problem = f"{path} holds no policy." if path.is_dir() else f"There is no folder {path}."
    raise UsageError(problem + (_cure(path) or _cure(path / "policy")))


def read_description(folder: Path) -> PolicyDescription:
    with suggesting_cure(folder):
        return PolicyDescription.read(folder)


def read_export(folder: Path, description: PolicyDescription, name: str) -> bytes:
    data = (folder / name).read_bytes()
    if description.has_checksums and sha256(data) != description.files.get(name):
        raise ValueError("it does not match its checksum")
    return data


def write_params(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    file_io.write_arrays(folder / PARAMS, arrays, {"sha256": _params_checksum(arrays)})


def read_params(folder: Path, description: PolicyDescription) -> list[np.ndarray]:
    """The parameters, in the order in which the exported functions take them."""
    file = folder / PARAMS
    with suggesting_cure(folder):
        arrays, notes = file_io.read_arrays_and_notes(file)
        if arrays.keys() != set(description.params):
            raise Damaged(file, f"its arrays are not those that {description.FILE} lists")
        params = [arrays[name] for name in description.params]
        if description.has_checksums or "sha256" in notes:
            if notes.get("sha256") != _params_checksum(arrays):
                raise Damaged(file, "it does not match its checksum")
        elif not _agrees_with_result(folder, params):
            raise Damaged(file, "it does not match the params_sha256 in the run's result.json")
    return params


def _agrees_with_result(folder: Path, params: list[np.ndarray]) -> bool:
    """Format 1's only checksum is in the run's result. The user may have copied `best` over `policy`."""
    result = read_result(folder.parent) if folder.name == "policy" else None
    if result is None or result.params_sha256 in (None, sha256(*(array.tobytes() for array in params))):
        return True
    best = folder.parent / "best" / PARAMS
    return best.is_file() and best.read_bytes() == (folder / PARAMS).read_bytes()


def read_params_if_intact(folder: Path) -> bytes | None:
    """A policy's parameters as the learner publishes them, or None if any file is missing or damaged."""
    try:
        description = read_description(folder)
        for name in () if description.export_error else EXPORTS.values():
            read_export(folder, description, name)
        return b"".join(array.tobytes() for array in read_params(folder, description))
    except file_io.TooNew:
        raise
    except (OSError, ValueError):
        return None
