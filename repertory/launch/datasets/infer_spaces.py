"""Infers the observation and action spaces of a run that has a dataset and no environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.errors import UsageError
from repertory.data.datasets import convert
from repertory.data.datasets.buffers import BY_ENV_CURE
from repertory.data.datasets.columns import Columns
from repertory.envs import masks
from repertory.envs.actions import choice_sizes
from repertory.envs.space_json import from_json
from repertory.envs.spec import EnvInfo

# An integer observation with a wider range than this is treated as a Box, and not as Discrete.
_MAX_DISCRETE_RANGE = 1000


def _leaf_space(columns: Columns, name: str) -> spaces.Space:
    found = convert.column(columns, name)
    shape, is_discrete = found.shape[1:], found.dtype.kind != "f" and found.shape[1:] in ((), (1,))
    is_action = name.partition("/")[0] == "actions"
    if not (is_action or is_discrete):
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
    if not is_action and high - low > _MAX_DISCRETE_RANGE:
        return spaces.Box(-np.inf, np.inf, shape)
    return spaces.Discrete((high - low).item() + 1, start=low.item())


def space_of(columns: Columns, name: str) -> spaces.Space:
    """The smallest space that holds the field `observations` or `actions`."""
    keys = {each[len(name) + 1 :].partition("/")[0] for each in columns.fields if each.startswith(f"{name}/")}
    if not keys:
        return _leaf_space(columns, name)
    parts: dict[str, Any] = {key: space_of(columns, f"{name}/{key}") for key in sorted(keys)}
    if keys == set(map(str, range(len(keys)))):
        return spaces.Tuple([parts[str(index)] for index in range(len(keys))])
    return spaces.Dict(parts)


def _refuse_a_column_for_each_env(columns: Columns) -> None:
    """With no flags and no environment, nothing says whether a second axis counts environments."""
    observations, actions = columns.under("observations").values(), columns.under("actions").values()
    second_axes = {each.shape[1:2] for each in (*observations, *actions)}
    if (
        len(second_axes) != 1
        or second_axes <= {(), (1,)}
        or columns.under("rewards", "terminals", "timeouts")
    ):
        return
    # A stack of observations may well be as deep as a continuous action is wide.
    actions_fit = any(len(each.shape) > 2 or each.dtype.kind != "f" for each in actions)
    if actions_fit and any(len(each.shape) > 2 for each in observations):
        raise UsageError(
            f"The dataset's observations and actions both have a second axis of {second_axes.pop()[0]}, "
            f"as if laid out as (steps, envs). {BY_ENV_CURE} "
            "If each row is one step, give the environment, or 'terminals'."
        )


def from_description(described: Mapping[str, Any], with_masks: bool = True) -> EnvInfo:
    """The spaces that a dataset or a checkpoint states."""
    observations: Any = from_json(described["observation_space"])
    masked = described["takes_mask"] and with_masks
    if described["takes_mask"] and not with_masks:
        observations = observations["observation"]
    return EnvInfo(None, observations, from_json(described["action_space"]), masked=masked)


def from_columns(columns: Columns, with_masks: bool = True) -> EnvInfo:
    """The spaces that the dataset declares, or else the smallest spaces that hold its data."""
    if columns.spaces is not None:
        return from_description(columns.spaces, with_masks)
    convert.check_size(columns)
    _refuse_a_column_for_each_env(columns)
    observations, actions = space_of(columns, "observations"), space_of(columns, "actions")
    if not (with_masks and "action_masks" in columns.fields and choice_sizes(actions)):
        return EnvInfo(None, observations, actions)
    count = convert.column(columns, "action_masks").shape[-1]
    if isinstance(actions, spaces.Discrete):  # The data need not use every action.
        actions = spaces.Discrete(count, start=actions.start)
    elif count != sum(choice_sizes(actions)):
        raise UsageError(
            f"The dataset's 'action_masks' has {count} flags, and its actions show only "
            f"{sum(choice_sizes(actions))} options. Give the environment, which states its action space."
        )
    return EnvInfo(None, masks.folded_space(observations, actions), actions, masked=True)
