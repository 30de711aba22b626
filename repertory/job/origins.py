"""From an agent or an environment back to its name, its code's place, and a digest if it has no name."""

import enum
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from repertory.job import agent_lookup
from repertory.job.agent_lookup import WithAddOn
from repertory.runtime.user_code import Factory, name_of_function, with_absolute_path

_DEEPEST = 8
_Named = types.ModuleType | type  # These count by their names alone.
# Values with such names differ between the seeds of one experiment.
_PER_RUN = re.compile(
    r"seed|^(out|idx|rank)$|(run|exp)_?(name|id)|(log|out|output|run|save|video)_?(dir|path|folder)"
)


def used_by(function: types.FunctionType) -> dict[str, Any]:
    """The values that a function takes from outside: its closure, its defaults and the globals it names."""
    code = function.__code__
    used = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        used[name] = cell.cell_contents if cell != types.CellType() else None
    arguments = reversed(code.co_varnames[: code.co_argcount])
    defaults = zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    return {**used, **dict(defaults), **(function.__kwdefaults__ or {})}


def _named(values: Mapping[Any, Any], user: types.FunctionType | None, depth: int) -> Iterator[Any]:
    for name in sorted(values, key=str):
        if not _PER_RUN.search(str(name).lower()):
            yield name
            yield from _parts(values[name], user, depth + 1)


def _parts(thing: Any, user: types.FunctionType | None, depth: int) -> Iterator[Any]:
    """The plain values and the code that make up `thing`. `user` is any function that refers to it."""
    if isinstance(thing, str | bytes | int | float | np.generic | enum.Enum | os.PathLike | _Named | None):
        yield thing
    elif type(thing).__module__.startswith(("jax.", "jaxlib.")) and hasattr(thing, "sharding"):
        from repertory.runtime import trees  # It imports JAX, which some commands go without.

        yield trees.to_host(thing).tobytes()
    elif isinstance(thing, np.ndarray):
        yield thing.shape if thing.dtype.hasobject else thing.tobytes()
    elif depth > _DEEPEST:
        return
    elif isinstance(thing, Mapping):
        yield from _named(thing, user, depth)
    elif isinstance(thing, tuple | list | set | frozenset):
        for each in sorted(thing, key=repr) if isinstance(thing, set | frozenset) else thing:
            yield from _parts(each, user, depth + 1)
    elif isinstance(thing, functools.partial):
        yield from _parts((thing.func, thing.args, thing.keywords), user, depth)
    elif isinstance(thing, types.CodeType):
        yield from _parts((thing.co_code, thing.co_names, thing.co_consts), user, depth)
    elif isinstance(thing, types.FunctionType):
        yield thing
        yield from _parts(thing.__code__, user, depth)
        # A library's own globals hold caches and registries, which differ from one process to the next.
        if "<" in thing.__qualname__ or depth == 0 or (user and thing.__globals__ is user.__globals__):
            yield from _named(used_by(thing), thing, depth)
    else:
        public = {name: each for name, each in getattr(thing, "__dict__", {}).items() if name[:1] != "_"}
        # Of an object such as a script's `args`, only what the code reads counts, if it reads any of it.
        read = {name: public[name] for name in user.__code__.co_names if name in public} if user else {}
        yield type(thing)
        yield from _named(read or public, user, depth + 2)


def fingerprint(factory: Any) -> str:
    """It differs between factories whose code differs, or the plain values that the code uses."""
    digest = hashlib.sha256()
    for part in _parts(factory, None, 0):
        if not isinstance(part, types.FunctionType):  # Its bytecode follows.
            digest.update(repr(part.__name__ if isinstance(part, _Named) else part).encode())
    return digest.hexdigest()[:16]


def code_used_by(thing: Any) -> list[Any]:
    """The functions, classes and modules that a factory is made of. If it has no name, all that it uses."""
    if isinstance(thing, WithAddOn):
        return [*code_used_by(thing.inner), *code_used_by(thing.add_on)]
    code = types.FunctionType | _Named
    if isinstance(thing, code) and name_of_function(thing):
        return [thing]
    return [part for part in _parts(thing, None, 0) if isinstance(part, code)]


def name_of(thing: str | Registration | Factory) -> str | None:
    """A name that finds `thing` again from another process and another folder, if it has one."""
    if isinstance(thing, Registration):
        return thing.id
    if isinstance(thing, str):
        return "+".join(map(with_absolute_path, agent_lookup.split_name(thing)))
    return name_of_function(thing)


def short_name(name: str) -> str:
    """A name without its folders or its namespace, for titles."""
    return "+".join(part.rpartition("/")[2] for part in agent_lookup.split_name(name))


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
