"""Parses and validates the values of a settings dataclass, given as text or as Python objects.

A field's annotation decides which notations its text may use, and pydantic validates the parsed value.
"""

import collections
import contextlib
import dataclasses
import enum
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from repertory.core.errors import UsageError, one_line, suggest

T = TypeVar("T")


def hints(settings: Any) -> dict[str, Any]:
    """The annotation of each field of a dataclass instance."""
    try:
        found = typing.get_type_hints(type(settings), include_extras=True)
    except NameError as error:
        raise UsageError(f"Cannot read the annotations of {type(settings).__name__}: {error}.") from error
    return {field.name: found[field.name] for field in dataclasses.fields(settings) if field.init}


def alternatives(hint: Any) -> list[Any]:
    """The types that an annotation allows: the members of a union, each without its `Annotated`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in arguments for each in alternatives(member)]
    return [hint]


def metadata(hint: Any) -> tuple[Any, ...]:
    """What follows the type inside `Annotated`."""
    return typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ()


def is_kind_of(hint: Any, *classes: type) -> bool:
    """Like `issubclass`, but it accepts any annotation, such as `tuple[int, ...]`."""
    base = typing.get_origin(hint) or hint
    return isinstance(base, type) and issubclass(base, classes)


def _has_validator(hint: Any) -> bool:
    """Whether an annotation, or a member of its union, carries something like pydantic's BeforeValidator."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        is_validator = (hasattr(note, "__get_pydantic_core_schema__") for note in arguments[1:])
        return any(is_validator) or _has_validator(arguments[0])
    return origin in (typing.Union, types.UnionType) and any(map(_has_validator, arguments))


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
    if _has_validator(hint):
        return set(_ALL)
    found: set[Notation] = set()
    for member in alternatives(hint):
        if typing.get_origin(member) is Literal:
            found.update(*(_notations(type(choice)) for choice in typing.get_args(member)))
        elif is_kind_of(member, enum.Enum):
            found.update([str], *(_notations(type(choice.value)) for choice in member))
        else:
            rows = (row for kinds, row in _BY_TYPE.items() if is_kind_of(member, *kinds))
            found.update(next(rows, _ALL))
    return found


def text_candidates(hint: Any, value: Any) -> list[Any]:
    """Parses `value` in each notation that the annotation allows. Returns one or more results, best first."""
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


def spell(value: Any) -> str:
    """Formats a value as it would be typed on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def convert(name: str, hint: Any, value: Any) -> Any:
    """Converts `value` to the annotated type, or raises a UsageError that says what the setting takes."""
    adapter = pydantic.TypeAdapter(hint, config=pydantic.ConfigDict(arbitrary_types_allowed=True))
    problems = []
    for candidate in text_candidates(hint, value):
        try:
            converted = adapter.validate_python(candidate)
        except pydantic.ValidationError as error:
            problems.append(error.errors()[0])
            continue
        if isinstance(candidate, bool) and not isinstance(converted, bool):
            raise UsageError(f"{name} should be a number, not {value!r}.")
        if isinstance(converted, float) and not math.isfinite(converted):
            raise UsageError(f"{name} should be a finite number, not {value!r}.")
        return converted
    # An error with a context names a limit or the choices, so it helps more than one about the type.
    problem = next((each for each in problems if "ctx" in each or each["type"] == "missing"), problems[0])
    if problem["type"] == "missing":  # Such as one number for a pair.
        raise UsageError(f"{name} needs more values than {value!r}.")
    requirement = problem["msg"].removeprefix("Input ").partition(", unable to")[0]
    raise UsageError(f"{name} {requirement}, not {value!r}.")


def override(settings: T, values: Mapping[str, Any], prefix: str = "", where: str = "") -> T:
    """A copy of a settings dataclass with `values` checked and applied. A hyphen may stand for `_`."""
    known = hints(settings)
    changes: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in known:
            hint = suggest(prefix + name, [prefix + each for each in known])
            raise UsageError(f"{where}Unknown setting {prefix + str(key)!r}. {hint}")
        if name in changes:
            raise UsageError(f"{where}{prefix}{name} is given twice.")
        changes[name] = convert(f"{where}{prefix}{name}", known[name], value)
    try:
        return dataclasses.replace(settings, **changes)  # type: ignore[type-var]
    except Exception as error:  # The dataclass's own __post_init__ may raise anything.
        raise UsageError(f"{where}The settings were refused. {one_line(error)}") from error


def split_address(address: str) -> tuple[str, int]:
    """Parses a setting of the form `HOST:PORT` into its host and port."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UsageError(f"The address should be HOST:PORT, not {address!r}.")
    return host.strip("[]"), int(port)
