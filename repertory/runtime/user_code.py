"""Importing a user's own file or module, and reporting its exceptions without Repertory's frames."""

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from repertory import version
from repertory.core.errors import UsageError, one_line, suggest

Factory = Callable[..., Any]

_NOT_THE_USERS = (*(os.path.dirname(str(each.__file__)) + os.sep for each in (version, os)), "<")
_MOST_FRAMES = 12


def is_users_file(file: str) -> bool:
    """Whether a source file is neither Repertory's, nor Python's, nor an installed package's."""
    return not (file.startswith(_NOT_THE_USERS) or "site-packages" in file or "dist-packages" in file)


def _where(error: BaseException) -> str:
    """The innermost line of the user's own code and, if that is not the whole story, the calls around it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [index for index, frame in enumerate(frames) if is_users_file(frame.filename)]
    if not own:
        return ""
    innermost, calls = frames[own[-1]], frames[own[0] :]
    listing = "\n" + "".join(traceback.format_list(calls[-_MOST_FRAMES:])).rstrip() if len(calls) > 1 else ""
    return f" ({innermost.filename}, line {innermost.lineno}){listing}"


@contextlib.contextmanager
def as_usage_error(what: str) -> Iterator[None]:
    """Turns any exception into a UsageError that says where in the user's own code it happened."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{what}. {one_line(error)}{_where(error)}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that it can import the modules beside it, in every node.
    importlib.invalidate_caches()
    if path.stem.isidentifier() and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found is not None and found.origin == str(path):
            return importlib.import_module(path.stem)
    # Another module has the file's name, so other processes cannot import it. They are sent its code instead.
    name = f"_repertory_file_{zlib.crc32(os.fsencode(path)):08x}"
    for loaded in (sys.modules.get(path.stem), sys.modules.get(name)):
        if loaded is not None and getattr(loaded, "__file__", None) == str(path):
            return loaded
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    import cloudpickle  # `--help` imports this module, and does without it.

    cloudpickle.register_pickle_by_value(module)
    return module


def import_code(where: str, is_library: bool = False) -> ModuleType:
    """Imports a `.py` file by its path, or a module by its name.

    A module of the user's may be in the current folder. For a library, that folder stays off the import
    path, since it may be someone else's run folder.
    """
    from repertory.runtime import seeds

    with as_usage_error(f"Cannot import {where}"), seeds.importing():
        if where.endswith(".py"):
            return _import_file(Path(where).expanduser().resolve())
        if not is_library and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return importlib.import_module(where)


def find_function(module: ModuleType, where: str, name: str) -> Factory:
    """A function or a class of the module. `where` is the module as the user typed it, for the message."""
    found = getattr(module, name, None)
    if not callable(found):
        choices = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{where} has no function {name!r}. {suggest(name, choices)}")
    return found


def with_absolute_path(name: str) -> str:
    where, _, function = name.rpartition(":")
    return f"{Path(where).expanduser().resolve()}:{function}" if where.endswith(".py") else name


def name_of_function(thing: Any) -> str | None:
    """`module:name` or `file.py:name`, if another process can import the function or the class by it."""
    module = sys.modules.get(getattr(thing, "__module__", ""))
    name = getattr(thing, "__name__", "")
    # The running script does not count, since importing it might start its run again.
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return None
    file = getattr(module, "__file__", None)
    return f"{file}:{name}" if file and not module.__package__ else f"{module.__name__}:{name}"
