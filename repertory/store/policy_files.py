"""The files of a `policy` folder, and the checksums by which damage to any of them is found.

The parameters are replaced again and again while the other files stay, so they carry their own checksum.
`policy.json` has its own too, and those of the exported functions. Format 1 has none of these.
Format 3 is only for a policy that could not be exported, which has no exported functions.
"""

import contextlib
import hashlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.errors import UsageError
from repertory.runtime import console, file_io

FORMAT, _FORMAT_WITH_EXPORTS = 3, 2
SCORE_FORMAT = 1
DESCRIPTION, PARAMS = "policy.json", "params.safetensors"
EXPORTS = {"greedy": "greedy.jaxexport", "sample": "sample.jaxexport"}


def _sha256(*pieces: bytes) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _description_checksum(description: Mapping[str, Any]) -> str:
    """It ignores the file's layout, and the agent's name, which a user may have to edit when code moves."""
    covered = {key: value for key, value in description.items() if key not in ("sha256", "agent")}
    return _sha256(json.dumps(covered, sort_keys=True).encode())


def _params_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    return _sha256(json.dumps(layout).encode(), *(arrays[name].tobytes() for name in sorted(arrays)))


def cure(folder: Path) -> str:
    """A sentence on how to get a run's policy back, or nothing if that is not possible."""
    can_rebuild = folder.name == "policy" and any(folder.parent.glob("checkpoints/[0-9]*"))
    return (
        f" `repertory resume {shlex.quote(str(folder.parent))}` rebuilds it from a checkpoint." * can_rebuild
    )


def damaged(file: Path, why: str) -> UsageError:
    return UsageError(f"{file} is damaged: {why}.{cure(file.parent)}")


def fixed_files(description: Mapping[str, Any], exports: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that never change. `policy.json` is last, since it marks a folder as a policy."""
    checksums = {name: _sha256(data) for name, data in exports.items()}
    version = _FORMAT_WITH_EXPORTS if exports else FORMAT
    stored = json.loads(json.dumps({"format": version, **description, "files": checksums}, default=str))
    stored["sha256"] = _description_checksum(stored)
    return {**exports, DESCRIPTION: json.dumps(stored, indent=2).encode() + b"\n"}


def write_params(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    file_io.write_arrays(folder / PARAMS, arrays, {"sha256": _params_checksum(arrays)})


def read_description(folder: Path) -> dict[str, Any]:
    description = file_io.read_json(folder / DESCRIPTION, FORMAT)
    has_checksum = description["format"] != 1 or "sha256" in description
    if has_checksum and description.get("sha256") != _description_checksum(description):
        raise damaged(folder / DESCRIPTION, "it does not match its checksum")
    return description


def why_not_exported(description: Mapping[str, Any]) -> str | None:
    """The error that the export ended with, if the policy was saved as its parameters alone."""
    return console.inert(description["export_error"]) if "export_error" in description else None


def read_export(folder: Path, description: Mapping[str, Any], name: str) -> bytes:
    data = (folder / name).read_bytes()
    if "files" in description and _sha256(data) != description["files"][name]:
        raise ValueError("it does not match its checksum")
    return data


def read_params(folder: Path, description: Mapping[str, Any]) -> list[np.ndarray]:
    """The parameters, in the order in which the exported functions take them."""
    try:
        arrays, notes = file_io.read_arrays_and_notes(folder / PARAMS)
    except UsageError as error:
        raise UsageError(f"{str(error).rstrip('.')}.{cure(folder)}") from error
    if arrays.keys() != set(description["params"]):
        raise damaged(folder / PARAMS, f"its arrays are not those that {DESCRIPTION} lists")
    params = [arrays[name] for name in description["params"]]
    if "sha256" in notes or description["format"] != 1:
        if notes.get("sha256") != _params_checksum(arrays):
            raise damaged(folder / PARAMS, "it does not match its checksum")
    elif not _agrees_with_result(folder, params):
        raise damaged(folder / PARAMS, "it does not match the params_sha256 in the run's result.json")
    return params


def _agrees_with_result(folder: Path, params: list[np.ndarray]) -> bool:
    """Format 1's only checksum is in the run's result. The user may have copied `best` over `policy`."""
    expected = None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        expected = json.loads((folder.parent / "result.json").read_bytes())["params_sha256"]
    if folder.name != "policy" or expected in (None, _sha256(*(array.tobytes() for array in params))):
        return True
    best = folder.parent / "best" / PARAMS
    return best.is_file() and best.read_bytes() == (folder / PARAMS).read_bytes()


def read_params_if_intact(folder: Path) -> bytes | None:
    """A policy's parameters as the learner publishes them, or None if any file is missing or damaged."""
    try:
        description = read_description(folder)
        for name in () if why_not_exported(description) else EXPORTS.values():
            read_export(folder, description, name)
        return b"".join(array.tobytes() for array in read_params(folder, description))
    except file_io.TooNew:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        return None
