"""From the name that a user types to an environment's source, and from that to copies in any process."""

import contextlib
import dataclasses
import difflib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from repertory.core.errors import UsageError, one_line
from repertory.envs import adapters, raw_observations, vector_envs, wrappers
from repertory.envs.adapters import LibraryFactory, atari, brax, func_env, pettingzoo, torch_batch
from repertory.envs.adapters.pettingzoo import Game
from repertory.envs.vector_envs import OneOfBatch, jax_env_behind, unwrapped
from repertory.runtime.nodes import Activity, doing, note_progress
from repertory.runtime.user_code import Factory, find_function, import_code

if TYPE_CHECKING:
    from repertory.envs.jax_env import JaxEnv

OLD_GYM_CURE = (
    "Gymnasium needs `reset(*, seed=None, options=None)` to return `(observation, info)`, and `step` to "
    "return `(observation, reward, terminated, truncated, info)`. Change the environment, or wrap it in "
    "`shimmy.GymV21CompatibilityV0(env=env)`, or `GymV26CompatibilityV0` for Gym 0.26."
)


_FUNC_ENV_CURE = (
    " For a JAX library that Repertory does not know, wrap its functions in a Gymnasium FuncEnv, as "
    "examples/func_env.py does."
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


def _adapted(made: Any, randomiser: Callable[..., Any] | None = None) -> Any:
    """What a factory has returned, as a Gymnasium Env or VectorEnv, a JaxEnv or a Game."""
    if randomiser:
        return brax.adapt(made, randomiser)
    # Some games and simulators inherit from gymnasium.Env, and do not keep to its interface.
    is_other = any(each.ADAPTER.recognises(made) for each in (pettingzoo, torch_batch))
    if isinstance(made, gymnasium.Env | VectorEnv) and not is_other:
        return made
    if adapter := adapters.adapter_of(made):
        return adapter.adapt(made)
    is_old_gym = any(kind.__module__.partition(".")[0] == "gym" for kind in type(made).__mro__)
    raise UsageError(
        f"The environment's factory returned {type(made).__name__}, where one Gymnasium or dm_env "
        "environment, a Gymnasium VectorEnv, or a JAX or PettingZoo environment is needed."
        + (f" That one is for the old Gym. {OLD_GYM_CURE}" if is_old_gym else _FUNC_ENV_CURE)
    )


class _JaxEnvCache:
    """Holds a JaxEnv, which has no state, so that all copies in a process share it and its compilation."""

    def __init__(self) -> None:
        self._env: JaxEnv | None = None

    def __reduce__(self) -> Any:
        return _JaxEnvCache, ()  # Another process makes its own.

    def get(self, kwargs: Mapping[str, Any]) -> "JaxEnv | None":
        """The JaxEnv, unless it was made with other arguments, or before JAX was given its accelerator."""
        return self._env if self._env and self._made_with == (kwargs, _default_device()) else None

    def put(self, kwargs: Mapping[str, Any], env: "JaxEnv") -> None:
        self._env, self._made_with = env, (kwargs, _default_device())


def _default_device() -> Any:
    import jax

    return jax.local_devices()[0]


@dataclasses.dataclass(frozen=True)
class EnvMaker:
    """Makes a copy of an environment from a seed, in any process. A vector environment gives a batch of one.

    Attributes:
        source: a Gymnasium registration, or a factory.
        kwargs: arguments for the environment.
        wrapped_in: the wrappers of `--wrapper`, innermost first.
        registered: a registration that the factory looks up by id, which another process may lack.
        batched: whether the environment has batches of its own, which `batch` makes.
        may_mix_tasks: whether the members of such a batch may be different tasks.
        gives_raw: whether any NormalizeObservation in it is switched off.
        randomiser: the function of `--randomise`, if the environment gets one.
        kept_info: the keys of `info` that a JAX environment is to give, even if they are arrays.
    """

    source: Registration | Callable[..., Any]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    wrapped_in: Sequence[wrappers.Wrapper] = ()
    registered: Registration | None = None
    batched: bool = False
    may_mix_tasks: bool = False
    gives_raw: bool = False
    randomiser: Callable[..., Any] | None = None
    kept_info: tuple[str, ...] = ()
    _cache: _JaxEnvCache = dataclasses.field(default_factory=_JaxEnvCache, compare=False, repr=False)

    def __call__(self, seed: int) -> Any:
        """A Gymnasium Env, or a Game."""
        return self._finished(self._wrapped(seed))

    def _finished(self, env: Any) -> Any:
        return raw_observations.switch_off(env) if self.gives_raw else env

    def _wrapped(self, seed: int) -> Any:
        env = self._unwrapped(seed)
        if not self.wrapped_in:
            return env
        if isinstance(env, Game):
            return _adapted(wrappers.apply(self.wrapped_in, env.env))
        # A JAX environment, like an Atari game, is given whichever form its wrappers need.
        if isinstance(env, OneOfBatch) and (self._has_batch_wrappers or not jax_env_behind(env)):
            return OneOfBatch(wrappers.apply(self.wrapped_in, env.batch))
        return wrappers.apply(self.wrapped_in, env)

    def batch(self, count: int, seed: int) -> VectorEnv:
        """Makes a vector environment of `count` copies."""
        if isinstance(self.source, Registration):
            made = atari.batch(self.source, self.kwargs, count)
        elif not isinstance(made := self._from_factory(count, seed), VectorEnv):
            raise UsageError(
                f"The environment's factory returned a vector environment for num_envs=1, and "
                f"{type(made).__name__} for num_envs={count}."
            )
        return self._finished(wrappers.apply(self.wrapped_in, made))

    def jax_env(self, seed: int) -> "JaxEnv":
        """The environment as pure functions. It must be a JAX one, or Gymnasium's wrapper of a FuncEnv."""
        with contextlib.closing(self._unwrapped(seed)) as env:
            return jax_env_behind(env) or func_env.adapt(func_env.inside(env), wrappers.time_limit(env))

    def with_batch_info(self, env: Any) -> "EnvMaker":
        """This maker with `batched` and `may_mix_tasks` set, given a copy that it has made."""
        source: Any = self.source
        if atari.is_preprocessed(source, self.kwargs) and not self.wrapped_in:
            return dataclasses.replace(self, batched=atari.can_batch(source, self.kwargs))
        batched = isinstance(env, OneOfBatch)
        may_mix_tasks = batched and not vector_envs.has_equal_members(env.batch)
        return dataclasses.replace(self, batched=batched, may_mix_tasks=may_mix_tasks)

    @property
    def _has_batch_wrappers(self) -> bool:
        return any(each.is_class_of(VectorEnv) for each in self.wrapped_in)

    def _unwrapped(self, seed: int) -> Any:
        if not isinstance(self.source, Registration):
            made = self._from_factory(1, seed)
            return OneOfBatch(made) if isinstance(made, VectorEnv) else made
        if self.randomiser:
            raise UsageError(brax.ONLY_THESE_RANDOMISE)
        if not atari.is_preprocessed(self.source, self.kwargs):
            return gymnasium.make(self.source, **{"disable_env_checker": True, **self.kwargs})
        if self._has_batch_wrappers and atari.can_batch(self.source, self.kwargs):
            return OneOfBatch(atari.batch(self.source, self.kwargs, 1))
        return atari.single(self.source, self.kwargs)

    def _from_factory(self, count: int, seed: int) -> Any:
        """A vector environment of `count` copies if the factory gives batches, or else one Env or Game."""
        assert callable(self.source)
        size = None if "num_envs" in self.kwargs else _parameter(self.source, "num_envs")
        # To a factory of single environments, `num_envs` means something else, so a default is tried first.
        is_sized = size is not None and (self.batched or size.default in (size.empty, 1))
        # dm_env and EnvPool have no seeded reset, so their seed can only go to the factory.
        given = {"seed": seed} if takes_seed(self.source) else {}
        if (made := self._cache.get(self.kwargs)) is None:
            if self.registered is not None:
                gymnasium.registry.setdefault(self.registered.id, self.registered)
            with contextlib.ExitStack() as stack:
                if isinstance(self.source, LibraryFactory):
                    stack.enter_context(self.source.naming_its_library(bool(self.kwargs)))
                sized = {"num_envs": count} if is_sized else {}
                made = _adapted(self.source(**given | sized | {**self.kwargs}), self.randomiser)
        if isinstance(made, VectorEnv):
            if is_sized:
                return _checked(made, count)
            made.close()
            if size is not None:
                return dataclasses.replace(self, batched=True)._from_factory(count, seed)
            raise UsageError(
                "The environment's factory returned a vector environment. Such a factory needs an argument "
                "named `num_envs`, which --envs-per-actor sets, and env_kwargs must leave it out."
            )
        if isinstance(made, gymnasium.Env | Game):
            return made
        from repertory.envs.jax_batch import JaxBatch

        if not given:
            self._cache.put(self.kwargs, made)
        return JaxBatch(made.keeping(self.kept_info), count, seed)


class Copies(NamedTuple):
    """The copies that were made, and why there are fewer than were asked for, if there are."""

    envs: list[Any]
    shortfall: str | None = None


def _innermost(env: Any) -> Any:
    inner = env.unwrapped if isinstance(env, Game) else unwrapped(env)
    if isinstance(inner, OneOfBatch):
        return unwrapped(inner.member or inner.batch)
    return inner.adapted if isinstance(inner, adapters.AdaptedEnv) else inner


def make_copies(
    make_env: Callable[[int], gymnasium.Env],
    seeds: Sequence[int],
    stack: contextlib.ExitStack,
    allow_fewer: bool,
    beside: Sequence[gymnasium.Env] = (),
) -> Copies:
    """One copy for each seed, each of which `stack` will close, after those that already exist `beside` them.

    Some simulators allow one instance in a process, and some factories always return the same object. With
    `allow_fewer`, that gives fewer copies. Without it, that is an error, so copies never step each other.
    """
    envs = {id(_innermost(env)): env for env in beside}
    for seed in seeds:
        try:
            with doing(Activity.LOADING):
                env = make_env(seed)
        except (Exception, SystemExit) as error:
            if not (allow_fewer and envs):
                raise
            return Copies(list(envs.values()), f"a second copy fails with {one_line(error).rstrip('.')}")
        note_progress()
        if id(_innermost(env)) in envs:
            shortfall = "its factory returns the same object each time"
            if not allow_fewer:
                raise ValueError(f"The environment's copies would step each other: {shortfall}.")
            return Copies(list(envs.values()), shortfall)
        envs[id(_innermost(env))] = stack.enter_context(contextlib.closing(env))
    return Copies(list(envs.values()))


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
