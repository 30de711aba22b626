"""Checks a dataset's columns against the spaces, and lays them out as actors lay out their own steps."""

import difflib
import math
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.chunk import Chunk
from repertory.core.envs import masks
from repertory.core.envs.spaces import Actions, Observations, Path, leaves
from repertory.core.errors import UsageError
from repertory.launch.base import memory_limit
from repertory.launch.datasets.dataset_files import Column, Columns, column_name
from repertory.launch.lookup.inspect_env import EnvInfo

FIELDS = (
    "observations",
    "next_observations",
    "action_masks",
    "next_action_masks",
    "actions",
    "rewards",
    "terminals",
    "timeouts",
)
_AMBIGUOUS = {"done", "dones", "terminal", "is_terminal", "is_last", "timeout", "episode_starts"}
_SLACK = 1e-5  # Of a bound's size, for actions that were rounded on their way to the file.


def observation_column(path: Path, masked: bool) -> str:
    if not masked:
        return column_name("observations", path)
    return "action_masks" if path[0] == masks.KEY else column_name("observations", path[1:])


def column(columns: Columns, name: str) -> Column:
    """It exists, holds numbers, and has a row for each action."""
    if name not in columns.fields:
        near = difflib.get_close_matches(name, set(columns.fields) - set(FIELDS), n=1, cutoff=0.4)
        hint = (
            f"Is it {near[0]!r}?"
            if near
            else f"It has: {', '.join(sorted(columns.fields)[:12]) or 'nothing'}."
        )
        raise UsageError(f"The dataset has no field {name!r}. {hint}")
    found = columns.fields[name]
    if found.dtype.kind not in "biuf" or not found.shape:
        holds = (
            "Python objects, which are never unpickled"
            if found.dtype.hasobject
            else f"{found.dtype}{list(found.shape)}"
        )
        raise UsageError(
            f"The dataset's {name!r} holds {holds}. It needs one array of numbers, with a row a step."
        )
    if name != "actions" and found.shape[0] != (count := column(columns, "actions").shape[0]):
        raise UsageError(f"The dataset's {name!r} has {found.shape[0]:,} rows, and 'actions' has {count:,}.")
    if not found.shape[0]:
        raise UsageError(f"The dataset is empty: {name!r} has no rows.")
    return found


def _check_shape(columns: Columns, name: str, shape: tuple[int, ...]) -> Column:
    found = column(columns, name)
    if [size for size in found.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise UsageError(
            f"The dataset's {name!r} has rows of shape {found.shape[1:]}, where {shape} is needed."
        )
    return found


def _refuse(name: str, bad: np.ndarray, values: np.ndarray, problem: str) -> None:
    if bad.any():
        row = int(np.argmax(bad.reshape(len(bad), -1).any(axis=1)))
        shown = np.array2string(values[row].ravel(), threshold=8, max_line_width=999)
        raise UsageError(f"The dataset's {name!r} {problem} at row {row}: {shown}.")


def read(columns: Columns, name: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    values = _check_shape(columns, name, shape).read().reshape(-1, *shape)
    if values.dtype.kind == "f":
        limit = min(float(np.finfo(np.float32).max), float(np.finfo(values.dtype).max))
        _refuse(name, ~((values >= -limit) & (values <= limit)), values, "has NaN or infinity")
    return values


def _range(space: Any) -> tuple[Any, Any]:
    """The least and the most of a space of whole numbers."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def _check_inside(name: str, values: np.ndarray, space: Any, bounded: bool) -> None:
    """Floats are held to their bounds only if `bounded`, since observations often stray from theirs."""
    outside = f"is outside {' '.join(str(space).split())}"
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        if bounded:
            low, high = space.low.astype(float), space.high.astype(float)
            size = np.maximum(*(np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) for bound in (low, high)))
            slack = size * (1e-3 if values.dtype == np.float16 else _SLACK)
            low, high = low - slack, high + slack
            _refuse(name, (values < low) | (values > high), values, outside)
        return
    low, high = _range(space)
    whole = values == np.rint(values) if values.dtype.kind == "f" else np.True_
    _refuse(name, (values < low) | (values > high) | ~whole, values, outside)


def _flags(columns: Columns, name: str) -> np.ndarray:
    values = read(columns, name)
    _refuse(name, (values != 0) & (values != 1), values, "is neither 0 nor 1")
    return values != 0


def _observations(columns: Columns, env_info: EnvInfo, prefix: str, count: int) -> list[np.ndarray]:
    """One array for each leaf of the space, as agents see them."""
    arrays, seen = [], Observations(env_info.observation_space).seen
    for (path, own), (_, leaf) in zip(leaves(env_info.observation_space), leaves(seen), strict=True):
        name = prefix + observation_column(path, env_info.masked)
        if name.endswith("action_masks") and name not in columns.fields:
            arrays.append(np.ones((count, *leaf.shape), leaf.dtype))
            continue
        values = read(columns, name, leaf.shape)
        _check_inside(name, values, own, bounded=False)
        start = getattr(own, "start", 0)
        arrays.append((values - start if np.any(start) else values).astype(leaf.dtype, copy=False))
    return arrays


def check_size(columns: Columns, env_info: EnvInfo | None = None) -> None:
    """As read, as converted and as laid out, with some sixty bytes a step of flags and indices."""
    steps = column(columns, "actions").shape[0]
    spaces_ = leaves(env_info.observation_space) if env_info else ()
    bytes_ = {
        observation_column(path, bool(env_info and env_info.masked))
        for path, leaf in spaces_
        if leaf.dtype.itemsize == 1
    }
    needed = 60 * steps
    for name, each in columns.fields.items():
        if name.partition("/")[0] in FIELDS:
            small = name.removeprefix("next_") in bytes_ or env_info is None
            needed += math.prod(each.shape) * (
                each.dtype.itemsize + (20 if name == "actions" else 2 if small else 8)
            )
    memory_limit.require(needed, f"Loading the dataset's {steps:,} steps", free=True)


def _ends(columns: Columns, needs: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Flags for the steps that terminate an episode, and for all that end one."""
    has, never = columns.fields.keys(), np.zeros(column(columns, "actions").shape[0], bool)
    unread = sorted(has & _AMBIGUOUS)
    if unread and not has >= {"terminals", "timeouts"}:
        raise UsageError(
            f"The dataset has {unread[0]!r}, which is not read. Give 'terminals' for episodes that "
            "terminate, and 'timeouts' for those that are cut short."
        )
    bare = not (needs or has & {"rewards", "timeouts", "terminals"})
    terminal = never if bare else _flags(columns, "terminals")
    ends = terminal | (_flags(columns, "timeouts") if "timeouts" in has else never)
    ends[-1] = True
    return terminal, ends


def to_chunk(columns: Columns, env_info: EnvInfo, needs: Collection[str]) -> Chunk:
    """All of the data as one stretch, with no batch dimension. Each episode's last observation has a row.

    `needs` may name "rewards" and "terminals".
    """
    check_size(columns, env_info)
    has, space = columns.fields.keys(), env_info.action_space
    actions = read(columns, "actions", space.shape or ())
    _check_inside("actions", actions, space, bounded=True)
    count, encoded = len(actions), Actions(space).encode(actions)
    obs = _observations(columns, env_info, "", count)
    if env_info.masked:  # The mask is the first leaf.
        _refuse("actions", obs[0][np.arange(count), encoded] == 0, actions, "is forbidden by 'action_masks'")
    rewards = read(columns, "rewards") if "rewards" in {*needs, *has} else np.zeros(count, np.float32)
    terminal, ends = _ends(columns, needs)
    if any(name.partition("/")[0] == "next_observations" for name in has):
        following = _observations(columns, env_info, "next_", count)
        # As where transitions were shuffled.
        for now, after in list(zip(obs, following, strict=True))[env_info.masked :]:
            ends[:-1] |= (after[:-1] != now[1:]).any(axis=tuple(range(1, now.ndim)))
        extended = ends
    else:
        # Nothing follows a termination, so any observation will do. At a time limit the successor is
        # unknown, so the last row gives its observation and no step.
        following, extended = obs, terminal
    rows = np.arange(count) + np.cumsum(extended) - extended
    total = count + int(extended.sum())

    def spread(values: np.ndarray, last: np.ndarray | None = None) -> np.ndarray:
        laid = np.zeros((total, *values.shape[1:]), values.dtype)
        laid[rows] = values
        if last is not None:
            laid[rows[extended] + 1] = last[extended]
        return laid

    first = spread(np.roll(ends, 1))
    real = ~first[1:]
    if not real.any():
        raise UsageError("The dataset has no step with a known next observation. Add 'next_observations'.")
    return Chunk(
        obs=Observations(env_info.observation_space).nest(
            [spread(*pair) for pair in zip(obs, following, strict=True)]
        ),
        first=first,
        action=spread(encoded)[:-1],
        reward=spread(rewards.astype(np.float32))[:-1] * real,
        terminal=spread(terminal)[:-1],
        extras=(),
        weight=None,
        carry=None,
    )
