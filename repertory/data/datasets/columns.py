"""A dataset as named columns, each with one row for each step, and an account of what became of them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from repertory.core import spaces
from repertory.launch.base import memory_limit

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
_MOST_LISTED = 20
_MAX_TUPLE_PARTS = 16


@dataclasses.dataclass(frozen=True)
class Column:
    """An array's shape and dtype, and a function that reads its data."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


@dataclasses.dataclass
class Columns:
    """A dataset's columns, with what the user should be told about how they were read.

    Attributes:
        fields: by name, such as `observations/position`.
        spaces: the spaces as plain data, if the dataset states them.
        origins: for a field that has another name in the dataset, that name.
        notices: sentences on whatever was changed or looks wrong.
        used: the names of the fields that have been read into a Chunk.
    """

    fields: dict[str, Column]
    spaces: Mapping[str, Any] | None = None
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    notices: list[str] = dataclasses.field(default_factory=list)
    used: set[str] = dataclasses.field(default_factory=set)

    def under(self, *heads: str) -> dict[str, Column]:
        """The columns of these fields, including each part of a nested one."""
        return {name: each for name, each in self.fields.items() if name.partition("/")[0] in heads}

    def account(self) -> list[str]:
        """The notices, after a line that says which fields were read and which were not."""
        used = _listed(
            f"{self.origins[name]} as {name}" if name in self.origins else name for name in self.used
        )
        unused = _listed(self.origins.get(name, name) for name in self.fields.keys() - self.used)
        return [f"Fields used from the dataset: {used}. Not used: {unused or 'none'}.", *self.notices]


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_LISTED
    return ", ".join(ordered[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def column_name(field: str, path: spaces.Path) -> str:
    return "/".join([field, *map(str, path)])


def _is_tuple_observation(value: Any) -> bool:
    """Whether `value` holds the parts of a Tuple space. A long tuple holds rows, as from `zip(*pairs)`."""
    short = isinstance(value, tuple) and len(value) <= _MAX_TUPLE_PARTS
    return short and all(isinstance(part, np.ndarray | Mapping | tuple) for part in value)


def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each array of a nested value, with its column's name."""
    if isinstance(value, Mapping) or _is_tuple_observation(value):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(f"{name}/{key}" if name else str(key), part)
    else:
        yield name, value


def require_memory(size: float, steps: int) -> None:
    """Refuses to load a dataset that needs more bytes than are free."""
    memory_limit.require(size, f"Loading the dataset's {steps:,} steps", free=True)
