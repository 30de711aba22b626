"""Turns a saved replay buffer into one row for each step: it may be partly filled, with a column per env."""

import functools
import math
from collections.abc import Callable

import numpy as np

from repertory.core.errors import UsageError
from repertory.data.datasets.columns import FIELDS, Column, Columns, require_memory

BY_ENV_CURE = (
    "Put each environment's steps one after another, as `array.swapaxes(0, 1).reshape(-1, *array.shape[2:])` "
    "does, and set 'timeouts' at the last step of each."
)
_PER_STEP = ("rewards", "terminals", "timeouts")


def _change_all(
    columns: Columns,
    shape: Callable[[tuple[int, ...]], tuple[int, ...]],
    change: Callable[[np.ndarray], np.ndarray],
) -> None:
    def read(column: Column) -> np.ndarray:
        return change(column.read())

    for name, column in columns.under(*FIELDS).items():
        columns.fields[name] = Column(shape(column.shape), column.dtype, functools.partial(read, column))


def _drop_unfilled_rows(columns: Columns, sequences: int) -> None:
    """Drops the rows at the end of each sequence in which every field is zero, unless all rows are so."""
    fields = sorted(columns.under(*FIELDS).values(), key=lambda column: math.prod(column.shape))
    filled = np.zeros(fields[0].shape[0], bool).reshape(sequences, -1)
    for column in fields:  # The smallest come first, since they usually show that a buffer is full.
        values = column.read()
        filled |= values.any(axis=tuple(range(1, values.ndim))).reshape(filled.shape)
        if filled[:, -1].all():
            return
    kept = np.logical_or.accumulate(filled[:, ::-1], axis=1)[:, ::-1].ravel()
    count, observations = int(kept.sum()), columns.under("observations").values()
    # In a discrete task, a single row of zeros may well be a real step.
    has_vectors = any(each.dtype.kind == "f" and math.prod(each.shape[1:]) > 1 for each in observations)
    if count and (len(kept) - count > 1 or has_vectors):
        _change_all(columns, lambda shape: (count, *shape[1:]), lambda values: values[kept])
        columns.notices.append(
            f"{len(kept) - count:,} of the dataset's {len(kept):,} rows are all zeros and have no step after "
            "them, as in padding or a buffer that was never filled. They are left out."
        )


def _steps_axis(columns: Columns) -> int:
    """Which of the first two axes is time: the one along which each next observation is the next row's."""
    name, after = next(iter(columns.under("next_observations").items()))
    before = columns.fields.get(name.removeprefix("next_"))
    if before is None or before.shape != after.shape:
        return 0  # The mismatch is reported with the other checks of the fields.
    now, following = before.read(), after.read()
    rest = tuple(range(2, now.ndim))
    is_real = following.any(axis=rest)  # Padding matches padding along both axes.
    down = (following[:-1] == now[1:]).all(axis=rest) & is_real[:-1]
    across = (following[:, :-1] == now[:, 1:]).all(axis=rest) & is_real[:, :-1]
    return int(across.sum() > down.sum())


def _flatten_envs(columns: Columns) -> int:
    """Puts sequences that lie side by side one after another, and returns how many there are."""
    fields = columns.under(*FIELDS)
    leading = {column.shape[:2] for column in fields.values()}
    per_step = columns.under(*_PER_STEP)
    if len(leading) != 1 or len(shape := leading.pop()) != 2 or not per_step:
        return 1
    if shape[1] == 1:  # This is a buffer of one env only if the actions have an axis to spare.
        if all(len(each.shape) > 2 for each in columns.under("actions", "observations").values()):
            _change_all(columns, lambda shape: (shape[0], *shape[2:]), lambda values: values[:, 0])
        return 1
    if any(math.prod(each.shape[2:]) != 1 for each in per_step.values()):
        return 1
    if not columns.under("next_observations"):
        raise UsageError(
            f"The dataset's {next(iter(per_step))!r} has shape {shape}, which could be (steps, envs) or "
            f"(episodes, steps). Add 'next_observations', which tell them apart. "
            f"Or, for (steps, envs): {BY_ENV_CURE}"
        )
    axis = _steps_axis(columns)
    _change_all(
        columns,
        lambda shape: (shape[0] * shape[1], *shape[2:]),
        lambda values: values.swapaxes(axis, 1).reshape(-1, *values.shape[2:]),
    )
    columns.notices.append(
        f"The dataset's arrays hold {shape[1 - axis]:,} sequences of {shape[axis]:,} steps side by side, "
        "and are read one sequence after another."
    )
    return shape[1 - axis]


def to_steps(columns: Columns) -> None:
    """Rearranges the columns if they are a buffer's. Columns that are not even consistent are left alone."""
    fields = columns.under(*FIELDS).values()
    lengths = {column.shape[:1] for column in fields}
    if (
        columns.spaces is not None
        or len(lengths) != 1
        or any(each.dtype.kind not in "biuf" for each in fields)
    ):
        return
    if steps := sum(lengths.pop()):
        require_memory(sum(math.prod(each.shape) * each.dtype.itemsize for each in fields), steps)
        _drop_unfilled_rows(columns, sequences=_flatten_envs(columns))
