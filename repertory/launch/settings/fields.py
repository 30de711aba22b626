"""Checking and converting the fields of a settings dataclass, however they were typed."""

import contextlib
import dataclasses
import json
import math
import numbers
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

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


def spell(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _readings(value: Any) -> list[Any]:
    """What the user may have meant, the most literal first. TOML has no null, so "none" stands for it."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return [number, [number]]
    if not isinstance(value, str):
        return [value]
    readings: list[Any] = [None] if value.lower() == "none" else []
    readings.append(value)
    for parse in (json.loads, float, lambda text: [part for part in text.strip("[]()").split(",") if part]):
        with contextlib.suppress(ValueError):
            readings.append(parse(value))
    return readings


def convert(name: str, hint: Any, value: Any) -> Any:
    """`value` as the annotated type, or a UsageError that says what the setting takes."""
    adapter = pydantic.TypeAdapter(hint, config=pydantic.ConfigDict(arbitrary_types_allowed=True))
    problems = []
    for reading in _readings(value):
        try:
            converted = adapter.validate_python(reading)
        except pydantic.ValidationError as error:
            problems.append(error.errors()[0])
            continue
        if isinstance(reading, bool) and not isinstance(converted, bool):
            raise UsageError(f"{name} should be a number, not {value!r}.")
        if isinstance(converted, float) and not math.isfinite(converted):
            raise UsageError(f"{name} should be a finite number, not {value!r}.")
        return converted
    # A reading that had the right type and the wrong size says the most.
    problem = next((each for each in problems if "ctx" in each), problems[0])
    raise UsageError(f"{name} {problem['msg'].removeprefix('Input ')}, not {value!r}.")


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
    except Exception as error:  # From the dataclass's own checks.
        raise UsageError(f"{where}The settings were refused. {one_line(error)}") from error
