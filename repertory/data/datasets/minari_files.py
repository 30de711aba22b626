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
from gymnasium.spaces import Text

from repertory.core import spaces
from repertory.core.errors import UsageError
from repertory.data.datasets import convert
from repertory.data.datasets.columns import Column, Columns, column_name, flatten
from repertory.envs import kept_info, masks
from repertory.envs.space_json import describe_spaces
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


def _readable(space: gymnasium.Space) -> gymnasium.Space:
    """The space with an empty Dict for each part that is no array, such as Text. A wrapper may remove it."""
    if not any(isinstance(leaf, spaces.LEAVES) for _, leaf in spaces.leaves(space)):
        spaces.check_supported(space, "observation")
    return spaces.as_space(
        spaces.map_space(
            lambda leaf: leaf if isinstance(leaf, spaces.LEAVES) else gymnasium.spaces.Dict(), space
        )
    )


def _described(observation_space: Any, action_space: Any, masked: bool) -> dict[str, Any]:
    seen = masks.folded_space(observation_space, action_space) if masked else observation_space
    return describe_spaces(seen, action_space, masked)


def _mask_key(episode: Any) -> str | None:
    return next((key for key in (spaces.MASK_KEY, masks.PLURAL) if key in (episode.infos or {})), None)


def _row(stored: Any, step: int) -> Any:
    """One step of a nested `info`. Minari stores a tuple as a dict."""
    if not isinstance(stored, Mapping):
        return stored[step]
    parts = {key: _row(part, step) for key, part in stored.items()}
    indices = _tuple_keys(parts)
    return tuple(parts[key] for key in indices) if indices else parts


def _tuple_keys(parts: Mapping[str, Any]) -> list[str] | None:
    indices = [f"_index_{index}" for index in range(len(parts))]
    return indices if parts.keys() == set(indices) else None


def _masks(episode: Any, action_space: gymnasium.Space) -> np.ndarray | None:
    """An episode's flat masks, if its `infos` have one for each observation, and it fits the actions."""
    key, count = _mask_key(episode), len(episode.rewards) + 1
    if key is None or any(len(rows) != count for _, rows in flatten(key, episode.infos[key])):
        return None
    if isinstance(stored := episode.infos[key], Mapping):
        return np.stack([masks.flatten(action_space, _row(stored, step)) for step in range(count)])
    flat = np.reshape(stored, (count, -1)) != 0
    return flat if flat.shape[1] == sum(spaces.choice_sizes(action_space)) else None


def _steps(episode: Any, observation_space: Any, action_space: Any, masked: bool) -> dict[str, Any]:
    """An episode's rows of each column."""
    seen = {
        column_name("observations", path): spaces.pick(episode.observations, path)
        for path, _ in spaces.leaves(observation_space)
    }
    if masked:
        allowed, size = _masks(episode, action_space), sum(spaces.choice_sizes(action_space))
        if allowed is None and (key := _mask_key(episode)):
            raise UsageError(f"The dataset's 'infos/{key}' does not fit its episode {episode.id}.")
        seen["action_masks"] = np.ones((len(episode.rewards) + 1, size), bool) if allowed is None else allowed
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        **{name: values[:-1] for name, values in seen.items()},
        **{f"next_{name}": values[1:] for name, values in seen.items()},
        **dict(flatten("actions", episode.actions)),
        "rewards": episode.rewards,
        "terminals": episode.terminations,
        "timeouts": np.logical_or(episode.truncations, is_last),
    }


@_without_ghostscript()
def from_dataset(dataset: Any) -> Columns:
    """The columns of a MinariDataset. Its first episode shows whether it has action masks."""
    observation_space, action_space = _readable(dataset.observation_space), dataset.action_space
    spaces.check_supported(action_space, "action")
    if (first := next(iter(dataset.iterate_episodes()), None)) is None:
        raise UsageError("The dataset is empty: it has no episodes.")
    choices = spaces.choice_sizes(action_space)
    key = _mask_key(first) if choices and not spaces.is_masked(observation_space, choices) else None
    masked = key is not None and _masks(first, action_space) is not None
    columns = Columns({}, _described(observation_space, action_space, masked))
    read_key = key if masked else None
    if masked:
        columns.origins = dict.fromkeys(["action_masks", "next_action_masks"], f"infos/{key}")
    elif key:
        columns.notices.append(
            f"'infos/{key}' is not read, so every action counts as allowed. It needs {sum(choices)} flags "
            "for each observation, from the reset's to the last step's."
        )
    columns.left_out.update(
        column_name("observations", path)
        for path, leaf in spaces.leaves(dataset.observation_space)
        if not isinstance(leaf, spaces.LEAVES)
    )
    example = _steps(first, observation_space, action_space, masked)
    layouts = {name: (np.shape(rows)[1:], np.asarray(rows).dtype) for name, rows in example.items()}

    @functools.cache
    @_without_ghostscript()
    def read_all() -> dict[str, np.ndarray]:
        parts: dict[str, list[np.ndarray]] = {name: [] for name in layouts}
        for episode in dataset.iterate_episodes():
            columns.left_out.update(f"infos/{each}" for each in episode.infos or () if each != read_key)
            for name, rows in _steps(episode, observation_space, action_space, masked).items():
                parts[name].append(rows)
        return {name: np.concatenate(parts.pop(name)) for name in layouts}

    columns.fields = {
        name: Column((int(dataset.total_steps), *shape), dtype, lambda name=name: read_all()[name])  # type: ignore[misc]
        for name, (shape, dtype) in layouts.items()
    }
    for name, shape in kept_info.shapes_in(first.infos).items():
        if name != read_key and shape[:1] == (len(first.rewards) + 1,):
            read = functools.partial(_info_of_steps, dataset, name, shape[1:])
            columns.fields[f"infos/{name}"] = Column(
                (int(dataset.total_steps), *shape[1:]), np.dtype(float), read
            )
    return columns


@_without_ghostscript()
def _info_of_steps(dataset: Any, key: str, shape: tuple[int, ...]) -> np.ndarray:
    """An episode's first `info` is its reset's."""
    parts = [
        each.infos[key][1:] if key in (each.infos or ()) else np.zeros((len(each.rewards), *shape))
        for each in dataset.iterate_episodes()
    ]
    return np.concatenate(parts, dtype=float)


def _is_text(stored: Any) -> bool:
    return not isinstance(stored, Mapping) and isinstance(stored[0], bytes)


def _layout(stored: Any) -> gymnasium.Space:
    """A space with the structure, shapes and dtypes of an episode's field, by which Minari can decode it."""
    from PIL import Image

    if isinstance(stored, Mapping):
        parts = {key: Text(1) if _is_text(part) else _layout(part) for key, part in stored.items()}
        if indices := _tuple_keys(parts):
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
    stated = convert.spec_from_description(columns.spaces or {}, with_masks=False)
    observation_space, action_space = (
        convert.space_of(columns, field) if name in missing else getattr(stated, name)
        for name, field in _FIELD_OF_SPACE.items()
    )
    columns.spaces = _described(observation_space, action_space, "action_masks" in columns.fields)
    return columns
