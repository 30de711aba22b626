"""The value names and defaults that the help derives from a user's own Config."""

import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest

from repertory.core.config import about
from repertory.settings import fields, flags


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


@pytest.mark.parametrize(
    ("hint", "default", "value_name", "shown"),
    [
        (int, 3, "N", "3"),
        (float | None, None, "NUMBER|none", "none"),
        (bool, True, "[true|false]", "true"),
        (Literal["a", "b"], "a", "a|b", "a"),
        (Literal[1, 2], 2, "1|2", "2"),
        (Mode, Mode.FAST, "fast|exact", "fast"),
        (tuple[int, ...], (64, 32), "N,N,...", "64,32"),
        (Sequence[int], (), "N,N,...", "[]"),
        (tuple[float, int], (0.5, 1), "NUMBER,N", "0.5,1"),
        (list[list[int]], [[1]], "JSON", "[[1]]"),
        (dict[str, bool], {"a": True}, "JSON", '{"a": true}'),
        (Path, Path("a"), "PATH", "a"),
        (Any, "a", "VALUE", "a"),
    ],
)
def test_a_field_shows_its_value_name_and_a_default_that_can_be_typed(hint, default, value_name, shown):
    field = (
        "my_field",
        Annotated[hint, about("what it is")],
        dataclasses.field(default_factory=lambda: default),
    )
    (flag,) = flags.describe(dataclasses.make_dataclass("Config", [field])(), "agent.")
    assert flag[:-2] == ("agent.my_field", "--agent.my-field", "", value_name, shown, "what it is")
    assert _as_tuple(fields.convert("", hint, shown)) == _as_tuple(default)


def _as_tuple(value):
    return tuple(value) if isinstance(value, list) else value
