"""Making an environment in any process, from a Gymnasium spec or from a user's factory."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dm_env
import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.vector import VectorEnv

from repertory.core.errors import UsageError
from repertory.envs import vector_envs, wrappers
from repertory.envs.adapters import atari, jax_libraries, pettingzoo
from repertory.envs.adapters.dm_env import FromDmEnv
from repertory.envs.batch import time_limit
from repertory.envs.masks import MaskInObservation

if TYPE_CHECKING:
    from repertory.envs.jax_env import JaxEnv

OLD_GYM_CURE = (
    "Gymnasium needs `reset(*, seed=None, options=None)` to return `(observation, info)`, and `step` to "
    "return `(observation, reward, terminated, truncated, info)`. Change the environment, or wrap it in "
    "`shimmy.GymV21CompatibilityV0(env=env)`, or `GymV26CompatibilityV0` for Gym 0.26."
)


def _parameter(factory: Callable[..., Any], name: str) -> inspect.Parameter | None:
    try:
        return inspect.signature(factory).parameters.get(name)
    except (TypeError, ValueError):
        return None


def takes_seed(factory: Callable[..., Any]) -> bool:
    """Whether a factory has an argument named `seed`."""
    return _parameter(factory, "seed") is not None


def needs_num_envs(factory: Callable[..., Any]) -> bool:
    """Whether a factory has an argument named `num_envs` with no default."""
    return getattr(_parameter(factory, "num_envs"), "default", None) is inspect.Parameter.empty


def _checked(batch: VectorEnv, count: int) -> VectorEnv:
    with contextlib.ExitStack() as stack:
        stack.callback(batch.close)
        vector_envs.check(batch, count)
        stack.pop_all()
    vector_envs.protect_last_observations(batch)
    return batch


@dataclasses.dataclass(frozen=True)
class EnvMaker:
    """Makes a copy of an environment from a seed, in any process. A vector environment gives a batch of one.

    Attributes:
        source: a Gymnasium spec, or a user's factory.
        kwargs: arguments for the environment.
        registered: a spec that the factory looks up by id, which another process may not have registered.
        masked: whether to move the environment's action masks into its observations.
        batched: whether the environment has batches of its own, which `batch` makes.
        is_jax: whether the factory returns a JAX environment.
        wrapped_in: the wrappers of `--wrapper`, innermost first.
    """

    source: Registration | Callable[..., Any]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    registered: Registration | None = None
    masked: bool = False
    batched: bool = False
    is_jax: bool = False
    wrapped_in: Sequence[wrappers.Wrapper] = ()
    _cache: jax_libraries.JaxEnvCache = dataclasses.field(
        default_factory=jax_libraries.JaxEnvCache, compare=False, repr=False
    )

    def __call__(self, seed: int) -> gymnasium.Env:
        """A PettingZoo environment comes back as a Game, which only `Games` can step."""
        env = self._make(seed)
        if pettingzoo.kind_of(env):
            env = wrappers.apply(self.wrapped_in, env)
            return pettingzoo.kind_of(env)(env)  # type: ignore[misc,return-value]
        if self.wrapped_in and isinstance(env, vector_envs.OneOfBatch) and self._wraps_batch(env):
            env = vector_envs.OneOfBatch(wrappers.apply(self.wrapped_in, env.batch))
        else:
            env = wrappers.apply(self.wrapped_in, env)
        return MaskInObservation(env) if self.masked else env

    def batch(self, count: int, seed: int) -> VectorEnv:
        """Makes a vector environment of `count` copies. `masked` does not apply to it."""
        return wrappers.apply(self.wrapped_in, self._make_batch(count, seed))

    @property
    def _has_batch_wrappers(self) -> bool:
        return any(each.is_class_of(VectorEnv) for each in self.wrapped_in)

    def _wraps_batch(self, env: vector_envs.OneOfBatch) -> bool:
        """A JAX environment, like an Atari game, is given whichever form its wrappers need."""
        return self._has_batch_wrappers or not jax_libraries.behind(env)

    def _make_batch(self, count: int, seed: int) -> VectorEnv:
        if isinstance(self.source, Registration):
            return atari.batch(self.source, self.kwargs, count)
        if self.is_jax:
            return jax_libraries.on_host(self.jax_env(seed), count, seed)
        made = self._call_factory(seed, num_envs=count)
        if not isinstance(made, VectorEnv):
            raise UsageError(
                f"The environment's factory returned a vector environment for num_envs=1, and "
                f"{type(made).__name__} for num_envs={count}."
            )
        return _checked(made, count)

    def jax_env(self, seed: int) -> "JaxEnv":
        """The environment as pure functions. It must be a JAX one, or Gymnasium's wrapper of a FuncEnv."""
        with contextlib.closing(self._make(seed)) as env:
            return jax_libraries.behind(env) or jax_libraries.adapt_wrapped(env, time_limit(env))

    def _call_factory(self, seed: int, **size: int) -> Any:
        assert callable(self.source)
        if self.registered is not None:
            gymnasium.registry.setdefault(self.registered.id, self.registered)
        # dm_env and EnvPool have no seeded reset, so their seed can only go to the factory.
        return self.source(**{**({"seed": seed} if takes_seed(self.source) else {}), **size, **self.kwargs})

    def _make(self, seed: int) -> gymnasium.Env:
        if isinstance(self.source, Registration):
            if atari.is_preprocessed(self.source, self.kwargs):
                if self._has_batch_wrappers and atari.can_batch(self.source, self.kwargs):
                    return vector_envs.OneOfBatch(atari.batch(self.source, self.kwargs, 1))
                return atari.single(self.source, self.kwargs)
            return gymnasium.make(self.source, **{"disable_env_checker": True, **self.kwargs})
        if cached := self._cache.get(self.kwargs):
            return vector_envs.OneOfBatch(jax_libraries.on_host(cached, 1, seed))
        size = None if "num_envs" in self.kwargs else _parameter(self.source, "num_envs")
        # To a factory of single environments, `num_envs` means something else, so a default is tried first.
        asks_for_one = size is not None and (self.batched or size.default in (size.empty, 1))
        env = self._call_factory(seed, num_envs=1) if asks_for_one else self._call_factory(seed)
        if isinstance(env, VectorEnv):
            if asks_for_one:
                return vector_envs.OneOfBatch(_checked(env, 1))
            env.close()
            if size is not None:
                return dataclasses.replace(self, batched=True)._make(seed)
            raise UsageError(
                "The environment's factory returned a vector environment. Such a factory needs an argument "
                "named `num_envs`, which --envs-per-actor sets, and env_kwargs must leave it out."
            )
        if isinstance(env, gymnasium.Env) or pettingzoo.kind_of(env):
            return env
        if isinstance(env, dm_env.Environment) or hasattr(env, "observation_spec"):
            return FromDmEnv(env)
        if adapted := jax_libraries.adapt(env):
            if not takes_seed(self.source):
                self._cache.put(self.kwargs, adapted)
            return vector_envs.OneOfBatch(jax_libraries.on_host(adapted, 1, seed))
        is_old_gym = any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__)
        raise UsageError(
            f"The environment's factory returned {type(env).__name__}, where one Gymnasium or dm_env "
            "environment, a Gymnasium VectorEnv, or a JAX or PettingZoo environment is needed."
            + f" That one is for the old Gym. {OLD_GYM_CURE}"
            * is_old_gym
        )
