"""Writes and reads `jax.export` programs so that they pass between versions of JAX, and so between Pythons.

A file is a FlatBuffers table around a StableHLO module. StableHLO stays readable for years, and can be
written for an earlier version. The table cannot: JAX refuses one from a newer JAX, and one that is more than
six months old. Python 3.10 has no JAX after 0.6.2, so both happen, and the table is then read here.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import flatbuffers
import jax
import jax.numpy as jnp
import numpy as np
from flatbuffers import number_types
from jax import export
from jax.extend.mlir.dialects import stablehlo as untyped_stablehlo

from repertory.runtime import x64

stablehlo: Any = untyped_stablehlo  # Its compiled functions have no type stubs.
STABLEHLO_VERSION = "1.10.6"  # What jax 0.6.2 writes.
# The fields of the tables in JAX's serialization.fbs, by position. FlatBuffers only ever appends a field.
_NAME, _IN_TREE, _IN_AVALS, _OUT_TREE, _OUT_AVALS, _OLD_DEVICES = 1, 2, 3, 4, 5, 6
_PLATFORMS, _ORDERED_EFFECTS, _EFFECTS, _DISABLED_CHECKS, _MODULE = 9, 10, 11, 12, 13
_CONVENTION, _KEPT_INPUTS, _USES_CONSTANTS, _DEVICES = 14, 15, 16, 18
_UNIQUE_AVALS, _IN_INDICES, _OUT_INDICES = 19, 22, 23
_KIND, _CHILDREN, _KEYS = 0, 1, 2
_SHAPE, _DTYPE = 1, 2
# Its enumerations, in order.
_DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
_DTYPES += ["float16", "float32", "float64", "complex64", "complex128", "bfloat16"]
_LEAF, _NONE, _TUPLE, _LIST, _DICT = range(5)
_PLATFORM_CHECK = 0


@contextlib.contextmanager
def _with_option(option: str, value: Any) -> Iterator[None]:
    before = getattr(jax.config, option)
    jax.config.update(option, value)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _for_oldest_jax(program: Any) -> Any:
    try:
        module = stablehlo.deserialize_portable_artifact_str(program.mlir_module_serialized)
        older = stablehlo.serialize_portable_artifact_str(module, STABLEHLO_VERSION)
    except ValueError:  # It has an operation that was added since.
        return program
    return dataclasses.replace(program, mlir_module_serialized=older)


def make(function: Callable[..., Any], *shapes: Any) -> Any:
    """Exports a function so that it runs on every platform, and on every JAX that has its operations.

    The CPU's lowering works everywhere unless it calls LAPACK. In that case each platform gets its own.
    """
    # Folders are stripped from the file names in an export, so that a shared policy reveals no local paths.
    with jax.disable_jit(False), _with_option("jax_hlo_source_file_canonicalization_regex", r".*[/\\]"):
        jitted, anywhere = jax.jit(function), [export.DisabledSafetyCheck.platform()]
        program = export.export(jitted, platforms=["cpu"], disabled_checks=anywhere)(*shapes)
        if "custom_call @lapack" in program.mlir_module():
            program = export.export(jitted, platforms=("cpu", "cuda", "rocm", "tpu"))(*shapes)
    return _for_oldest_jax(program)


def over_rows(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a function that calls an export on N rows: lets it go under `vmap` and `grad`, as a constant."""

    @jax.custom_batching.custom_vmap
    def call(arrays: Any) -> Any:
        return function(arrays)

    @call.def_vmap
    def as_more_rows(size: int, is_batched: Any, arrays: Any) -> Any:
        def rows(array: Any, is_batched: bool) -> Any:
            stacked = array if is_batched else jnp.broadcast_to(array, (size, *array.shape))
            return stacked.reshape(-1, *stacked.shape[2:])

        result = call(jax.tree.map(rows, arrays, is_batched[0]))
        return result.reshape(size, -1, *result.shape[1:]), True

    return lambda arrays: call(jax.lax.stop_gradient(arrays))


class _Table:
    """The FlatBuffers table that `pointer` leads to. An absent field is 0, or empty."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._table = flatbuffers.Table(data, flatbuffers.Table(data, 0).Indirect(pointer))

    def number(self, field: int, kind: Any = number_types.Int8Flags) -> int:
        return self._table.GetSlot(4 + 2 * field, 0, kind)

    def array(self, field: int, kind: Any = number_types.Uint8Flags) -> np.ndarray:
        offset = self._offset(field)
        return self._table.GetVectorAsNumpy(kind, offset) if offset else np.zeros(0, np.uint8)

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._table.Pos + self._offset(field))

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self._data, pointer) for pointer in self._pointers(field)]

    def texts(self, field: int) -> list[str]:
        return [self._table.String(pointer).decode() for pointer in self._pointers(field)]

    def _offset(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field)

    def _pointers(self, field: int) -> range:
        if not (offset := self._offset(field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + 4 * self._table.VectorLen(offset), 4)


def _nested(tree: _Table, leaves: Iterator[Any]) -> Any:
    if (kind := tree.number(_KIND)) == _LEAF:
        return next(leaves)
    children = [_nested(each, leaves) for each in tree.tables(_CHILDREN)]
    if kind == _DICT:
        return dict(zip(tree.texts(_KEYS), children, strict=True))
    return {_NONE: None, _TUPLE: tuple(children), _LIST: children}[kind]


def _from_table(file: _Table) -> Any:
    """Exports a blank function of the file's signature with this JAX, and gives it the file's module."""
    devices = file.number(_DEVICES, number_types.Uint32Flags) or file.number(_OLD_DEVICES)
    if devices != 1 or file.tables(_ORDERED_EFFECTS) or file.tables(_EFFECTS):
        raise ValueError("it is not a pure function for one device")
    scope, unique = export.SymbolicScope(), file.tables(_UNIQUE_AVALS)

    def shapes(tree: int, avals: int, indices: int) -> Any:
        listed = [unique[i] for i in file.array(indices, number_types.Uint32Flags)] or file.tables(avals)
        leaves = (
            jax.ShapeDtypeStruct(
                export.symbolic_shape(",".join(each.texts(_SHAPE)), scope=scope),
                jnp.dtype(_DTYPES[each.number(_DTYPE)]),
            )
            for each in listed
        )
        return _nested(file.table(tree), leaves)

    def blank(*_: Any, **__: Any) -> Any:
        outputs = shapes(_OUT_TREE, _OUT_AVALS, _OUT_INDICES)
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), outputs)

    runs_anywhere = any(each.number(_KIND) == _PLATFORM_CHECK for each in file.tables(_DISABLED_CHECKS))
    with x64.mode(True), jax.disable_jit(False):
        args, kwargs = shapes(_IN_TREE, _IN_AVALS, _IN_INDICES)
        shell = export.export(
            jax.jit(blank, keep_unused=True),
            platforms=file.texts(_PLATFORMS),
            disabled_checks=[export.DisabledSafetyCheck.platform()] * runs_anywhere,
        )(*args, **kwargs)
        shell = export.deserialize(shell.serialize())  # This drops the blank function's gradient.
    return dataclasses.replace(
        shell,
        fun_name=file.array(_NAME).tobytes().decode(),
        mlir_module_serialized=file.array(_MODULE).tobytes(),
        calling_convention_version=file.number(_CONVENTION, number_types.Uint16Flags),
        module_kept_var_idx=tuple(file.array(_KEPT_INPUTS, number_types.Uint16Flags).tolist()),
        uses_global_constants=bool(file.number(_USES_CONSTANTS)),
    )


def _check_version(module: bytes) -> None:
    found, own = re.search(rb"StableHLO_v(\d+\.\d+\.\d+)", module[:64]), stablehlo.get_current_version()
    if found and stablehlo.get_smaller_version(version := found[1].decode(), own) != version:
        raise ValueError(
            f"a newer JAX wrote it in StableHLO {version}, and jax {jax.__version__} reads up to {own}"
        )


def deserialize(data: bytes) -> Any:
    """Reads an exported program, whichever JAX wrote it."""
    try:
        program = export.deserialize(bytearray(data))
    except Exception as refusal:
        try:
            program = _from_table(_Table(data, 0))
        except Exception:
            raise refusal from None
    _check_version(program.mlir_module_serialized)
    # JAX checks a program only as it writes one. A host callback would call whatever its file points at.
    if found := re.search(r'custom_call @"?(\w*callback\w*)', program.mlir_module()):
        raise ValueError(f"it would call back into Python, through {found[1]}")
    return program
