"""Finds whatever in stored or received data would make Repertory run code. Nothing here imports that code."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium

from repertory.envs.adapters.jax_libraries import LIBRARIES
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings

# Some environments import or open whatever an argument names. Text of this form holds no path, no dotted
# name and no expression.
_HARMLESS_TEXT = re.compile(r"[\w -]*")
_ID = re.compile(r"[\w./-]+")
_KWARGS = ("env_kwargs", "eval_env_kwargs")
# These let other hosts into a run, or hand the run to them.
_NETWORK = ("port", "replay_host", "ray_address")
_MOST_SHOWN = 500


class Named(NamedTuple):
    """One thing that may run code: the setting or the field that names it, and its value as plain data."""

    where: str
    value: Any

    def __str__(self) -> str:
        return f"{inert(self.where)}: {inert(self.value)}"


def inert(value: Any) -> str:
    """A stranger's value as one line of ASCII, which cannot move a terminal's cursor or hide other text."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    text = text.encode("unicode_escape").decode()
    more = len(text) - _MOST_SHOWN
    return text[:_MOST_SHOWN] + f"... and {more:,} more characters" * (more > 0)


def in_arguments(where: str, value: Any) -> Iterator[Named]:
    """Each text within nested arguments that could name a file or code."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from in_arguments(where, key)
            yield from in_arguments(f"{where}.{key}", part)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from in_arguments(where, part)
    elif isinstance(value, str) and not _HARMLESS_TEXT.fullmatch(value):
        yield Named(where, value)


def is_harmless(arguments: Any) -> bool:
    """Whether an environment's arguments have no text that could name a file or code."""
    return not any(in_arguments("", arguments))


def is_plain_id(name: str) -> bool:
    """Whether an environment's name is an id alone, with no module or file to import."""
    return bool(_ID.fullmatch(name))


def is_known_id(name: str) -> bool:
    """Whether an id is registered already, or belongs to a library that Repertory itself imports."""
    namespace = name.rpartition("/")[0]
    return is_plain_id(name) and (name in gymnasium.registry or namespace in ("ALE", "envpool", *LIBRARIES))


def in_run(run: RunSettings) -> list[Named]:
    """The code that a run's settings name."""
    found = [Named("wrapper", each) for each in run.wrapper]
    if run.eval_env is not None and not is_plain_id(str(run.eval_env)):
        found.append(Named("eval_env", run.eval_env))
    found += [each for name in _KWARGS for each in in_arguments(name, getattr(run, name))]
    return found + [Named(name, getattr(run, name)) for name in _NETWORK if getattr(run, name) is not None]


def in_settings(stored: Mapping[str, Any], where: str = "") -> list[Named]:
    """The same for a settings file. Its values are read as a run reads them, however they are spelled."""
    relevant = {"wrapper", "eval_env", *_KWARGS, *_NETWORK}
    values = {key: value for key, value in stored.items() if key.replace("-", "_") in relevant}
    return in_run(fields.override(RunSettings(), values, where=where))
