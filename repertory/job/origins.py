"""A digest of a factory that has no name, by which a report tells two lambdas apart."""

import enum
import functools
import hashlib
import os
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_DEEPEST = 8
# Values with such names differ between the seeds of one experiment.
_PER_RUN = re.compile(
    r"seed|^(out|idx|rank)$|(run|exp)_?(name|id)|(log|out|output|run|save|video)_?(dir|path|folder)"
)


def _used_by(function: types.FunctionType) -> dict[str, Any]:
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
    """The plain values that make up `thing`. `user` is the function whose code refers to it, if any."""
    if isinstance(thing, str | bytes | int | float | np.generic | enum.Enum | os.PathLike | None):
        yield thing
    elif isinstance(thing, types.ModuleType | type):
        yield thing.__name__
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
        yield from _parts(thing.__code__, user, depth)
        # A library's own globals hold caches and registries, which differ from one process to the next.
        if "<" in thing.__qualname__ or depth == 0 or (user and thing.__globals__ is user.__globals__):
            yield from _named(_used_by(thing), thing, depth)
    else:
        public = {name: each for name, each in getattr(thing, "__dict__", {}).items() if name[:1] != "_"}
        # Of an object such as a script's `args`, only what the code reads counts, if it reads any of it.
        read = {name: public[name] for name in user.__code__.co_names if name in public} if user else {}
        yield type(thing).__name__
        yield from _named(read or public, user, depth + 2)


def fingerprint(factory: Any) -> str:
    """It differs between factories whose code differs, or the plain values that the code uses."""
    digest = hashlib.sha256()
    for part in _parts(factory, None, 0):
        digest.update(repr(part).encode())
    return digest.hexdigest()[:16]
