"""The grid of a sweep: the values that `--vary` lists, their combinations, and a folder name for each run."""

import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from repertory.core.errors import UsageError
from repertory.settings import fields

MOST_RUNS = 10_000
_LONGEST_VALUE = 32


class Point(NamedTuple):
    """One combination: its values as they were given, and the start of its runs' folder names."""

    values: dict[str, Any]
    label: str

    def folder_name(self, seed: int) -> str:
        return ",".join(filter(None, [self.label, f"seed={seed}"]))


def _split(text: str, verb: str) -> list[str]:
    """Splits at the commas that are outside all brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in ("[", "(", "{")) - (token in ("]", ")", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if depth:
        raise UsageError(f"--{verb} has brackets that do not match in {text!r}.")
    return [part.strip() for part in parts if part.strip()]


def _from_text(text: Any, verb: str) -> tuple[str, str]:
    if not (isinstance(text, str) and "=" in text):
        raise UsageError(f"--{verb} should be KEY=A,B, as in agent.learning-rate=1e-4,1e-3, not {text!r}.")
    key, _, values = text.partition("=")
    return key, values


def axes(given: Any, flags: Iterable[str], verb: str) -> dict[str, list[Any]]:
    """Each setting's values, from a dict of lists, or from one or several texts of the form KEY=A,B.

    `verb` is the name of the flag that gave them. `flags` are the settings that have a value of their own.
    """
    if not isinstance(given, Iterable):
        raise UsageError(f"{verb} should be a dict from settings to lists of values, not {given!r}.")
    texts = [given] if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, Mapping) else (_from_text(each, verb) for each in texts)
    found: dict[str, list[Any]] = {}
    for key, values in pairs:
        name = str(key).strip().removeprefix("--").replace("-", "_")
        if name in found or name == "seed":
            why = "it is listed twice" if name in found else "--seeds and --seed choose the seeds"
            raise UsageError(f"Cannot {verb} {name}: {why}.")
        if name in (flag.replace("-", "_") for flag in flags):
            raise UsageError(
                f"{name} is both in --{verb} and given a value of its own. Leave one of them out."
            )
        if isinstance(values, Mapping) or not isinstance(values, Iterable):
            raise UsageError(f"{verb} needs a list of values for {name}, not {values!r}.")
        found[name] = _split(values, verb) if isinstance(values, str) else list(values)
        if not found[name]:
            raise UsageError(f"--{verb} lists no values for {name}.")
    return dict(sorted(found.items()))


def _in_a_name(value: Any) -> str:
    """A value as part of a file's name. One that cannot stand there as it is also gets a checksum."""
    text = fields.spell(value).replace(",", "x") if isinstance(value, tuple) else fields.spell(value)
    safe = re.sub(r"[^a-z0-9_.+-]+", "-", text.lower())[-_LONGEST_VALUE:]
    return safe if safe == text else f"{safe.strip('-')}-{zlib.crc32(text.encode(errors='replace')):08x}"


def points(vary: Any, seeds: int, flags: Iterable[str], convert: Callable[[str, Any], Any]) -> list[Point]:
    """Every combination of the values. `convert` checks one setting's value, and returns it in its type."""
    varied, labelled = axes(vary or (), flags, "vary"), []
    if (count := seeds * math.prod(map(len, varied.values()))) > MOST_RUNS:
        raise UsageError(f"The sweep has {count:,} runs, and the limit is {MOST_RUNS:,}.")
    for name, values in varied.items():
        labels = [f"{name}={_in_a_name(convert(name, value))}" for value in values]
        if len(set(labels)) < len(labels):
            raise UsageError(
                f"--vary lists a value of {name} twice. A value that has commas of its own goes in "
                "brackets, as in agent.hidden=[64,64],[256,256]."
            )
        labelled.append(list(zip(values, labels, strict=True)))
    return [
        Point(
            dict(zip(varied, (value for value, _ in each), strict=True)), ",".join(label for _, label in each)
        )
        for each in itertools.product(*labelled)
    ]
