"""From an agent or an environment back to its name, and to where its code came from."""

import functools
import sys
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from repertory.job.agent_lookup import WithAddOn
from repertory.launch.lookup import catalogue
from repertory.launch.lookup.factories import Factory


def _with_absolute_path(name: str) -> str:
    where, _, function = name.rpartition(":")
    return f"{Path(where).expanduser().resolve()}:{function}" if where.endswith(".py") else name


def name_of(thing: str | EnvSpec | Factory) -> str | None:
    """A name that finds `thing` again from another process and another folder, if it has one."""
    if isinstance(thing, EnvSpec):
        return thing.id
    if isinstance(thing, str):
        return "+".join(map(_with_absolute_path, catalogue.split_name(thing)))
    module = sys.modules.get(getattr(thing, "__module__", ""))
    name = getattr(thing, "__name__", "")
    # The running script does not count, since importing it might start its run again.
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return None
    file = getattr(module, "__file__", None)
    return f"{file}:{name}" if file and not module.__package__ else f"{module.__name__}:{name}"


def short_name(name: str) -> str:
    """A name without its folders or its namespace, for titles."""
    return "+".join(part.rpartition("/")[2] for part in catalogue.split_name(name))


def label(thing: Any) -> str:
    """A title for a factory that has no name: the functions that it is made of, each with its file."""
    if isinstance(thing, functools.partial):
        given = [*thing.args, *thing.keywords.values()]
        parts = [label(each) if callable(each) else str(each)[:40] for each in given]
        return " with ".join([label(thing.func), *parts])
    module = sys.modules.get(getattr(thing, "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "").stem
    name = getattr(thing, "__name__", type(thing).__name__)
    return file if name == "make_agent" and file else f"{file}.{name}".lstrip(".")


def defining_modules(thing: Any) -> set[str]:
    """The modules that hold a factory's code, looking through add-ons and `functools.partial`."""
    if isinstance(thing, WithAddOn):
        return defining_modules(thing.inner) | defining_modules(thing.add_on)
    if isinstance(thing, functools.partial):
        return defining_modules(thing.func)
    return set(filter(None, [getattr(thing, "__module__", None)]))


def import_folder(module_name: str) -> str | None:
    """The folder from which a module of the user's own was imported, or None for an installed module."""
    file = getattr(sys.modules.get(module_name.partition(".")[0]), "__file__", None)
    if file is None or "site-packages" in file or "dist-packages" in file:
        return None
    path = Path(file).resolve()
    return str(path.parents[1] if path.stem == "__init__" else path.parent)
