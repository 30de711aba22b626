"""How a setting's value may be written as text. The setting's annotation decides which notations apply."""

import collections
import contextlib
import enum
import json
import numbers
import os
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from repertory.launch.settings import annotations

# A notation turns text into a value for pydantic to validate, or raises ValueError.
Notation = Callable[[str], Any]


def _none(text: str) -> None:
    """TOML has no null, so a settings file spells None this way too."""
    if text.lower() != "none":
        raise ValueError(text)


def _commas(text: str) -> list[str]:
    return [part for part in text.strip("[]()").split(",") if part]


# In order of precedence, which decides within a union: for `int | str`, "5" stays text.
# `str` hands the text to pydantic, which itself reads "5" as an int and "yes" as a bool. `float` adds 1e5.
_ALL: tuple[Notation, ...] = (_none, str, json.loads, float, _commas)
_BY_TYPE: dict[tuple[type, ...], tuple[Notation, ...]] = {
    (type(None),): (_none, json.loads),
    (str, bytes, os.PathLike): (str, json.loads),
    (numbers.Number,): (str, json.loads, float),
    (Mapping,): (json.loads,),
    (list, tuple, set, frozenset, collections.deque): (json.loads, _commas),
    (Iterable,): (str, json.loads, _commas),  # Text is itself a Sequence.
}


def _notations(hint: Any) -> set[Notation]:
    """A type that is not in the table, or that has a validator of the user's, may use any notation."""
    if annotations.has_validator(hint):
        return set(_ALL)
    found: set[Notation] = set()
    for member in annotations.alternatives(hint):
        if typing.get_origin(member) is Literal:
            found.update(*(_notations(type(choice)) for choice in typing.get_args(member)))
        elif annotations.is_kind_of(member, enum.Enum):
            found.update([str], *(_notations(type(choice.value)) for choice in member))
        else:
            rows = (row for kinds, row in _BY_TYPE.items() if annotations.is_kind_of(member, *kinds))
            found.update(next(rows, _ALL))
    return found


def candidates(hint: Any, value: Any) -> list[Any]:
    """`value` in each notation that the annotation allows, in order of precedence. It is never empty."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)  # It may be NumPy's.
        return [number, [number]] if _commas in _notations(hint) else [number]  # As in `hidden = 64`.
    if not isinstance(value, str):
        return [value]
    allowed, parsed = _notations(hint), []
    for notation in _ALL:
        if notation in allowed:
            with contextlib.suppress(ValueError):
                parsed.append(value if notation is str else notation(value))
    return parsed or [value]
