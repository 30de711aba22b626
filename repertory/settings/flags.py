"""Describes the fields of a settings dataclass as flags, for `--help` and for the manual."""

import dataclasses
import enum
import json
import os
import typing
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple

from repertory.settings import fields

_VALUE_NAMES = {bool: "true|false", int: "N", float: "NUMBER", str: "TEXT", os.PathLike: "PATH"}


@dataclasses.dataclass(frozen=True)
class Listed:
    """How a field appears in the help. It goes inside the field's `Annotated`.

    Attributes:
        group: the heading above the flag.
        value_name: a name for the value, where the one derived from its type would say too little.
        default: describes the value that the run derives when the field is None.
        repeats: whether the flag is given once for each of the field's values.
    """

    group: str = ""
    value_name: str = ""
    default: str = ""
    repeats: bool = False


class Flag(NamedTuple):
    """One field of a settings dataclass, as the command line shows it.

    Attributes:
        setting: the field's name with its prefix, such as `agent.learning_rate`.
        flag: the same name as it is typed, such as `--agent.learning-rate`.
        group: the heading above the flag. It is empty if the field declares none.
        value_name: what follows the flag, such as `N` or `float32|bfloat16`.
        default: the default as text.
        help: the field's help line.
        is_switch: whether the flag may be given without a value, which then means true.
        repeats: whether the flag may be given several times.
    """

    setting: str
    flag: str
    group: str
    value_name: str
    default: str
    help: str
    is_switch: bool
    repeats: bool


def describe(settings: Any, prefix: str = "") -> list[Flag]:
    """A Flag for each field of a dataclass instance, in the order of the fields.

    Example:
        describe(RunSettings()) + describe(dqn.Config(), "agent.")
    """
    flags = []
    for name, hint in fields.hints(settings).items():
        default, notes = getattr(settings, name), fields.metadata(hint)
        listed = next((note for note in notes if isinstance(note, Listed)), Listed())
        is_switch, derived_default = isinstance(default, bool), listed.default if default is None else ""
        value_name = listed.value_name or _value_name(hint, show_none=not derived_default)
        flags.append(
            Flag(
                setting=prefix + name,
                flag=f"--{prefix}{name.replace('_', '-')}",
                group=listed.group,
                value_name=f"[{value_name}]" if is_switch else value_name,
                default=derived_default or _as_typed(None if listed.repeats and not default else default),
                help=" ".join(filter(None, (getattr(note, "description", None) for note in notes))),
                is_switch=is_switch,
                repeats=listed.repeats,
            )
        )
    return flags


def _as_typed(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return _as_typed(value.value)
    if isinstance(value, dict | list) or (isinstance(value, tuple | str) and not value):
        return json.dumps(value, default=str, skipkeys=True)
    return fields.spell(value)


def _value_name(hint: Any, show_none: bool = True) -> str:
    members = [each for each in fields.alternatives(hint) if show_none or each is not type(None)]
    return "|".join(dict.fromkeys(map(_type_name, members)))


def _type_name(hint: Any) -> str:
    arguments = typing.get_args(hint)
    if hint is type(None):
        return "none"
    if typing.get_origin(hint) is Literal:
        return "|".join(map(_as_typed, arguments))
    if fields.is_kind_of(hint, enum.Enum):
        return "|".join(map(_as_typed, hint))
    for kind, name in _VALUE_NAMES.items():
        if fields.is_kind_of(hint, kind):
            return name
    if fields.is_kind_of(hint, Sequence, Set):
        items = [_value_name(each) for each in arguments if each is not ...] or ["VALUE"]
        if any(item == "JSON" or "," in item for item in items):  # Commas cannot express nesting.
            return "JSON"
        if fields.is_kind_of(hint, tuple) and arguments and ... not in arguments:
            return ",".join(items)
        return f"{{{items[0]}}},..." if "|" in items[0] else f"{items[0]},{items[0]},..."
    return "JSON" if fields.is_kind_of(hint, Mapping) or dataclasses.is_dataclass(hint) else "VALUE"
