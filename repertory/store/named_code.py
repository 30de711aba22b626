"""Finds what in a run folder, or in data from another host, would run code. `trust.py` decides if it may."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from repertory.envs import adapters
from repertory.envs.curriculum import Change
from repertory.job import agent_lookup
from repertory.runtime.console import inert
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import curriculum_file
from repertory.store.run_description import RunDescription

# Some environments import or open whatever an argument names. Text of this form holds no path, no dotted
# name and no expression.
_HARMLESS_TEXT = re.compile(r"[\w -]*")
_ID = re.compile(r"[\w./-]+")
_KWARGS = ("env_kwargs", "eval_env_kwargs")
# These let other hosts into a run, or hand the run to them.
_NETWORK = ("port", "replay_host", "ray_address")
# The files that a run appends to or opens in place. Through a link, the folder's text could be written into
# a script elsewhere.
_WRITTEN_IN_PLACE = ("*.jsonl", "logs/*", ".*", "*/.*")
# The folders in which a run writes and deletes. Users link their own runs' to a larger disk.
_SUBFOLDERS = ("checkpoints", "policy", "best", "logs", "tensorboard", "profile")
LINKED_FOLDER, IN_CURRENT_FOLDER = "the linked folder", "in the current folder"


class Named(NamedTuple):
    """One thing that may run code: the setting or the field that names it, and its value as plain data."""

    where: str
    value: Any

    def __str__(self) -> str:
        return f"{inert(self.where)}: {inert(self.value)}"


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
    return is_plain_id(name) and (name in gymnasium.registry or namespace in ("ALE", *adapters.libraries()))


def in_run(run: RunSettings) -> list[Named]:
    """The code that a run's settings name."""
    found = [Named("wrapper", each) for each in run.wrapper]
    if run.eval_env is not None and not is_plain_id(str(run.eval_env)):
        found.append(Named("eval_env", run.eval_env))
    if not isinstance(run.randomise, bool | None):
        found.append(Named("randomise", run.randomise))
    found += [each for name in _KWARGS for each in in_arguments(name, getattr(run, name))]
    return found + [Named(name, getattr(run, name)) for name in _NETWORK if getattr(run, name) is not None]


def in_settings(stored: Mapping[str, Any], where: str = "") -> list[Named]:
    """The same for a settings file. Its values are read as a run reads them, however they are spelled."""
    relevant = {"wrapper", "eval_env", "randomise", *_KWARGS, *_NETWORK}
    values = {key: value for key, value in stored.items() if key.replace("-", "_") in relevant}
    return in_run(fields.override(RunSettings(), values, where=where))


def in_file(stored: Mapping[str, Any], asked: Mapping[str, Any], file: Path) -> list[Named]:
    """The code in those of a file's settings that the user has not replaced with `asked`."""
    replaced = {name.replace("-", "_") for name in asked}
    kept = {name: value for name, value in stored.items() if name.replace("-", "_") not in replaced}
    return in_settings(kept, f"{file}: ")


def in_agent(description: RunDescription) -> list[Named]:
    """The code that is needed to make a run's agent."""
    name = description.agent
    return [] if name is None or agent_lookup.is_built_in(name) else [Named("agent", name)]


def in_env(description: RunDescription) -> list[Named]:
    """The code that is needed to make a run's environment."""
    name = description.env
    if name is None or is_known_id(name) or (is_plain_id(name) and not description.env_spec):
        return []
    return [Named("env", name)]


def in_registration(description: RunDescription) -> list[Named]:
    """What a run would add to Python's import path and to Gymnasium's registry."""
    found = [Named("import_path", folder) for folder in description.import_path]
    try:
        spec = json.loads(description.env_spec or "{}")
        if spec and not is_known_id(spec["id"]):
            parts = ("entry_point", "vector_entry_point", "additional_wrappers", "kwargs")
            found += [Named(f"env_spec.{part}", spec[part]) for part in parts if spec.get(part)]
    except (ValueError, LookupError, TypeError):
        found.append(Named("env_spec", description.env_spec))
    return found


def in_changes(changes: Iterable[Change]) -> list[Named]:
    """Each method that a curriculum calls, and any text in its values that could name code."""
    found, file = [], curriculum_file.Curriculum.FILE
    for each in changes:
        if each.args is not None:
            found.append(Named(f"{file} calls", each.name))
        found += in_arguments(f"{file} gives {each.name}", [each.value, each.args, each.kwargs])
    return found


def in_other_files(out: Path) -> list[Named]:
    """What a run that goes on in the folder would run or follow, whatever its settings are."""
    links = {path for pattern in _WRITTEN_IN_PLACE for path in out.glob(pattern) if path.is_symlink()}
    linked_folders = [name for name in _SUBFOLDERS if (out / name).is_symlink()]
    # Ray's workers import from the current folder before any other.
    is_inside = Path.cwd().is_relative_to(out.resolve())
    modules = [*Path().glob("*.py"), *Path().glob("*/__init__.py"), *Path().glob("*.so")] if is_inside else []
    return [
        *in_changes(curriculum_file.all_changes(out)),
        *(Named(f"the link {path.relative_to(out)}", os.readlink(path)) for path in sorted(links)),
        *(Named(f"{LINKED_FOLDER} {name}", os.readlink(out / name)) for name in linked_folders),
        *(Named(IN_CURRENT_FOLDER, str(path)) for path in sorted(modules)),
    ]
