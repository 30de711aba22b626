"""Haiku functions with their parameters bound, so that a loss can call `net.q(obs)`."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax

from repertory.core import half_precision, modes, network_checks
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, suggest
from repertory.core.flax_nets import from_flax, is_flax

__all__ = ["Bound", "Network", "Variables", "from_flax", "with_mode"]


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
    """Returns `function` with its mode set, if it has an argument `training`, `train` or `is_training`.

    An argument `greedy` is told whether a greedy policy is acting. A Flax module becomes a haiku function
    first.
    """
    function = from_flax(function) if is_flax(function) else function

    def in_mode(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{**modes.taken_by(function, args, modes.flags(training)), **kwargs})

    return in_mode


class Network:
    """A haiku function, or a Flax module, and example arguments to initialise it with.

    A function with an argument named `training` is told whether the current objective trains it. One
    with an argument named `greedy` is told whether a greedy policy is acting, in which it must not be random.
    `encoder` names an earlier network of the same Trainer, through which the first argument then passes.

    Example:
        ```python
        Network(lambda obs: hk.nets.MLP([64, 2])(obs), task.observation)
        ```
    """

    def __init__(self, function: Callable[..., Any], *example: Any, encoder: str | None = None) -> None:
        def told(training: bool, precision: str, args: Any, kwargs: Any) -> Any:
            with half_precision.in_bfloat16() if precision == "bfloat16" else contextlib.nullcontext():
                return with_mode(function, training)(*args, **kwargs)

        self._pure, self._example, self._encoder = hk.transform_with_state(told), example, encoder

    def require_random_weights(self, why: str) -> None:
        """Raises UsageError if every copy of the network would start from the same ready-made weights.

        Args:
            why: a sentence for the error, which says why the copies must differ.
        """
        if network_checks.brings_its_weights(lambda key: self._init(key).params):
            raise UsageError(
                f"{why} This network brings its own weights, as an NNX module does once it is built, so "
                "every copy would be the same. Pass a function from `rngs` to the module, as in "
                "nets.from_flax(lambda rngs: MyModule(64, rngs=rngs))."
            )

    def _init(self, key: Array, earlier: "Bound | None" = None) -> Variables:
        return Variables(*self._pure.init(key, True, "float32", self._encoded(earlier, self._example), {}))

    def _encoded(self, others: "Bound | None", args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (getattr(others, self._encoder)(args[0]), *args[1:]) if self._encoder else args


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
        args = self._networks[name]._encoded(self, args)
        self._calls += 1
        key = None if self._key is None else jax.random.fold_in(self._key, self._calls)
        variables = self._variables[name]
        training = name in self._training or isinstance(variables, InTraining)
        with network_checks.scope(name):
            output, state = self._networks[name]._pure.apply(
                variables.params, variables.state, key, training, self._precision, args, kwargs
            )
        if training:
            self._variables[name] = variables._replace(state=state)
        if isinstance(variables, InTraining):
            variables.on_call(state)
        return output
