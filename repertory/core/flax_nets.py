"""Flax networks, Linen or NNX, as haiku functions. Flax is imported only by the user's own code."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from repertory.core import half_precision, modes
from repertory.core.chunk import Array, Tree
from repertory.core.errors import UsageError, one_line

__all__: list[str] = []  # `from_flax` is public in `nets`.


def _is_a(thing: Any, library: str) -> bool:
    """Whether it is an instance of that library's Module."""
    return isinstance(thing, getattr(sys.modules.get(library), "Module", ()))


def is_flax(thing: Any) -> bool:
    """Whether it is a Linen module, an NNX module, or the class of either."""
    classes = tuple(sys.modules[name].Module for name in ("flax.linen", "flax.nnx") if name in sys.modules)
    return isinstance(thing, classes) or (isinstance(thing, type) and issubclass(thing, classes))


def _mode_arguments(module: Any, args: Any, mode: Mapping[str, bool]) -> dict[str, bool]:
    return modes.taken_by(type(module).__call__, (module, *args), mode)


def _mode_attributes(module: Any, mode: Mapping[str, bool]) -> dict[str, bool]:
    return {name: value for name, value in mode.items() if isinstance(vars(module).get(name), bool)}


def _key() -> Array:
    key = hk.maybe_next_rng_key()
    return jnp.zeros(2, jnp.uint32) if key is None else key


def _paths(tree: Tree) -> list[str]:
    paths = (path for path, _ in jax.tree.flatten_with_path(tree)[0])
    return [jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value") for path in paths]


def _kept_by_haiku(get: Callable[..., Array], initial: Tree) -> Tree:
    """`initial` has the first values while haiku initialises, and at other times only their shapes."""
    leaves, structure = jax.tree.flatten(initial)
    kept = [
        get(name, jnp.shape(leaf), jnp.result_type(leaf), lambda *_, leaf=leaf: jnp.asarray(leaf))
        for name, leaf in zip(_paths(initial), leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, kept)


def _store(changed: Tree, before: Tree) -> None:
    """Gives haiku the new values of those variables that it keeps."""
    kept = set(_paths(before))
    for name, leaf in zip(_paths(changed), jax.tree.leaves(changed), strict=True):
        if name in kept:
            hk.set_state(name, leaf)


def _linen_in_mode(module: Any, mode: Mapping[str, bool]) -> Any:
    """A copy with its mode's fields set, and those of the modules that it holds, as NNX's `eval` would."""
    copies: dict[int, Any] = {}  # A module that is held twice shares its parameters, so it is copied once.

    def holds_modules(value: Any) -> bool:
        return any(_is_a(leaf, "flax.linen") for leaf in jax.tree.leaves(value))

    def copy(part: Any) -> Any:
        if not _is_a(part, "flax.linen"):
            return part
        if id(part) not in copies:
            names = {field.name for field in dataclasses.fields(part) if field.init} - {"parent"}
            fields = {name: getattr(part, name) for name in names}
            held = {name: jax.tree.map(copy, value) for name, value in fields.items() if holds_modules(value)}
            copies[id(part)] = part.clone(**held, **_mode_attributes(part, mode))
        return copies[id(part)]

    return copy(module)


def _linen_with_arguments(module: Any, training: bool, args: Any) -> tuple[Any, dict[str, bool]]:
    """A copy of the module in a mode, and the arguments that tell it that mode."""
    mode, own = modes.flax_flags(training), vars(module)
    arguments = _mode_arguments(module, args, mode)
    # Linen's `merge_param` takes a flag as a field or as an argument, and refuses it as both.
    parameters = inspect.signature(type(module).__call__).parameters
    for name in _mode_attributes(module, arguments):
        if parameters[name].default is None:
            del arguments[name]
    unset = {name: mode[name] for name in mode.keys() - parameters.keys() if own.get(name, False) is None}
    return _linen_in_mode(module, mode).clone(**unset), arguments


def _call_linen_layer(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A Linen interceptor. It sees only the copies that `apply` has bound, so it may change them."""
    # A sown value would grow the state with every call. Linen too drops it, unless its caller collects it.
    vars(context.module).update(half_precision.flax_attributes(context.module), sow=lambda *_, **__: False)
    return call(*args, **kwargs)


def _call_linen(module: Any, training: bool, args: Any, kwargs: Mapping[str, Any]) -> Any:
    from flax import linen

    def init(key: Array) -> Tree:
        in_training, arguments = _linen_with_arguments(module, True, args)
        return dict(in_training.init(key, *args, **{**arguments, **kwargs}))

    initial = init(_key()) if hk.running_init() else jax.eval_shape(init, _key())
    params = _kept_by_haiku(hk.get_parameter, initial.pop("params", {}))
    state = _kept_by_haiku(hk.get_state, initial)
    in_mode, arguments = _linen_with_arguments(module, training, args)
    with linen.intercept_methods(_call_linen_layer):
        output, changed = in_mode.apply(
            {"params": params, **state}, *args, **{**arguments, **kwargs}, rngs=_key(), mutable=list(state)
        )
    if not hk.running_init():
        _store(changed, state)
    return output


def _call_nnx(make: Callable[[Array], Any], training: bool, args: Any, kwargs: Mapping[str, Any]) -> Any:
    from flax import nnx

    graphs = []

    def init(key: Array) -> Tree:
        graph, *parts = nnx.split(make(key), nnx.Param, nnx.RngState, ...)
        graphs.append(graph)
        return parts

    params, streams, state = init(_key()) if hk.running_init() else jax.eval_shape(init, _key())
    key = _key()

    def fresh(index: int, leaf: Any) -> Array:
        """Dropout's random streams start anew in each call, from haiku's key."""
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.wrap_key_data(jax.random.fold_in(key, index)), leaf.shape)
        return jnp.zeros(leaf.shape, leaf.dtype)

    leaves, structure = jax.tree.flatten(streams)
    streams = jax.tree.unflatten(structure, [fresh(*each) for each in enumerate(leaves)])
    kept = _kept_by_haiku(hk.get_parameter, params), _kept_by_haiku(hk.get_state, state)
    module = nnx.merge(graphs[0], kept[0], streams, kept[1])
    module.train() if training else module.eval()
    mode = modes.flax_flags(training)
    for layer in [each for _, each in nnx.iter_graph(module) if isinstance(each, nnx.Module)]:
        vars(layer).update(_mode_attributes(layer, mode), **half_precision.flax_attributes(layer))
    output = module(*args, **{**_mode_arguments(module, args, mode), **kwargs})
    if not hk.running_init():
        # What the call has sown is left out, whether as an Intermediate or as a new variable of another type.
        _store(nnx.split(module, nnx.Param, nnx.RngState, nnx.Intermediate, ...)[-1], state)
    return output


def _nnx_maker(network: Any) -> Callable[[Array], Any]:
    from flax import nnx

    if _is_a(network, "flax.nnx"):
        parts = nnx.split(network)
        return lambda key: nnx.merge(parts[0], jax.tree.map(lambda leaf: leaf, parts[1]))
    try:
        jax.eval_shape(lambda: nnx.split(network(rngs=nnx.Rngs(0)))[1])
    except Exception as error:
        raise UsageError(
            "A Flax network should be a Linen module, an NNX module, or a function from `rngs` to an NNX "
            f"module, as in nets.from_flax(functools.partial(MyModule, 64)). {one_line(error)}"
        ) from error
    return lambda key: network(rngs=nnx.Rngs(jax.random.wrap_key_data(key)))


def from_flax(network: Any) -> Callable[..., Any]:
    """Turns a Flax network into a haiku function, which takes the module's arguments and `training`.

    An agent does this itself to a module that it is given. Call it to use a module inside a haiku function,
    or to have an NNX module initialised from the run's seed.

    Args:
        network: a Linen module; a function from `rngs` to an NNX module, such as its class; or an NNX module,
            whose present weights are then those that every run starts with.
    """
    is_linen = _is_a(network, "flax.linen")
    call = (
        functools.partial(_call_linen, network)
        if is_linen
        else functools.partial(_call_nnx, _nnx_maker(network))
    )

    def function(*args: Any, training: bool = False, **kwargs: Any) -> Any:
        with hk.name_scope("flax"):
            return call(training, args, kwargs)

    return function
