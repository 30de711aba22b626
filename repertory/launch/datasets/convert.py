"""Checks a dataset's columns against the spaces, and converts them to a Chunk like an actor's."""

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
# These names do not say reliably whether an episode terminated or was truncated.
_AMBIGUOUS_END_FIELDS = {"done", "dones", "terminal", "is_terminal", "is_last", "timeout", "episode_starts"}
# An action may exceed a bound by this fraction of the bound's size, since saving may have rounded it.
_BOUND_TOLERANCE = 1e-5


def observation_column(path: Path, masked: bool) -> str:
    """The name of the column that holds the leaf at `path` of the observation space."""
    if not masked:
        return column_name("observations", path)
    return "action_masks" if path[0] == masks.KEY else column_name("observations", path[1:])


def column(columns: Columns, name: str) -> Column:
    """Returns a column, after checking that it exists, holds numbers and has one row for each action."""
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
            f"The dataset's {name!r} holds {holds}. It needs an array of numbers with a row for each step."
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


def _refuse_rows(name: str, bad: np.ndarray, values: np.ndarray, problem: str) -> None:
    """Raises a UsageError that shows the first row in which `bad` is true, if there is one."""
    if bad.any():
        row = int(np.argmax(bad.reshape(len(bad), -1).any(axis=1)))
        shown = np.array2string(values[row].ravel(), threshold=8, max_line_width=999)
        raise UsageError(f"The dataset's {name!r} {problem} at row {row}: {shown}.")


def read(columns: Columns, name: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Reads a column whose rows have `shape`. It refuses values that are not finite as float32."""
    values = _check_shape(columns, name, shape).read().reshape(-1, *shape)
    if values.dtype.kind == "f":
        limit = min(float(np.finfo(np.float32).max), float(np.finfo(values.dtype).max))
        _refuse_rows(name, ~((values >= -limit) & (values <= limit)), values, "has NaN or infinity")
    return values


def _integer_bounds(space: Any) -> tuple[Any, Any]:
    """The lowest and the highest value in a space of integers."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def _check_inside(name: str, values: np.ndarray, space: Any, check_floats: bool) -> None:
    """Refuses values outside a space.

    Floats are checked only with `check_floats`, because observations often exceed their declared bounds.
    """
    outside = f"is outside {' '.join(str(space).split())}"
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        if check_floats:
            low, high = space.low.astype(float), space.high.astype(float)
            size = np.maximum(*(np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) for bound in (low, high)))
            tolerance = size * (1e-3 if values.dtype == np.float16 else _BOUND_TOLERANCE)
            low, high = low - tolerance, high + tolerance
            _refuse_rows(name, (values < low) | (values > high), values, outside)
        return
    low, high = _integer_bounds(space)
    whole = values == np.rint(values) if values.dtype.kind == "f" else np.True_
    _refuse_rows(name, (values < low) | (values > high) | ~whole, values, outside)


def _read_booleans(columns: Columns, name: str) -> np.ndarray:
    values = read(columns, name)
    _refuse_rows(name, (values != 0) & (values != 1), values, "is neither 0 nor 1")
    return values != 0


def _observations(columns: Columns, env_info: EnvInfo, prefix: str, count: int) -> list[np.ndarray]:
    """One array for each leaf of the observation space, in the form that agents receive."""
    arrays, seen = [], Observations(env_info.observation_space).seen
    for (path, declared), (_, leaf) in zip(leaves(env_info.observation_space), leaves(seen), strict=True):
        name = prefix + observation_column(path, env_info.masked)
        if name.endswith("action_masks") and name not in columns.fields:
            arrays.append(np.ones((count, *leaf.shape), leaf.dtype))
            continue
        values = read(columns, name, leaf.shape)
        _check_inside(name, values, declared, check_floats=False)
        start = getattr(declared, "start", 0)
        arrays.append((values - start if np.any(start) else values).astype(leaf.dtype, copy=False))
    return arrays


def check_size(columns: Columns, env_info: EnvInfo | None = None) -> None:
    """Refuses a dataset that would not fit in the free memory, before any of it is read.

    The estimate counts three copies of the data: as read, as converted and in the Chunk. It adds about 60
    bytes for each step's flags and indices.
    """
    steps = column(columns, "actions").shape[0]
    observation_leaves = leaves(env_info.observation_space) if env_info else ()
    one_byte_columns = {
        observation_column(path, bool(env_info and env_info.masked))
        for path, leaf in observation_leaves
        if leaf.dtype.itemsize == 1
    }
    needed = 60 * steps
    for name, each in columns.fields.items():
        if name.partition("/")[0] in FIELDS:
            small = name.removeprefix("next_") in one_byte_columns or env_info is None
            needed += math.prod(each.shape) * (
                each.dtype.itemsize + (20 if name == "actions" else 2 if small else 8)
            )
    memory_limit.require(needed, f"Loading the dataset's {steps:,} steps", free=True)


def _episode_ends(columns: Columns, needs: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Two masks over the steps: those that terminate an episode, and those that end one in any way."""
    has, never = columns.fields.keys(), np.zeros(column(columns, "actions").shape[0], bool)
    unread = sorted(has & _AMBIGUOUS_END_FIELDS)
    if unread and not has >= {"terminals", "timeouts"}:
        raise UsageError(
            f"The dataset has {unread[0]!r}, which is not read. Give 'terminals' for episodes that "
            "terminate, and 'timeouts' for those that are cut short."
        )
    has_no_episodes = not (needs or has & {"rewards", "timeouts", "terminals"})
    terminal = never if has_no_episodes else _read_booleans(columns, "terminals")
    ends = terminal | (_read_booleans(columns, "timeouts") if "timeouts" in has else never)
    ends[-1] = True
    return terminal, ends


def to_chunk(columns: Columns, env_info: EnvInfo, needs: Collection[str]) -> Chunk:
    """The whole dataset as one sequence, with no batch dimension.

    Each episode's last observation has a row of its own. `needs` names the optional fields that the agent
    requires, which may be "rewards" and "terminals".
    """
    check_size(columns, env_info)
    has, space = columns.fields.keys(), env_info.action_space
    actions = read(columns, "actions", space.shape or ())
    _check_inside("actions", actions, space, check_floats=True)
    count, encoded = len(actions), Actions(space).encode(actions)
    obs = _observations(columns, env_info, "", count)
    if env_info.masked:  # The mask is the first leaf.
        _refuse_rows(
            "actions", obs[0][np.arange(count), encoded] == 0, actions, "is forbidden by 'action_masks'"
        )
    rewards = read(columns, "rewards") if "rewards" in {*needs, *has} else np.zeros(count, np.float32)
    terminal, ends = _episode_ends(columns, needs)
    if any(name.partition("/")[0] == "next_observations" for name in has):
        following = _observations(columns, env_info, "next_", count)
        # A step also ends an episode if the next row does not continue from it, as in shuffled transitions.
        for now, after in list(zip(obs, following, strict=True))[env_info.masked :]:
            ends[:-1] |= (after[:-1] != now[1:]).any(axis=tuple(range(1, now.ndim)))
        adds_row = ends
    else:
        # No target bootstraps from the observation after a termination, so any value can stand in for it.
        # After a time limit the next observation is unknown, so the episode's last row is used only as the
        # next observation of the step before it.
        following, adds_row = obs, terminal
    rows = np.arange(count) + np.cumsum(adds_row) - adds_row
    total = count + int(adds_row.sum())

    def to_rows(values: np.ndarray, last: np.ndarray | None = None) -> np.ndarray:
        """Puts each step's value in its row, and `last` in the extra row that follows an episode."""
        placed = np.zeros((total, *values.shape[1:]), values.dtype)
        placed[rows] = values
        if last is not None:
            placed[rows[adds_row] + 1] = last[adds_row]
        return placed

    first = to_rows(np.roll(ends, 1))
    is_step = ~first[1:]
    if not is_step.any():
        raise UsageError("The dataset has no step with a known next observation. Add 'next_observations'.")
    return Chunk(
        obs=Observations(env_info.observation_space).nest(
            [to_rows(*pair) for pair in zip(obs, following, strict=True)]
        ),
        first=first,
        action=to_rows(encoded)[:-1],
        reward=to_rows(rewards.astype(np.float32))[:-1] * is_step,
        terminal=to_rows(terminal)[:-1],
        extras=(),
        weight=None,
        carry=None,
    )
