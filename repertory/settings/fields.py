"""Validates values for the fields of a settings dataclass, whether they came as text or as Python objects."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic

from repertory.core.errors import UsageError, one_line, suggest
from repertory.launch.settings import text_values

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


def convert(name: str, hint: Any, value: Any) -> Any:
    """Converts `value` to the annotated type, or raises a UsageError that says what the setting takes."""
    adapter = pydantic.TypeAdapter(hint, config=pydantic.ConfigDict(arbitrary_types_allowed=True))
    problems = []
    for candidate in text_values.candidates(hint, value):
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
