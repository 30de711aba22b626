"""Haiku functions with their parameters bound, so that a loss can call `net.q(obs)`."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax

from repertory.core import precision
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, suggest
from repertory.core.flax_nets import from_flax, is_flax

__all__ = ["Bound", "Network", "Variables", "from_flax", "with_mode"]


class _NoSuchNetwork(AttributeError, UsageError):
    """A loss calls a network by a wrong name. As a UsageError, it is reported before the run starts."""


class Variables(NamedTuple):
    """A network's parameters, and its mutable state, such as batch norm's averages."""

    params: Tree
    state: Tree


class Call(NamedTuple):
    """One call of a network. Another call that runs in its `context` sees observations as it did."""

    bound: "Bound"
    args: tuple[Any, ...]
    output: Any
    context: contextvars.Context


_WATCHED: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("watched", default=None)


@contextlib.contextmanager
def watching() -> Iterator[list[Call]]:
    """Collects the calls of networks that are made inside the `with` block."""
    token = _WATCHED.set(calls := list[Call]())
    try:
        yield calls
    finally:
        _WATCHED.reset(token)


_MODES: contextvars.ContextVar[Mapping[str, bool] | None] = contextvars.ContextVar("modes", default=None)


@contextlib.contextmanager
def in_mode(names: Collection[str], training: bool) -> Iterator[None]:
    """Inside the `with` block, the networks of these names run in this mode, whoever calls them."""
    token = _MODES.set(dict.fromkeys(names, training))
    try:
        yield
    finally:
        _MODES.reset(token)


def with_mode(function: Callable[..., Any], training: bool) -> Callable[..., Any]:
    """Returns `function` with its `training` argument set, or unchanged if it has no such argument.

    A Flax module becomes a haiku function first.
    """
    function = from_flax(function) if is_flax(function) else function
    takes_training = "training" in inspect.signature(function).parameters
    return functools.partial(function, training=training) if takes_training else function


class Network:
    """A haiku function, or a Flax module, and example arguments to initialise it with.

    A function with an argument named `training` is told whether the current objective trains it.

    Example:
        ```python
        Network(lambda obs: hk.nets.MLP([64, 2])(obs), task.observation)
        ```
    """

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        def told(training: bool, /, *args: Any, **kwargs: Any) -> Any:
            with precision.layers():
                return with_mode(function, training)(*args, **kwargs)

        self._pure, self._example = hk.transform_with_state(told), example

    def _init(self, key: Array) -> Variables:
        return Variables(*self._pure.init(key, True, *self._example))

    def _apply(self, variables: Variables, key: Array, training: bool, args: Any, kwargs: Any) -> Any:
        return self._pure.apply(*variables, key, training, *args, **kwargs)


class Bound:
    """The `net` and `target` that a loss receives: an object with each network as a callable attribute.

    Every call gets its own random key. The networks named in `training` run in training mode, and keep the
    changes that a call makes to their state.
    """

    def __init__(
        self,
        networks: Mapping[str, Network],
        variables: Mapping[str, Variables],
        key: Array | None = None,
        training: Collection[str] = (),
        owner: Any = None,
    ) -> None:
        self._owner = owner
        self._networks, self._variables = networks, dict(variables)
        self._key, self._training, self._calls = key, training, 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._variables:
            raise _NoSuchNetwork(f"There is no network {name!r} here. {suggest(name, self._variables)}")
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        key = None if self._key is None else jax.random.fold_in(self._key, self._calls)
        variables, training = self._variables[name], (_MODES.get() or {}).get(name, name in self._training)
        output, state = self._networks[name]._apply(variables, key, training, args, kwargs)
        if training:
            self._variables[name] = variables._replace(state=state)
        if (calls := _WATCHED.get()) is not None:
            calls.append(Call(self, args, output, contextvars.copy_context()))
        return output
