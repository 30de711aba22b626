"""Checksums of the user's own code and data, by which a later command can tell that they have changed.

Code counts if the job names it or refers to it, or if such code imports it. Installed packages do not count.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from repertory.job import origins
from repertory.runtime import file_io
from repertory.runtime.user_code import is_users_file

# An environment's argument may name a file that it writes. The suffix and the argument's name tell.
_INPUT_SUFFIXES = {".xml", ".urdf", ".mjcf", ".sdf", ".usd", ".json", ".yaml", ".yml", ".toml", ".cfg", ".py"}
_INPUT_SUFFIXES |= {".npy", ".npz", ".h5", ".hdf5", ".csv", ".parquet"}
_OUTPUT = re.compile(r"(^|_)(log|out|save|monitor|record|result|stats|cache)", re.IGNORECASE)


class Checksum(NamedTuple):
    """The SHA-256 of a file, or of a function or a class of the running script.

    Attributes:
        name: identifies it from one command to the next. A module's is its path within its top package, and
            so survives a move.
        file: its path, unless it is a part of the script.
        affects_scores: whether it belongs to the environment on which the run is evaluated.
    """

    name: str
    sha256: str
    file: Path | None = None
    affects_scores: bool = False

    def __str__(self) -> str:
        return str(self.file or self.name)


@functools.cache  # Each point of a sweep asks again, and a dataset may be large.
def _sha256_of_data(file: Path, *status: int) -> str:
    return file_io.sha256_of(file)


def _sha256(file: Path) -> str | None:
    """None if the file cannot be read. Line ends in source code do not count, since git may alter them."""
    with contextlib.suppress(OSError):
        if file.suffix == ".py":
            return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        status = file.stat()
        return _sha256_of_data(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


def of_data(path: Path) -> Iterator[Checksum]:
    """The checksum of a file, or of each file in a folder, such as a Minari dataset."""
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.is_file() and not is_hidden and (digest := _sha256(file)):
            yield Checksum(str(file), digest, file)


def of_arguments(value: Any) -> Iterator[Checksum]:
    """The checksums of the files that an environment's nested arguments name, such as a robot's model."""
    if isinstance(value, Mapping):
        value = [each for name, each in value.items() if not _OUTPUT.search(str(name))]
    if isinstance(value, list | tuple):
        for each in value:
            yield from of_arguments(each)
    elif isinstance(value, str) and Path(value).suffix.lower() in _INPUT_SUFFIXES:
        with contextlib.suppress(OSError, RuntimeError):  # The text need not be a path.
            if (file := Path(value).expanduser().absolute()).is_file():
                yield from of_data(file)


def _along(folder: Path, parts: Iterable[str]) -> Iterator[Path]:
    """The files that Python might run in order to import a dotted name from a package's folder."""
    yield folder / "__init__.py"
    for part in filter(None, parts):
        yield from (folder / f"{part}.py", (folder := folder / part) / "__init__.py")


def _files_of(module: str) -> Iterator[Path]:
    """The same for a module, or a `file.py`. Nothing is imported."""
    if module.endswith(".py"):
        yield Path(module)
        return
    top, *inner = module.split(".")
    with contextlib.suppress(ImportError, ValueError):
        if top != "__main__" and (spec := importlib.util.find_spec(top)):
            yield from [Path(str(spec.origin))] * spec.has_location
            for folder in spec.submodule_search_locations or ():
                yield from _along(Path(folder), inner)


@functools.cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each name that may be a module, with its number of leading dots. Imports inside functions count too."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [(0, each.name) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(node.level, f"{node.module or ''}.{each.name}") for each in node.names]
    return found


def _imported_by(file: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, IndexError):
        for level, name in _imports(file.read_bytes()) if file.suffix == ".py" else ():
            yield from _along(file.parents[level - 1], name.split(".")) if level else _files_of(name)


def _name_of(file: Path) -> str:
    outside = next((each for each in file.parents if not (each / "__init__.py").exists()), file.parent)
    return file.relative_to(outside).as_posix()


def _definition(code: Any) -> dict[str, Any]:
    """A class's own methods and constants, by name, or else the function itself."""
    members = vars(code) if isinstance(code, type) else {"": code}
    unwrapped = {
        name: getattr(each, "fget", getattr(each, "__func__", each)) for name, each in members.items()
    }
    return {
        name: each
        for name, each in unwrapped.items()
        if isinstance(each, types.FunctionType) or (name[:1] != "_" and _is_constant(name, each))
    }


def _is_constant(name: str, value: Any) -> bool:
    """A list or an array may change while the script runs, so it counts only under a name in capitals."""
    return isinstance(value, str | int | float | tuple) or (name.isupper() and not callable(value))


def _contents(member: Any) -> Any:
    """A constant itself, or a function's code with the constants among its defaults and its globals."""
    if not isinstance(member, types.FunctionType):
        return member
    return member.__code__, {
        name: each for name, each in origins.used_by(member).items() if _is_constant(name, each)
    }


def of_code(modules: Iterable[str], factories: Iterable[Any]) -> Iterator[Checksum]:
    """The checksums of those modules or files, of the code that the factories use, and of all that imports.

    Of the running script only the classes and functions in use count, since the rest says how many seeds to
    run, and the like.
    """
    files = [file for module in filter(None, modules) for file in _files_of(module)]
    used = list(dict.fromkeys(each for factory in factories for each in origins.code_used_by(factory)))
    for code in used:  # Both lists grow as they are read.
        is_module = isinstance(code, types.ModuleType)
        module = code if is_module else sys.modules.get(code.__module__)
        if getattr(module, "__name__", None) != "__main__":
            files += map(Path, filter(None, [getattr(module, "__file__", None)]))
        elif not is_module:
            members = _definition(code)
            if code.__name__ != "<lambda>":  # Nothing would tell two of them apart.
                parts = [(name, _contents(each)) for name, each in members.items()]
                yield Checksum(f"{code.__qualname__} in the script", origins.fingerprint(parts))
            inner = [*members.values(), *getattr(code, "__bases__", ())]
            found = dict.fromkeys(each for member in inner for each in origins.code_used_by(member))
            used += [each for each in found if each not in (*used, *members.values())]
    seen = set[Path]()
    for file in files:
        if is_users_file(str(file)) and file not in seen and file.is_file() and (digest := _sha256(file)):
            seen.add(file)
            yield Checksum(_name_of(file), digest, file)
            files += _imported_by(file)


def merged(checksums: Iterable[Checksum]) -> tuple[Checksum, ...]:
    """The first for each file. If two files have one name, the second goes by its whole path."""
    found: dict[str, Checksum] = {}
    for each in checksums:
        is_taken = each.name in found and found[each.name].file != each.file
        name = str(each) if is_taken else each.name
        found.setdefault(name, each._replace(name=name))
    return tuple(found.values())


def differing(checksums: Iterable[Checksum], recorded: Mapping[str, str]) -> list[Checksum]:
    """Those for which a run has recorded another digest. One that it has not recorded cannot be compared."""
    return [each for each in checksums if recorded.get(each.name, each.sha256) != each.sha256]


def outdated(checksums: Iterable[Checksum]) -> list[Checksum]:
    """Those whose files have changed since they were computed."""
    return [each for each in checksums if each.file and _sha256(each.file) not in (None, each.sha256)]
