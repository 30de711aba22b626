"""A setting's annotation decides how its text is read. Release 0.1.0 gives the same values."""

import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import pytest

from repertory.core.errors import UsageError
from repertory.settings import fields


class Level(enum.Enum):
    LOW = 1
    AUTO = "auto"


@dataclasses.dataclass
class Inner:
    size: int


SplitAtColons = Annotated[tuple[int, ...], pydantic.BeforeValidator(lambda text: text.split(":"))]


@pytest.mark.parametrize(
    ("hint", "given", "value"),
    [
        (str, "none", "none"),
        (str, "[1]", "[1]"),
        (str | None, "None", None),
        (str | None, "null", "null"),
        (int | None, "null", None),
        (int, ".5e1", 5),
        (int, str(2**63 + 1), 2**63 + 1),
        (int, np.int32(4), 4),
        (int | str, "5", "5"),
        (int | float, "1.5", 1.5),
        (int | tuple[int, ...], "1e3", 1000),
        (int | tuple[int, ...], "1,2", (1, 2)),
        (float | Literal["auto"], "auto", "auto"),
        (Literal[1, 2], "2", 2),
        (Literal["none", "all"], "none", "none"),
        (Literal["all", None], "none", None),
        (Level, "1", Level.LOW),
        (Level, "auto", Level.AUTO),
        (tuple[float, float], "(0.9, 0.99)", (0.9, 0.99)),
        (tuple[int, ...], "", ()),
        (tuple[tuple[int, int], ...], "[[1, 2]]", ((1, 2),)),
        (list[str], "[1,2]", ["1", "2"]),
        (list[str], '["a,b"]', ["a,b"]),
        (Sequence[int], 64, [64]),
        (Sequence[str], "a", ["a"]),
        (dict[str, float] | None, '{"a": 1}', {"a": 1.0}),
        (Path, "1", Path("1")),
        (Any, "1", "1"),
        (Any, "none", None),
        (Inner | None, '{"size": "2"}', Inner(2)),
        (SplitAtColons, "1:2", (1, 2)),
    ],
)
def test_a_value_is_read_as_its_annotation_says(hint, given, value):
    assert repr(fields.convert("x", hint, given)) == repr(value)


@pytest.mark.parametrize(
    ("hint", "given", "message"),
    [
        (int, "none", "valid integer"),
        (float | None, "true", "should be a number"),
        (float, "nan", "finite"),
        (dict[str, int], "a,b", "valid dictionary"),
        (tuple[int, ...], "a,b", "valid integer"),
        (tuple[float, float], "0.9", "needs more values"),
        (Literal[1, 2], "3", "1 or 2"),
    ],
)
def test_a_wrong_value_is_refused_with_what_the_setting_takes(hint, given, message):
    with pytest.raises(UsageError, match=message):
        fields.convert("x", hint, given)


def test_only_the_notations_of_the_annotated_type_are_used():
    assert fields.text_candidates(str, "a,b") == ["a,b"]
    assert fields.text_candidates(list[str], "a,b") == [["a", "b"]]
    assert fields.text_candidates(int, "none") == ["none"]
