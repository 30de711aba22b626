"""JAX's 64-bit mode. A run may have had it on, and be opened by a process that has it off, or the reverse."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.experimental
import numpy as np

_NARROWER = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32, "complex128": np.complex64}
_SWITCH: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # jax 0.6 has it in the latter.


@contextlib.contextmanager
def mode(is_on: bool) -> Iterator[None]:
    """Sets the mode for this thread. It holds even if the user's code changes JAX's option meanwhile."""
    with _SWITCH.enable_x64(is_on):
        yield


@contextlib.contextmanager
def turned_on() -> Iterator[None]:
    """Turns the mode on for every thread, and so for the nodes that are started meanwhile."""
    before = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def is_needed_for(arrays: Iterable[Any]) -> bool:
    """Whether any of these arrays, or shapes of arrays, has a dtype that JAX has only in 64-bit mode."""
    return any(each.dtype.name in _NARROWER for each in arrays)


def narrowed(dtype: Any) -> Any:
    """The dtype that JAX uses in the place of this one while the mode is off."""
    return np.dtype(_NARROWER[dtype.name]) if dtype.name in _NARROWER else dtype


def with_width(array: Any, dtype: Any) -> Any:
    """Converts an array that was saved in the other mode. Any other difference of dtype is left as it is."""
    return array.astype(dtype) if array.dtype != dtype and narrowed(array.dtype) == narrowed(dtype) else array
