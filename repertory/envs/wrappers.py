"""The wrappers of `--wrapper`, and a walk through all the layers of a wrapped environment."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from repertory.core.errors import UsageError, one_line
from repertory.envs.adapters.dm_env import FromDmEnv
from repertory.envs.vector_envs import OneOfBatch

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
    elif isinstance(env, FromDmEnv):
        yield from layers(env.adapted)
    elif _kind_of(type(env)) == _GAME:
        for inner in (
            each for each in map(vars(env).get, ("env", "aec_env")) if _kind_of(type(each)) == _GAME
        ):
            yield from layers(inner)
