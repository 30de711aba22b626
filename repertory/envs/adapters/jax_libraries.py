"""The libraries of JAX environments: their ids, and which adapter an environment needs.

Nothing here imports JAX until it has found such an environment.
"""

import dataclasses
import importlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium

from repertory.envs.vector_envs import OneOfBatch

if TYPE_CHECKING:
    from repertory.envs.jax_env import JaxEnv

# These wrappers change nothing that a compiled run would miss. The time limit is read from its wrapper.
_HARMLESS = (
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
)


class Library(NamedTuple):
    """A library's module, and a function that lists its ids from that module."""

    module: str
    ids: Callable[[ModuleType], Iterable[str]]


# By the namespace of their ids.
LIBRARIES = {
    "gymnax": Library("gymnax", lambda module: module.registered_envs),
    "brax": Library("brax.envs", lambda module: module._envs),
    "playground": Library("mujoco_playground", lambda module: module.registry.ALL_ENVS),
}


def _adapter(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


@dataclasses.dataclass(frozen=True)
class JaxEnvFactory:
    """Makes the environment with an id such as `gymnax/CartPole-v1`."""

    id: str

    def __call__(self, **kwargs: Any) -> Any:
        library, _, name = self.id.partition("/")
        if library == "gymnax":
            return _adapter("gymnax").make(name, **kwargs)
        return getattr(_adapter("brax"), f"make_{library}")(name, **kwargs)


def _is_a(thing: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)


def adapt(made: Any) -> "JaxEnv | None":
    """What a factory has returned as a JaxEnv, or None if it is some other kind of thing."""
    parts = made if isinstance(made, tuple) and len(made) == 2 else (made,)
    if hasattr(parts[0], "step_env") and hasattr(parts[0], "reset_env"):
        return _adapter("gymnax").adapt(*parts)
    if _is_a(made, "FuncEnv"):
        return _adapter("func_env").adapt(made)
    # Brax computes `observation_size` by running a reset, so it is only looked up.
    if {"action_size", "reset", "step"} <= set(dir(made)):
        return _adapter("brax").adapt(made)
    return None


class JaxEnvCache:
    """Holds a JaxEnv, which has no state, so that all copies in a process share it and its compilation."""

    def __init__(self) -> None:
        self._env: JaxEnv | None = None

    def __reduce__(self) -> Any:
        return JaxEnvCache, ()  # Another process makes its own.

    def get(self, kwargs: Mapping[str, Any]) -> "JaxEnv | None":
        """The JaxEnv, unless it was made with other arguments, or before JAX was given its accelerator."""
        return self._env if self._env and self._made_with == (kwargs, _default_device()) else None

    def put(self, kwargs: Mapping[str, Any], env: "JaxEnv") -> None:
        self._env, self._made_with = env, (kwargs, _default_device())


def _default_device() -> Any:
    import jax

    return jax.local_devices()[0]


def on_host(env: "JaxEnv", count: int, seed: int) -> gymnasium.vector.VectorEnv:
    """A vector environment of `count` copies."""
    from repertory.envs.jax_batch import JaxBatch

    return JaxBatch(env, count, seed)


def behind(env: gymnasium.Env) -> "JaxEnv | None":
    """The JaxEnv of a batch of one from `on_host`, or None for any other environment."""
    return getattr(env.batch.unwrapped, "jax_env", None) if isinstance(env, OneOfBatch) else None


def adapt_wrapped(env: gymnasium.Env, time_limit: int | None) -> "JaxEnv":
    """The JaxEnv of an environment in which `func_env_inside` finds a FuncEnv."""
    return _adapter("func_env").adapt(func_env_inside(env), time_limit)


def func_env_inside(env: gymnasium.Env) -> Any:
    """The FuncEnv in Gymnasium's own wrapper for one, as behind `phys2d/` ids, unless others wrap that."""
    while type(env) in _HARMLESS:
        env = env.env  # type: ignore[attr-defined]
    if not _is_a(env, "FunctionalJaxEnv"):
        return None
    own = {getattr(type(env), name).__qualname__.partition(".")[0] for name in ("reset", "step")}
    return env.func_env if own == {"FunctionalJaxEnv"} else None  # type: ignore[attr-defined]
