"""Spaces as plain data, for the files that describe a policy, a checkpoint or a dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


def _bound(values: np.ndarray) -> Any:
    """A Box's bound as strict JSON, with infinities as strings. A constant bound is stored as one number."""
    flat = [str(value) if value in (np.inf, -np.inf) else value for value in values.ravel().tolist()]
    return flat[:1] if len(set(flat)) == 1 else flat


def to_json(space: Any) -> dict[str, Any]:
    """A space as plain data."""
    fields: dict[str, Any]
    if isinstance(space, spaces.Dict):
        fields = {"type": "Dict", "parts": [[key, to_json(part)] for key, part in space.items()]}
    elif isinstance(space, spaces.Tuple):
        fields = {"type": "Tuple", "parts": [to_json(part) for part in space.spaces]}
    elif isinstance(space, spaces.Box):
        fields = {"type": "Box", "low": _bound(space.low), "high": _bound(space.high)}
    elif isinstance(space, spaces.Discrete):
        fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        fields = {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    else:
        fields = {"type": "MultiBinary"}
    if "parts" not in fields:
        fields.update(shape=[int(size) for size in space.shape], dtype=space.dtype.name)
    return fields


def from_json(fields: Mapping[str, Any]) -> spaces.Space:
    """The inverse of `to_json`."""
    kind = fields["type"]
    if kind == "Dict":
        return spaces.Dict({key: from_json(part) for key, part in fields["parts"]})
    if kind == "Tuple":
        return spaces.Tuple([from_json(part) for part in fields["parts"]])
    shape, dtype = tuple(fields["shape"]), np.dtype(fields["dtype"]).type
    if kind == "Box":
        low, high = (
            np.resize(np.array([float(x) if isinstance(x, str) else x for x in fields[name]], dtype), shape)
            for name in ("low", "high")
        )
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        return spaces.Discrete(fields["n"], start=fields["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(fields["n"], start=fields["start"], dtype=dtype)
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)


def describe_spaces(observation_space: Any, action_space: Any, takes_mask: bool) -> dict[str, Any]:
    """The entries that describe a run's spaces in a policy's or a checkpoint's JSON."""
    observations, actions = to_json(observation_space), to_json(action_space)
    return {"observation_space": observations, "action_space": actions, "takes_mask": takes_mask}
