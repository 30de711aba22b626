"""A greedy policy as one ONNX file, through jax2onnx. It is compared with the policy before it is kept.

A greedy policy splits random keys that it never uses, and its memory is a loop of one step. ONNX has poor
forms of both. So nested calls and short loops are unrolled, constants are computed, and what no output needs
is dropped.
"""

import contextlib
import functools
import importlib.util
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from repertory.core import spaces as nested
from repertory.core.chunk import Array
from repertory.core.errors import UsageError, one_line
from repertory.runtime import x64
from repertory.store import deployed_policy, from_code
from repertory.store.deployed_policy import DeployedPolicy
from repertory.store.saved_policy import SavedPolicy
from repertory.version import VERSION

FORMAT = 1
OPSET = 23  # It decides which runtimes can open the file, so it must not follow jax2onnx's default.
MEMORY, NEXT_MEMORY = "memory", "next_memory"
# The parameter that holds the body of each kind of nested call.
_BODIES = {"jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_BODIES |= {"custom_vjp_call": "call_jaxpr"}


def _scan_of_one_step(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """An argument or a result that the loop stacks has one more dimension outside it than inside."""
    body = equation.params["jaxpr"]
    rows = [
        each[0] if jnp.ndim(each) > aval.ndim else each
        for each, aval in zip(inputs, body.in_avals, strict=True)
    ]
    results = zip(_run(body.jaxpr, body.consts, rows), equation.outvars, strict=True)
    return [
        jax.lax.expand_dims(each, [0]) if jnp.ndim(each) < var.aval.ndim else each for each, var in results
    ]


def _max_pool(x: Any, params: Any, shape: Sequence[int]) -> Any:
    """Pools one axis at a time, picking entries by products with one-hot matrices.

    jax2onnx's pooling has more dimensions than ONNX Runtime takes, and its slices need a fixed batch size.
    Repeating the edge in the place of padding leaves each maximum as it is.
    """
    windows = zip(
        shape, params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    for axis, (count, size, stride, (before, _)) in enumerate(windows):
        if size > 1 or stride > 1:
            places = np.arange(size)[:, None] + stride * np.arange(count) - before
            picks = np.eye(x.shape[axis], dtype=x.dtype)[np.clip(places, 0, x.shape[axis] - 1)]
            picked = (jnp.tensordot(x, each, (axis, 1)) for each in picks)
            x = jnp.moveaxis(functools.reduce(jax.lax.max, picked), -1, axis)
    return x


def _is_dilated(params: Any) -> bool:
    return max(*params["base_dilation"], *params["window_dilation"]) > 1


def _apply(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _BODIES:
        body = params[_BODIES[primitive.name]]
        return _run(body.jaxpr, body.consts, inputs)
    if primitive.name == "scan" and params["length"] == 1:
        return _scan_of_one_step(equation, inputs)
    if primitive.name == "cummax" and inputs[0].shape[params["axis"]] == 1:
        return inputs
    if primitive.name == "reduce_window_max" and not _is_dilated(params):
        return [_max_pool(inputs[0], params, equation.outvars[0].aval.shape)]
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _run(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, core.Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def simplified(function: Callable[..., list[Any]], *shapes: Any) -> Callable[..., list[Any]]:
    """The same function from arrays of these shapes to a list of arrays."""
    traced = jax.make_jaxpr(function)(*shapes)
    with jax.ensure_compile_time_eval():
        flat = jax.make_jaxpr(lambda *arguments: _run(traced.jaxpr, traced.consts, arguments))(*shapes)
    needed, _ = partial_eval.dce_jaxpr(flat.jaxpr, [True] * len(flat.out_avals), instantiate=True)
    return lambda *arguments: _run(needed, flat.consts, arguments)


class Port(NamedTuple):
    """An input or an output of the graph. Its shape leaves out the batch, and its dtype is the env's own.

    An input is cast to `inner_dtype` for the DeployedPolicy.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    inner_dtype: np.dtype


def _port(path: nested.Path, leaf: Any, whole: str) -> Port:
    """A Dict's part is named by its keys, joined by dots. A Tuple's is `whole` and then its index."""
    parts = path if path and isinstance(path[0], str) else (whole, *path)
    dtypes = leaf.dtype.newbyteorder("="), deployed_policy.input_dtype(leaf)
    return Port(".".join(map(str, parts)), leaf.shape, *dtypes)


class _Interface:
    """The graph's inputs and outputs, in order.

    Attributes:
        fields: the input for each field of the policy's observation space, in that space's order.
    """

    def __init__(self, policy: SavedPolicy, deployed: DeployedPolicy) -> None:
        leaves = list(nested.leaves(policy.observation_space))
        is_mask = [path == (nested.MASK_KEY,) for path, _ in leaves]
        self.fields = [
            _port(path if mask else path[policy.takes_mask :], leaf, "observation")
            for (path, leaf), mask in zip(leaves, is_mask, strict=True)
        ]
        self.inputs = [self.fields[i] for i in np.argsort(is_mask, kind="stable")]
        self.outputs = [
            _port(("action", *path), leaf, "") for path, leaf in nested.leaves(policy.action_space)
        ]
        if policy.remembers:
            self.inputs.append(Port(MEMORY, (deployed.memory_size,), *[deployed.memory_dtype] * 2))
            self.outputs.append(self.inputs[-1]._replace(name=NEXT_MEMORY))
        while taken := {each.name for each in self.outputs} & {each.name for each in self.inputs}:
            self.outputs = [
                each._replace(name=f"next_{each.name}") if each.name in taken else each
                for each in self.outputs
            ]
        if len({each.name for each in self.inputs}) < len(self.inputs):
            names = ", ".join(each.name for each in self.inputs)
            raise UsageError(f"Two of the graph's inputs would have the same name: {names}. Rename the key.")


def _act_once(deployed: DeployedPolicy, interface: _Interface) -> Callable[..., list[Array]]:
    """The graph for one observation."""

    def act(*arrays: Array) -> list[Array]:
        given = {port.name: array[None] for port, array in zip(interface.inputs, arrays, strict=True)}
        fields = [given.pop(port.name) for port in interface.fields]
        return [leaf[0] for leaf in jax.tree.leaves(deployed(fields, given.get(MEMORY)))]

    return act


def _with_own_dtypes(model: Any, interface: _Interface) -> None:
    """A DeployedPolicy has no 64-bit ports, so the graph casts from the environment's and back."""
    from onnx import helper

    graph = model.graph
    for ports, values in ((interface.inputs, graph.input), (interface.outputs, graph.output)):
        for port, value in zip(ports, values, strict=True):
            own, inner = helper.np_dtype_to_tensor_dtype(port.dtype), value.type.tensor_type.elem_type
            if values is graph.input:
                graph.node.insert(0, helper.make_node("Cast", [port.name], [value.name], to=inner))
            else:
                graph.node.append(helper.make_node("Cast", [value.name], [port.name], to=own))
            value.CopyFrom(helper.make_tensor_value_info(port.name, own, ["batch", *port.shape]))


@contextlib.contextmanager
def _refusing(step: str) -> Iterator[None]:
    """jax2onnx logs much of its work, and says what it lacks in an exception."""
    logging.disable(logging.WARNING)
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        missing = re.search(r"primitive '?([\w.-]+)", str(error))
        why = (
            f"jax2onnx has no form of its operation `{missing[1]}`"
            if missing
            else f"{step} fails with {one_line(error)}"
        )
        raise UsageError(f"The policy cannot be exported to ONNX: {why}. A .jax file can hold it.") from error
    finally:
        logging.disable(logging.NOTSET)


def _in_onnx_runtime(data: bytes, policy: SavedPolicy, interface: _Interface) -> Callable[..., Any]:
    """The file as a function with a DeployedPolicy's arguments and results."""
    import onnxruntime

    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(fields: list[np.ndarray], memory: np.ndarray | None) -> Any:
        feed = {port.name: each for port, each in zip(interface.fields, fields, strict=True)}
        outputs = session.run(None, feed if memory is None else {**feed, MEMORY: memory})
        return nested.nest(policy.action_space, outputs), None if memory is None else outputs[-1]

    return run


def _shapes(ports: Sequence[Port], *batch: Any) -> list[Any]:
    return [jax.ShapeDtypeStruct((*batch, *port.shape), port.inner_dtype) for port in ports]


def convert(policy: SavedPolicy, agent: Any) -> tuple[bytes, str]:
    """The file's contents, and a line that names its inputs and outputs."""
    if not importlib.util.find_spec("jax2onnx"):
        raise UsageError(
            "ONNX needs Repertory's extra `onnx`, on Python 3.11 or later: pip install '.[onnx]' in a clone. "
            "It also exports a run that was trained on Python 3.10."
        )
    built = from_code.rebuild(policy, agent, "ONNX is made from the agent's code")
    deployed = deployed_policy.from_agent(policy, built, np.float32)
    interface = _Interface(policy, deployed)
    with _refusing("tracing it"), x64.mode(policy.has_64_bits):
        act = simplified(_act_once(deployed, interface), *_shapes(interface.inputs))
    with _refusing("jax2onnx"), x64.mode(policy.has_64_bits):
        import jax2onnx
        from onnx import helper

        model = jax2onnx.to_onnx(
            jax.vmap(act), _shapes(interface.inputs, "batch"), model_name="repertory_policy", opset=OPSET
        )
    _with_own_dtypes(model, interface)
    helper.set_model_props(model, {"repertory_format": str(FORMAT), "repertory_version": VERSION})
    with _refusing("ONNX Runtime"):
        run = _in_onnx_runtime(data := model.SerializeToString(), policy, interface)
        deployed.check(run, "The policy cannot be exported to ONNX, though a .jax file can hold it")
    inputs, outputs = (
        ", ".join(port.name for port in each) for each in (interface.inputs, interface.outputs)
    )
    return data, f"It takes {inputs}, and gives {outputs}"
