"""The keys of each step's `info` that are stored with the step, for a loss to read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Shapes = Mapping[str, tuple[int, ...]]


def shapes_in(info: Any) -> dict[str, tuple[int, ...]]:
    """The shape of each number, or array or list of numbers, at the top level of an `info`."""
    found = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        try:
            array = np.asarray(value)
        except Exception:  # An `info` may hold anything.
            continue
        if isinstance(key, str) and array.dtype.kind in "biuf":
            found[key] = array.shape
    return found


def _fitted(key: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.asarray(value, np.float32).reshape(shape)
    except (TypeError, ValueError):
        raise ValueError(f"info[{key!r}] is {value!r}, where numbers of shape {shape} are needed.") from None


def write(arrays: Sequence[np.ndarray], keys: Sequence[str], row: int, info: Any) -> None:
    """Copies one step's values into a row of each key's array. A key that the step lacks gives zeros."""
    for array, key in zip(arrays, keys, strict=True):
        value = info.get(key) if info else None
        array[row] = 0 if value is None else _fitted(key, value, array.shape[1:])


def write_batch(arrays: Sequence[np.ndarray], keys: Sequence[str], info: Mapping[str, Any]) -> None:
    """Does the same for a vector environment's `info`, in which `_key` says which members have `key`."""
    for array, key in zip(arrays, keys, strict=True):
        values: Any = info.get(key)
        if getattr(values, "dtype", None) == np.dtype(object):  # Gymnasium's form for lists.
            for row, value in enumerate(values):
                write([array], [key], row, {key: value})
        else:
            array[...] = 0 if values is None else _fitted(key, values, array.shape)
        if (has_key := info.get(f"_{key}")) is not None:
            array[~np.asarray(has_key, bool)] = 0
