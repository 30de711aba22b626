"""Takes a setting's annotation apart."""

import types
import typing
from typing import Annotated, Any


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


def has_validator(hint: Any) -> bool:
    """Whether an annotation, or a member of its union, carries something like pydantic's BeforeValidator."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        is_validator = (hasattr(note, "__get_pydantic_core_schema__") for note in arguments[1:])
        return any(is_validator) or has_validator(arguments[0])
    return origin in (typing.Union, types.UnionType) and any(map(has_validator, arguments))
