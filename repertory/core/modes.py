"""Tells a network what kind of call it is in, by whichever of the usual argument names it has."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

__all__: list[str] = []  # Agents reach this through `nets.with_mode`.

# A Policy sets this while its `act` is traced. So it reaches a network through any function that wraps it.
GREEDY = contextvars.ContextVar("greedy", default=False)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    """Gives a context variable a value for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def flags(training: bool) -> dict[str, bool]:
    """The present mode, under each name by which a haiku function may ask for it."""
    return {"training": training, "train": training, "is_training": training, "greedy": GREEDY.get()}


def flax_flags(training: bool) -> dict[str, bool]:
    """The same for a Flax module, which may also use the names that Flax's own layers do."""
    return {**flags(training), "deterministic": not training, "use_running_average": not training}


def taken_by(function: Callable[..., Any], args: Sequence[Any], mode: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values in `mode` that `function` has an argument for, and that `args` do not fill."""
    signature = inspect.signature(function)
    unfilled = signature.parameters.keys() - signature.bind_partial(*args).arguments.keys()
    return {name: value for name, value in mode.items() if name in unfilled}
