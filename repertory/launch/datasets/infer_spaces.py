"""Infers the observation and action spaces of a run that has a dataset and no environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.envs import masks
from repertory.core.envs.space_json import from_json
from repertory.launch.datasets import convert
from repertory.launch.datasets.dataset_files import Columns
from repertory.launch.lookup.inspect_env import EnvInfo

# An integer observation with a wider range than this is treated as a Box, and not as Discrete.
_MAX_DISCRETE_RANGE = 1000


def _leaf_space(columns: Columns, name: str) -> spaces.Space:
    found = convert.column(columns, name)
    shape, is_discrete = found.shape[1:], found.dtype.kind != "f" and found.shape[1:] in ((), (1,))
    if name != "actions" and not is_discrete:
        return (
            spaces.Box(0, 255, shape, np.uint8)
            if found.dtype == np.uint8
            else spaces.Box(-np.inf, np.inf, shape)
        )
    values = convert.read(columns, name, (shape or (1,)) if found.dtype.kind == "f" else shape)
    if found.dtype.kind == "f":
        return spaces.Box(values.min(axis=0).astype(np.float32), values.max(axis=0).astype(np.float32))
    low, high = np.minimum(values.min(axis=0).astype(int), 0), values.max(axis=0).astype(int)
    if not is_discrete:
        return spaces.MultiDiscrete(high - low + 1, start=low)
    if name != "actions" and high - low > _MAX_DISCRETE_RANGE:
        return spaces.Box(-np.inf, np.inf, shape)
    return spaces.Discrete((high - low).item() + 1, start=low.item())


def _nested_space(columns: Columns, name: str) -> spaces.Space:
    keys = {each[len(name) + 1 :].partition("/")[0] for each in columns.fields if each.startswith(f"{name}/")}
    if not keys:
        return _leaf_space(columns, name)
    parts: dict[str, Any] = {key: _nested_space(columns, f"{name}/{key}") for key in sorted(keys)}
    if keys == set(map(str, range(len(keys)))):
        return spaces.Tuple([parts[str(index)] for index in range(len(keys))])
    return spaces.Dict(parts)


def from_columns(columns: Columns) -> EnvInfo:
    """The spaces that the dataset declares, or else the smallest spaces that hold its data."""
    if (stated := columns.spaces) is not None:
        both = from_json(stated["observation_space"]), from_json(stated["action_space"])
        return EnvInfo(None, *both, masked=stated["takes_mask"])
    convert.check_size(columns)
    observations, actions = _nested_space(columns, "observations"), _leaf_space(columns, "actions")
    if "action_masks" not in columns.fields or not isinstance(actions, spaces.Discrete):
        return EnvInfo(None, observations, actions)
    count = convert.column(columns, "action_masks").shape[-1]
    with_mask = spaces.Dict({masks.KEY: spaces.MultiBinary(count), "observation": observations})
    return EnvInfo(None, with_mask, spaces.Discrete(count, start=actions.start), masked=True)
