"""Haiku functions with their parameters bound, so that a loss can call `net.q(obs)`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, suggest
from repertory.core.flax_nets import from_flax, is_flax

__all__ = ["Bound", "Network", "Variables", "from_flax", "with_mode"]

# Layers narrower than this stay float32. Raw observations and value heads need more than bfloat16's eight
# bits of precision, and such layers cost almost nothing.
_NARROW = 32


class NoSuchNetwork(AttributeError, UsageError):
    """A loss calls a network by a wrong name. As a UsageError, it is reported before the run starts."""


class Variables(NamedTuple):
    """A network's parameters, and its mutable state, such as batch norm's averages."""

    params: Tree
    state: Tree


class InTraining(NamedTuple):
    """Stands for the Variables of a network that runs in training mode, whoever binds it.

    Attributes:
        on_call: receives the network's new state after each call. As a Partial, it is no leaf of the tree.
    """

    params: Tree
    state: Tree
    on_call: jax.tree_util.Partial


def with_mode(function: Callable[..., Any], training: bool) -> Callable[..., Any]:
    """Returns `function` with its `training` argument set, or unchanged if it has no such argument.

    A Flax module becomes a haiku function first.
    """
    function = from_flax(function) if is_flax(function) else function
    takes_training = "training" in inspect.signature(function).parameters
    return functools.partial(function, training=training) if takes_training else function


def _call_in_bfloat16(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A haiku interceptor for wide layers. Their parameters and their outputs stay float32."""
    layer = context.module
    if context.method_name != "__call__" or not args or not isinstance(layer, hk.Linear | hk.ConvND):
        return call(*args, **kwargs)
    if isinstance(layer, hk.Linear) and min(args[0].shape[-1], layer.output_size) < _NARROW:
        return call(*args, **kwargs)
    with hk.custom_getter(lambda get, value, _: get(value.astype(jnp.bfloat16))):
        return call(args[0].astype(jnp.bfloat16), *args[1:], **kwargs).astype(jnp.float32)


class Network:
    """A haiku function, or a Flax module, and example arguments to initialise it with.

    A function with an argument named `training` is told whether the current objective trains it.

    Example:
        ```python
        Network(lambda obs: hk.nets.MLP([64, 2])(obs), task.observation)
        ```
    """

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        def told(training: bool, precision: str, args: Any, kwargs: Any) -> Any:
            is_half = precision == "bfloat16"
            with hk.intercept_methods(_call_in_bfloat16) if is_half else contextlib.nullcontext():
                return with_mode(function, training)(*args, **kwargs)

        self._pure, self._example = hk.transform_with_state(told), example

    def _init(self, key: Array) -> Variables:
        return Variables(*self._pure.init(key, True, "float32", self._example, {}))


class Bound:
    """The `net` and `target` that a loss receives: an object with each network as a callable attribute.

    Every call gets its own random key. The networks named in `training` run in training mode, and keep the
    changes that a call makes to their state.
    """

    def __init__(
        self,
        networks: Mapping[str, Network],
        variables: Mapping[str, Variables | InTraining],
        key: Array | None = None,
        training: Collection[str] = (),
        precision: str = "float32",
    ) -> None:
        self._networks, self._variables = networks, dict(variables)
        self._key, self._training, self._precision, self._calls = key, training, precision, 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._variables:
            raise NoSuchNetwork(f"There is no network {name!r} here. {suggest(name, self._variables)}")
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        key = None if self._key is None else jax.random.fold_in(self._key, self._calls)
        variables = self._variables[name]
        training = name in self._training or isinstance(variables, InTraining)
        output, state = self._networks[name]._pure.apply(
            variables.params, variables.state, key, training, self._precision, args, kwargs
        )
        if training:
            self._variables[name] = variables._replace(state=state)
        if isinstance(variables, InTraining):
            variables.on_call(state)
        return output
