"""The wrappers of `--wrapper`, and a walk through all the layers of a wrapped environment."""

import copy
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from repertory.core.errors import UsageError, one_line
from repertory.envs.adapters import AdaptedEnv
from repertory.envs.vector_envs import OneOfBatch, unwrapped
from repertory.runtime import user_code
from repertory.runtime.user_code import find_function, import_code

_GAME = "a game of several agents"
# For each kind of environment: its base classes, and whose wrappers it takes.
_KINDS = {
    "a single environment": ({"Env"}, "gymnasium.wrappers"),
    "a batch": ({"VectorEnv"}, "gymnasium.wrappers.vector"),
    _GAME: ({"AECEnv", "ParallelEnv"}, "PettingZoo and SuperSuit"),
}


def _kind_of(some_class: Any) -> str | None:
    """Classes are known by name, so that PettingZoo need not be imported."""
    bases = {each.__name__ for each in getattr(some_class, "__mro__", ())}
    return next((kind for kind, (names, _) in _KINDS.items() if bases & names), None)


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """A class or a function that takes an environment and then these arguments, and returns another."""

    name: str
    wrap: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def is_class_of(self, kind: type) -> bool:
        return isinstance(self.wrap, type) and issubclass(self.wrap, kind)


def apply(wrappers: Sequence[Wrapper], env: Any) -> Any:
    """Wraps an environment or a batch. The first wrapper is innermost. If one fails, `env` is closed."""
    for wrapper in wrappers:
        try:
            env = _apply_one(wrapper, env)
        except BaseException:
            env.close()
            raise
    return env


def _apply_one(wrapper: Wrapper, env: Any) -> Any:
    kind, wanted = str(_kind_of(type(env))), _kind_of(wrapper.wrap)
    if wanted not in (None, kind):
        raise UsageError(
            f"The wrapper {wrapper.name} is for {wanted}, and the environment is {kind}. "
            f"It takes wrappers like those of {_KINDS[kind][1]}."
        )
    args, kwargs = copy.deepcopy((wrapper.args, wrapper.kwargs))
    try:
        wrapped = wrapper.wrap(env, *args, **kwargs)
    except Exception as error:
        raise UsageError(f"The wrapper {wrapper.name} fails. {one_line(error)}") from error
    if _kind_of(type(wrapped)) != kind:
        raise UsageError(f"The wrapper {wrapper.name} returned {type(wrapped).__name__}, not {kind}.")
    return wrapped


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outside in, and then itself. A batch leads to its first member."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, OneOfBatch):
        yield from layers(env.batch)
    elif isinstance(env, SyncVectorEnv):
        yield from layers(env.envs[0])
    elif isinstance(env, AdaptedEnv):
        yield from layers(env.adapted)
    elif _kind_of(type(env)) == _GAME:
        for inner in map(vars(env).get, ("env", "aec_env")):
            if _kind_of(type(inner)) == _GAME:
                yield from layers(inner)


class Watcher(Protocol):
    """Is shown one copy's episodes, with observations and actions as the environment has them."""

    def begin(self, observation: Any) -> None: ...

    def act(self, action: Any) -> None: ...

    def observe(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None: ...


class Watched(gymnasium.Wrapper):
    """Shows a single environment's episodes to a Watcher."""

    def __init__(self, env: gymnasium.Env, watcher: Watcher) -> None:
        super().__init__(env)
        self._watcher = watcher

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._watcher.begin(observation)
        return observation, info

    def step(self, action: Any) -> Any:
        self._watcher.act(action)
        result = self.env.step(action)
        self._watcher.observe(*result)
        return result


def time_limit(env: gymnasium.Env | VectorEnv) -> int | None:
    """The most steps that an episode can have, if a TimeLimit wrapper or a batch says so."""
    if isinstance(env, VectorEnv):
        inner = unwrapped(env)
        if isinstance(inner, SyncVectorEnv):
            own: list[Any] = list(map(time_limit, inner.envs))
            return max(own) if all(own) else None
        config = getattr(inner.spec, "config", inner.spec)  # EnvPool's spec has its settings in a config.
        return getattr(inner, "max_episode_steps", None) or getattr(config, "max_episode_steps", None)
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    if isinstance(env, OneOfBatch):
        limits += filter(None, [time_limit(env.batch)])
    return min(limits, default=None)


_SPEC = re.compile(r"(?P<where>.+?):(?P<name>[^\W\d]\w*)\s*(?:=(?P<arguments>.*))?", re.DOTALL)


def _parse(spec: str) -> re.Match[str]:
    if not (parts := _SPEC.fullmatch(spec.strip())):
        module, _, name = spec.partition("=")[0].rpartition(".")
        hint = f" Did you mean {module}:{name}?" if module and name != "py" and ":" not in module else ""
        raise UsageError(
            f"A wrapper should be module:Class or file.py:callable, with any JSON arguments after an =, "
            f"not {spec!r}.{hint}"
        )
    return parts


def _spec_of(wrapper: Any) -> str:
    """The text for a class or a function, or for a `functools.partial` of one with keywords."""
    is_partial = isinstance(wrapper, functools.partial) and not wrapper.args
    name = user_code.name_of_function(wrapper.func if is_partial else wrapper) if callable(wrapper) else None
    if name is None:
        raise UsageError(
            f"A run remembers its wrappers by name, and {wrapper!r} has none that can be imported. "
            "Define it in a module other than the running script, or apply it in the environment's factory."
        )
    try:
        return f"{name}={json.dumps(wrapper.keywords)}" if is_partial else name
    except TypeError as error:
        raise UsageError(f"The arguments of the wrapper {name} must be plain data. {error}.") from error


def as_stored(given: Sequence[Any]) -> tuple[str, ...]:
    """Texts that find the same wrappers from another process and another folder."""
    parsed = [_parse(each if isinstance(each, str) else _spec_of(each)) for each in given]
    return tuple(
        f"{user_code.with_absolute_path(each['where'] + ':' + each['name'])}{each.string[each.end('name') :]}"
        for each in parsed
    )


def module_of(spec: str) -> str:
    return _parse(spec)["where"]


def short_name(spec: str) -> str:
    """The text without any folders, which is the same on every host."""
    parts = _parse(spec)
    return parts["where"].rpartition("/")[2] + parts.string[parts.end("where") :]


def from_name(spec: str) -> Wrapper:
    """A JSON object gives keyword arguments, a list gives positional ones, and any other value gives one."""
    where, name, text = _parse(spec).groups()
    try:
        arguments = json.loads("[]" if text is None else text)
    except ValueError as error:
        raise UsageError(
            f"The arguments of the wrapper {name} should be JSON, not {text!r}: {error}. "
            f"""In a shell, put the whole in single quotes, as in '{where}:{name}={{"key": "text"}}'."""
        ) from error
    wrap = find_function(import_code(where), where, name)
    if isinstance(arguments, dict):
        return Wrapper(name, wrap, kwargs=arguments)
    return Wrapper(name, wrap, arguments if isinstance(arguments, list) else [arguments])
