"""Reads a dataset's columns, and refuses a wrong shape or value by its field and its row."""

import difflib
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.core.errors import UsageError
from repertory.core.spaces import describe
from repertory.data.datasets.columns import BY_ENV_CURE, FIELDS, Column, Columns

# A recorded action may exceed a bound by this share of its range, through rounding or noise that was added
# before the environment clipped it. Actions further out are more likely to be in other units.
_MOST_EXCESS = 0.1
# Rounding, as a share of a bound's size. It is float16's.
_ROUNDING = 1e-3


def _first_action(columns: Columns) -> str:
    """The name of the actions' column, or of the first one for a Dict or a Tuple."""
    return min(columns.under("actions"), default="actions")


def count_steps(columns: Columns) -> int:
    return column(columns, _first_action(columns)).shape[0]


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
    if name != (actions := _first_action(columns)) and found.shape[0] != (count := count_steps(columns)):
        raise UsageError(
            f"The dataset's {name!r} has {found.shape[0]:,} rows, and {actions!r} has {count:,}."
        )
    if not found.shape[0]:
        raise UsageError(f"The dataset is empty: {name!r} has no rows.")
    return found


def _check_shape(columns: Columns, name: str, shape: tuple[int, ...]) -> Column:
    found = column(columns, name)
    has, needs = ([size for size in each if size != 1] for each in (found.shape[1:], shape))
    if has != needs:
        raise UsageError(
            f"The dataset's {name!r} has rows of shape {found.shape[1:]}, where {shape} is needed."
            + f" If the arrays are laid out as (steps, envs): {BY_ENV_CURE}" * (has[1:] == needs)
        )
    return found


def refuse_rows(name: str, bad: np.ndarray, values: np.ndarray, problem: str, cure: str = "") -> None:
    """Raises a UsageError that shows the first row in which `bad` is true, if there is one."""
    if bad.any():
        row = int(np.argmax(bad.reshape(len(bad), -1).any(axis=1)))
        shown = np.array2string(values[row].ravel(), threshold=8, max_line_width=999)
        raise UsageError(f"The dataset's {name!r} {problem} at row {row}: {shown}.{cure}")


def read(columns: Columns, name: str, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Reads a column whose rows have `shape`. It refuses values that are not finite as float32."""
    values = _check_shape(columns, name, shape).read().reshape(-1, *shape)
    columns.used.add(name)
    if values.dtype.kind == "f":
        limit = min(float(np.finfo(np.float32).max), float(np.finfo(values.dtype).max))
        refuse_rows(name, ~((values >= -limit) & (values <= limit)), values, "has NaN or infinity")
    return values


def _integer_bounds(space: Any) -> tuple[Any, Any]:
    """The lowest and the highest value in a space of integers."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def is_float_box(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.low.dtype.kind == "f"


def check_integers(name: str, values: np.ndarray, space: Any) -> None:
    """Refuses values outside a space of integers. Floats pass: observations often exceed their bounds."""
    if not is_float_box(space):
        low, high = _integer_bounds(space)
        whole = values == np.rint(values) if values.dtype.kind == "f" else np.True_
        refuse_rows(name, (values < low) | (values > high) | ~whole, values, f"is outside {describe(space)}")


def clipped(columns: Columns, name: str, values: np.ndarray, space: Any) -> np.ndarray:
    """Clips continuous actions that are just outside their bounds, as a policy's own are clipped."""
    low, high = space.low.astype(float), space.high.astype(float)
    if not ((values < low) | (values > high)).any():
        return values

    def beyond(margin: np.ndarray) -> np.ndarray:
        return (values < low - margin) | (values > high + margin)

    size = np.maximum(*(np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) for bound in (low, high)))
    extent = np.where(np.isfinite(high - low), high - low, np.maximum(size, 1))
    problem = f"is outside {describe(space)}, by more than {_MOST_EXCESS:.0%} of its range,"
    cure = " Rescale the actions if they are in other units. Clip them if the environment did."
    refuse_rows(name, beyond(_ROUNDING * size + _MOST_EXCESS * extent), values, problem, cure)
    if count := int(beyond(_ROUNDING * size).reshape(len(values), -1).any(axis=1).sum()):
        columns.notices.append(
            f"In {count:,} of {len(values):,} steps, {name!r} is just outside its bounds, and is clipped."
        )
    return np.clip(values, space.low, space.high)


def read_booleans(columns: Columns, name: str) -> np.ndarray:
    values = read(columns, name)
    refuse_rows(name, (values != 0) & (values != 1), values, "is neither 0 nor 1")
    return values != 0
