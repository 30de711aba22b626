"""Importing a user's own file or module, so that other processes can load it too."""

import importlib
import importlib.util
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType

import cloudpickle

from repertory.core.errors import UsageError, suggest
from repertory.launch.base.user_errors import as_usage_error
from repertory.launch.lookup.factories import Factory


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
