"""Reads a Minari dataset as columns, without running any code that the dataset names."""

import contextlib
import functools
import io
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from repertory.core import spaces
from repertory.core.errors import UsageError
from repertory.data.datasets import convert
from repertory.data.datasets.columns import Column, Columns, column_name, flatten
from repertory.envs.space_json import describe_spaces, to_json
from repertory.runtime import console

_FIELD_OF_SPACE = {"observation_space": "observations", "action_space": "actions"}
_METADATA, _EPISODES = "metadata.json", "main_data.hdf5"
_JPEG_START = b"\xff\xd8\xff"


@contextlib.contextmanager
def _without_ghostscript() -> Iterator[None]:
    """Minari decodes frames with Pillow, which would have Ghostscript run a frame that is PostScript."""
    from PIL import EpsImagePlugin

    before, EpsImagePlugin.gs_binary = EpsImagePlugin.gs_binary, False
    try:
        yield
    finally:
        EpsImagePlugin.gs_binary = before


def from_dataset(dataset: Any) -> Columns:
    """The columns of a MinariDataset."""
    observation_space, action_space = dataset.observation_space, dataset.action_space
    spaces.check_supported(observation_space, "observation")
    spaces.check_supported(action_space, "action")
    layouts = {
        column_name("actions", path): (leaf.shape, leaf.dtype) for path, leaf in spaces.leaves(action_space)
    }
    layouts["rewards"] = (), np.float64
    layouts.update(dict.fromkeys(["terminals", "timeouts"], ((), bool)))
    for path, leaf in spaces.leaves(observation_space):
        for field in ("observations", "next_observations"):
            layouts[column_name(field, path)] = leaf.shape, leaf.dtype

    @functools.cache
    @_without_ghostscript()
    def read_all() -> dict[str, np.ndarray]:
        parts: dict[str, list[np.ndarray]] = {name: [] for name in layouts}
        for episode in dataset.iterate_episodes():
            for name, values in flatten("observations", episode.observations):
                parts[name].append(values[:-1])
                parts[f"next_{name}"].append(values[1:])
            last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
            per_step = {
                **dict(flatten("actions", episode.actions)),
                "rewards": episode.rewards,
                "terminals": episode.terminations,
            }
            for name, values in {**per_step, "timeouts": np.logical_or(episode.truncations, last)}.items():
                parts[name].append(values)
        return {name: np.concatenate(parts.pop(name)) for name in layouts}

    fields = {
        name: Column((int(dataset.total_steps), *shape), np.dtype(dtype), lambda name=name: read_all()[name])  # type: ignore[misc]
        for name, (shape, dtype) in layouts.items()
    }
    return Columns(fields, describe_spaces(observation_space, action_space, False))


def _layout(stored: Any) -> gymnasium.Space:
    """A space with the structure, shapes and dtypes of an episode's field, by which Minari can decode it."""
    from PIL import Image

    if isinstance(stored, Mapping):
        parts = {key: _layout(part) for key, part in stored.items()}
        if parts.keys() == set(indices := [f"_index_{index}" for index in range(len(parts))]):
            return gymnasium.spaces.Tuple([parts[key] for key in indices])
        return gymnasium.spaces.Dict(parts)
    row = np.asarray(stored[0])
    if row.dtype == np.uint8 and row.ndim == 1 and row.tobytes().startswith(_JPEG_START):
        with contextlib.suppress(OSError):  # A vector of bytes may start that way by chance.
            image = np.asarray(Image.open(io.BytesIO(row.tobytes()), formats=["JPEG"]))
            return gymnasium.spaces.Box(0, 255, image.shape, np.uint8)
    # The bounds are not used. These ones keep Minari from taking raw pixels for JPEG.
    return gymnasium.spaces.Box(0, 1, row.shape, np.int8 if row.dtype == bool else row.dtype.type)


def _refusal(folder: Path, metadata: Mapping[str, Any], missing: list[str]) -> UsageError:
    return UsageError(
        f"{folder / _METADATA} has no {' and no '.join(missing)}, and the data does not show it. Minari "
        f"would find it by running this, so nothing was run:\n"
        f"  env_spec: {console.inert(metadata.get('env_spec'))}\n"
        "--trust is for run folders only. If you trust that code, open the dataset in Python, and pass it as "
        f"dataset=minari.MinariDataset({str(folder)!r})."
    )


def from_folder(minari: ModuleType, folder: Path, stack: contextlib.ExitStack) -> Columns:
    """The columns of a dataset's `data` folder, which can be read until `stack` closes.

    Where the metadata lacks a space, Minari would make the environment that the metadata names. So it is
    shown a copy of the metadata with no gaps, and the space is then inferred from the data.
    """
    metadata = json.loads((folder / _METADATA).read_bytes())
    if not (missing := [name for name in _FIELD_OF_SPACE if not metadata.get(name)]):
        return from_dataset(minari.MinariDataset(folder))
    import h5py
    from minari.serialization import serialize_space

    try:
        with h5py.File(folder / _EPISODES, "r") as file:
            layouts = {
                name: serialize_space(_layout(file["episode_0"][_FIELD_OF_SPACE[name]])) for name in missing
            }
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise _refusal(folder, metadata, missing) from error
    view = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (view / _METADATA).write_text(json.dumps({**metadata, **layouts}))
    (view / _EPISODES).symlink_to((folder / _EPISODES).absolute())
    columns = from_dataset(minari.MinariDataset(view))
    convert.check_size(columns)
    inferred = {name: to_json(convert.space_of(columns, _FIELD_OF_SPACE[name])) for name in missing}
    return Columns(columns.fields, {**(columns.spaces or {}), **inferred})
