"""A digest of a factory that has no name, by which a report tells two lambdas apart."""

import functools
import hashlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_DEEPEST = 6


def _named(values: Mapping[Any, Any], depth: int) -> Iterator[Any]:
    """Seeds are left out, since runs that differ only in those are seeds of one experiment."""
    for name in sorted(values, key=str):
        if "seed" not in str(name).lower():
            yield name
            yield from _parts(values[name], depth + 1)


def _used_by(function: types.FunctionType) -> dict[str, Any]:
    """The values that a function takes from outside: its closure, its defaults and the globals it names."""
    code = function.__code__
    used = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        used[name] = cell.cell_contents if cell != types.CellType() else None
    defaults = zip(
        reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
    )
    return {**used, **dict(defaults), **(function.__kwdefaults__ or {})}


def _parts(thing: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(thing, str | bytes | int | float | np.generic | None):
        yield thing
    elif isinstance(thing, types.ModuleType | type):
        yield thing.__name__
    elif isinstance(thing, np.ndarray):
        yield thing.tobytes() if not thing.dtype.hasobject else thing.shape
    elif depth > _DEEPEST:
        return
    elif isinstance(thing, Mapping):
        yield from _named(thing, depth)
    elif isinstance(thing, tuple | list):
        for each in thing:
            yield from _parts(each, depth + 1)
    elif isinstance(thing, functools.partial):
        yield from _parts((thing.func, thing.args, thing.keywords), depth)
    elif isinstance(thing, types.CodeType):
        yield from _parts((thing.co_code, thing.co_names, thing.co_consts), depth)
    elif isinstance(thing, types.FunctionType):
        yield from _parts(thing.__code__, depth)
        # A library's own globals hold caches and registries, which differ from one process to the next.
        if depth == 0 or "<" in thing.__qualname__:
            yield from _named(_used_by(thing), depth)
    else:
        yield type(thing).__name__
        yield from _named(
            {k: v for k, v in getattr(thing, "__dict__", {}).items() if k[:1] != "_"}, depth + 2
        )


def fingerprint(factory: Any) -> str:
    """It differs between factories whose code differs, or the plain values that the code uses."""
    digest = hashlib.sha256()
    for part in _parts(factory):
        digest.update(repr(part).encode())
    return digest.hexdigest()[:16]
