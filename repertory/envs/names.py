"""From the name that a user types to an environment."""

import contextlib
import dataclasses
import difflib
import importlib
import importlib.util
import re
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from repertory.core.errors import UsageError
from repertory.envs import adapters
from repertory.envs.adapters import LibraryFactory
from repertory.runtime.user_code import Factory, find_function, import_code


def _likely_package(env_id: str) -> str:
    """An installed package that is named as the id begins, or else a placeholder. Nothing is imported."""
    word = re.split(r"\W", env_id.lower())[0]
    names = (word, f"{word}_env", f"gym_{word}", f"gymnasium_{word}") if word.isidentifier() else ()
    return next((name for name in names if importlib.util.find_spec(name)), "module")


def registered_spec(env_id: str) -> Registration:
    """The registration of a Gymnasium id, in a form that other processes can use."""
    if env_id.startswith("ALE/"):
        if not all(importlib.util.find_spec(name) for name in ("ale_py", "cv2")):
            raise UsageError(f"{env_id} needs Repertory's extra `atari`: pip install '.[atari]' in a clone.")
        import_code("ale_py", is_library=True)
    try:
        spec = gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        known = {key.lower(): key for key in gymnasium.registry}
        newest = max((key for key in known if key.startswith(f"{env_id.lower()}-v")), default=None)
        hint = f"Did you mean {known[newest]!r}?" if newest else str(error)
        if not (newest or isinstance(error, gymnasium.error.VersionNotFound | gymnasium.error.DeprecatedEnv)):
            hint = (
                f"{hint} If a package registers it, put that first, as in {_likely_package(env_id)}:{env_id}."
            )
        raise UsageError(f"Unknown environment {env_id!r}. {hint}") from error
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # Another process has another __main__, so it needs the class itself.
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _library_factory(env_id: str) -> LibraryFactory:
    namespace, _, name = env_id.partition("/")
    library = adapters.libraries()[namespace]
    if not importlib.util.find_spec(library.module.partition(".")[0]):
        also = library.requirement and f", on {library.requirement}"
        raise UsageError(
            f"{env_id} needs Repertory's extra `{library.extra}`{also}: "
            f"pip install '.[{library.extra}]' in a clone."
        )
    with contextlib.redirect_stdout(sys.stderr):  # MJX prints warnings, which `eval --json` must not.
        known = list(library.ids(import_code(library.module, is_library=True)))
    if name not in known:
        (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise UsageError(f"Unknown environment {env_id!r}. Did you mean '{namespace}/{nearest}'?")
    return LibraryFactory(env_id)


def find_env(env: str | Registration | Factory) -> Registration | Factory:
    """An id, `library/Id`, `module:Id` or a factory's name, as what other processes can use."""
    if callable(env) or isinstance(env, Registration):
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
        if env.partition("/")[0] in adapters.libraries() and "/" in env and env not in gymnasium.registry:
            return _library_factory(env)
        return registered_spec(env)
    module = import_code(where)
    if name in gymnasium.registry or not name.isidentifier():
        return registered_spec(name)
    return find_function(module, where, name)
