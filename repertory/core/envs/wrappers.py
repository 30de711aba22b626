"""The wrappers of `--wrapper`, and a walk through all the layers of a wrapped environment."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from repertory.core.envs.adapters.dm_env_adapter import FromDmEnv
from repertory.core.envs.vector_envs import OneOfBatch
from repertory.core.errors import UsageError, one_line

# For each kind of environment: how messages call it, and the wrappers that it takes.
_KINDS: dict[Any, tuple[str, str]] = {
    gymnasium.Env: ("a single environment", "gymnasium.wrappers"),
    VectorEnv: ("a batch", "gymnasium.wrappers.vector"),
}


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
    kind = next(each for each in _KINDS if isinstance(env, each))
    for wrapper in wrappers:
        try:
            env = _apply_one(wrapper, env, kind)
        except BaseException:
            env.close()
            raise
    return env


def _apply_one(wrapper: Wrapper, env: Any, kind: type) -> Any:
    what, library = _KINDS[kind]
    for other in _KINDS.keys() - {kind}:
        if wrapper.is_class_of(other):
            raise UsageError(
                f"The wrapper {wrapper.name} is for {_KINDS[other][0]}, and the environment is {what}. "
                f"It takes wrappers like those of {library}."
            )
    args, kwargs = copy.deepcopy((wrapper.args, wrapper.kwargs))
    try:
        wrapped = wrapper.wrap(env, *args, **kwargs)
    except Exception as error:
        raise UsageError(f"The wrapper {wrapper.name} fails. {one_line(error)}") from error
    if not isinstance(wrapped, kind):
        raise UsageError(f"The wrapper {wrapper.name} returned {type(wrapped).__name__}, not {what}.")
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
