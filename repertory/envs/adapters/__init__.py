"""One module for each library of environments. A new one defines `ADAPTER`, and is listed in `_MODULES`.

An adapter turns what its library makes into one of the four kinds that Repertory steps: a Gymnasium `Env`, a
Gymnasium `VectorEnv`, a `JaxEnv` or a `Game`. Actors may have to go without JAX, so an adapter imports JAX
and its library only inside its functions. `atari.py` only preprocesses games that Gymnasium has registered.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium

from repertory.core.errors import UsageError, one_line

_MODULES = (
    "pettingzoo",
    "torch_batch",
    "jumanji",
    "dm_env",
    "envpool",
    "gymnax",
    "func_env",
    "brax",
)


class Library(NamedTuple):
    """A library whose environments have ids of the form `namespace/Name`.

    Attributes:
        module: the module to import.
        extra: the extra of Repertory that installs it.
        ids: lists the names, given that module.
        make: makes an environment from a name and keyword arguments. It is called as a user's factory is.
            For `--video`, it needs an argument named `render_mode`.
        requirement: what else it needs, for the message that says that it is missing.
        randomiser: gives the domain randomisation that the library registers for a name, or None.
    """

    module: str
    extra: str
    ids: Callable[[ModuleType], Iterable[str]]
    make: Callable[..., Any]
    requirement: str = ""
    randomiser: Callable[[str], Any] = lambda name: None


class Adapter(NamedTuple):
    """How to use one library's environments.

    Attributes:
        recognises: whether an object that a factory has returned is from this library.
        adapt: turns such an object into one of the four kinds.
        libraries: by namespace, where ids lead to such objects.
        seeded_when_made: if `reset` takes no seed, what to call an environment, and what follows if its
            factory takes none either.
    """

    recognises: Callable[[Any], bool]
    adapt: Callable[[Any], Any]
    libraries: Mapping[str, Library] = {}
    seeded_when_made: tuple[str, str] | None = None


class AdaptedEnv(gymnasium.Env):
    """Gymnasium's interface to another library's environment. Curricula and goals look into `adapted` too."""

    adapted: Any


@functools.cache
def _adapters() -> list[Adapter]:
    return [importlib.import_module(f"{__name__}.{name}").ADAPTER for name in _MODULES]


def is_a(thing: Any, class_name: str) -> bool:
    """`isinstance`, for a class whose library may not be installed."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)


def adapter_of(made: Any) -> Adapter | None:
    return next((each for each in _adapters() if each.recognises(made)), None)


def libraries() -> dict[str, Library]:
    """Every library that has ids of its own, by their namespace."""
    return {namespace: library for each in _adapters() for namespace, library in each.libraries.items()}


@dataclasses.dataclass(frozen=True)
class LibraryFactory:
    """The factory of the environment with an id such as `gymnax/CartPole-v1`."""

    id: str

    @property
    def _make(self) -> Callable[..., Any]:
        namespace, _, name = self.id.partition("/")
        return functools.partial(libraries()[namespace].make, name)

    @property
    def randomiser(self) -> Callable[..., Any] | None:
        namespace, _, name = self.id.partition("/")
        return libraries()[namespace].randomiser(name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._make)

    def __call__(self, **kwargs: Any) -> Any:
        return self._make(**kwargs)

    @contextlib.contextmanager
    def naming_its_library(self, has_arguments: bool) -> Iterator[None]:
        """Says so if an exception comes from the library's code. Some ids fail with newer dependencies."""
        package = libraries()[self.id.partition("/")[0]].module.partition(".")[0]
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            places = [(frame.f_globals.get("__name__", ""), line) for frame, line in frames]
            if not (own := [each for each in places if each[0].partition(".")[0] == package]):
                raise
            names = (name for name in ("jax", "mujoco") if name in sys.modules)
            versions = " and ".join(f"{name} {sys.modules[name].__version__}" for name in names)
            unless = "Unless env_kwargs are wrong, the" if has_arguments else "The"
            raise UsageError(
                f"{self.id} fails in {package}'s own code ({own[-1][0]}, line {own[-1][1]}). "
                f"{one_line(error).rstrip('.')}. {unless} fault is that library's."
                + f" It may not support {versions}."
                * bool(versions)
            ) from error
