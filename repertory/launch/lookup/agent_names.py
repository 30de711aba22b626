"""From the names that users type to agents and environments, and back."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from repertory.core.errors import UsageError, one_line, suggest
from repertory.launch.lookup import add_ons

_NAMES = "a2c awr bc bootstrapped-dqn ddpg dqn impala mpo ppo r2d2 reinforce sac td3"
AGENTS = {name: name.replace("-", "_") for name in _NAMES.split()}
Factory = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class NoSettings:
    """The config of a factory that takes none."""


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # For the modules beside it, here and in every node.
    importlib.invalidate_caches()
    if path.stem.isidentifier() and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found is not None and found.origin == str(path):
            return importlib.import_module(path.stem)
    # Another module has that name, so other processes could not import this one: send them its code.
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


def _import(where: str) -> ModuleType:
    try:
        if where.endswith(".py"):
            return _import_file(Path(where).expanduser().resolve())
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return importlib.import_module(where)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot import {where}. {one_line(error)}") from error


def _attribute(module: ModuleType, where: str, name: str) -> Factory:
    found = getattr(module, name, None)
    if not callable(found):
        choices = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{where} has no function {name!r}. {suggest(name, choices)}")
    return found


def find_agent(agent: str | Factory) -> Factory:
    """A built-in name, `file.py:factory` or `module:factory`, as a factory."""
    if callable(agent):
        return agent
    if not isinstance(agent, str):
        raise UsageError(f"The agent should be a name or a factory, not {type(agent).__name__}.")
    base, plus, extra = agent.rpartition("+")
    if plus and ":" not in extra:
        if extra not in add_ons.NAMES:
            raise UsageError(f"Unknown add-on {extra!r}. {suggest(extra, add_ons.NAMES)}")
        inner = find_agent(base)
        return add_ons.Extended(inner, default_config(inner), extra)
    if agent in AGENTS:
        return importlib.import_module(f"repertory.agents.{AGENTS[agent]}").make_agent
    where, _, name = agent.rpartition(":")
    if not where:
        hint = (
            f"Name its factory too: {agent}:make_agent." if agent.endswith(".py") else suggest(agent, AGENTS)
        )
        raise UsageError(f"Unknown agent {agent!r}. {hint}")
    return _attribute(_import(where), where, name)


def is_built_in(name: Any) -> bool:
    """Whether it is a name that finds none but our own code."""
    base, *extras = str(name).split("+")
    return base in AGENTS and set(extras) <= set(add_ons.NAMES)


def default_config(factory: Factory) -> Any:
    """A factory's settings are the dataclass that is the default of its `config` argument."""
    if isinstance(factory, add_ons.Extended):
        return factory.default_config()
    parameter = inspect.signature(factory).parameters.get("config")
    if parameter is None:
        return NoSettings()
    if not dataclasses.is_dataclass(parameter.default) or isinstance(parameter.default, type):
        raise UsageError("A factory's `config` argument needs a dataclass as its default: `config=Config()`.")
    return parameter.default


def built_in_name(factory: Factory) -> str | None:
    """The built-in agent whose untouched settings a factory has. Its presets then apply."""
    if isinstance(factory, add_ons.Extended):
        return built_in_name(factory.inner)
    config = default_config(factory)
    for name, module in AGENTS.items():
        if type(config).__module__ == f"repertory.agents.{module}" and config == type(config)():
            return name
    return None


def registered(env_id: str) -> EnvSpec:
    """An id's spec, in a form that other processes can use."""
    if env_id.startswith("ALE/"):
        if not all(importlib.util.find_spec(name) for name in ("ale_py", "cv2")):
            raise UsageError(f"{env_id} needs Repertory's extra `atari`: pip install '.[atari]' in a clone.")
        _import("ale_py")
    try:
        spec = gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        known = {key.lower(): key for key in gymnasium.registry}
        newest = max((key for key in known if key.startswith(f"{env_id.lower()}-v")), default=None)
        hint = f"Did you mean {known[newest]!r}?" if newest else str(error)
        raise UsageError(f"Unknown environment {env_id!r}. {hint}") from error
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # Another process has another __main__, so it needs the class itself.
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def find_env(env: str | EnvSpec | Factory) -> EnvSpec | Factory:
    """A Gymnasium id, `module:Id`, `file.py:factory` or `module:factory`, as what other processes can use."""
    if callable(env) or isinstance(env, EnvSpec):
        return env
    if not isinstance(env, str):
        raise UsageError(
            f"The environment should be an id or a factory, not {type(env).__name__}. "
            "Every actor makes its own, so pass a function that returns one."
        )
    where, _, name = env.rpartition(":")
    if not where:
        if env.endswith(".py"):
            raise UsageError(f"Unknown environment {env!r}. Name its factory too: {env}:make_env.")
        return registered(env)
    module = _import(where)
    if name in gymnasium.registry or not name.isidentifier():
        return registered(name)
    return _attribute(module, where, name)


def name_of(thing: str | EnvSpec | Factory) -> str | None:
    """A name that finds `thing` again from another process and folder, if it has one."""
    if isinstance(thing, EnvSpec):
        return thing.id
    if isinstance(thing, str):
        where, _, name = thing.rpartition(":")
        return f"{Path(where).expanduser().resolve()}:{name}" if where.endswith(".py") else thing
    module = sys.modules.get(getattr(thing, "__module__", ""))
    name = getattr(thing, "__name__", "")
    # A script is left out, since importing it might start its run again.
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return None
    file = getattr(module, "__file__", None)
    return f"{file}:{name}" if file and not module.__package__ else f"{module.__name__}:{name}"


def label(thing: Any) -> str:
    """For people, where there is no name: the functions that it is made of, each with its file."""
    if isinstance(thing, functools.partial):
        given = [*thing.args, *thing.keywords.values()]
        return " with ".join(
            [label(thing.func), *(label(each) if callable(each) else str(each)[:40] for each in given)]
        )
    module = sys.modules.get(getattr(thing, "__module__", ""))
    file, name = (
        Path(getattr(module, "__file__", None) or "").stem,
        getattr(thing, "__name__", type(thing).__name__),
    )
    return file if name == "make_agent" and file else f"{file}.{name}".lstrip(".")


def defining_module(thing: Any) -> str | None:
    """The module of a factory's own code, under any add-on or `functools.partial`."""
    while isinstance(thing, add_ons.Extended | functools.partial):
        thing = thing.inner if isinstance(thing, add_ons.Extended) else thing.func
    return getattr(thing, "__module__", None)


def import_folder(module_name: str) -> str | None:
    """Where a loaded module of the user's own was imported from. An installed one needs no such note."""
    file = getattr(sys.modules.get(module_name.partition(".")[0]), "__file__", None)
    if file is None or "site-packages" in file or "dist-packages" in file:
        return None
    path = Path(file).resolve()
    return str(path.parents[1] if path.stem == "__init__" else path.parent)
