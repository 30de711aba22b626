"""`repertory export`: a greedy policy, parameters and all, as one `jax.export` or ONNX file."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export

from repertory.acting import exported_program
from repertory.core import spaces
from repertory.core.chunk import Array
from repertory.core.errors import UsageError
from repertory.runtime import file_io, files, x64
from repertory.runtime.user_code import as_usage_error
from repertory.store import deployed_policy, policy_files
from repertory.store.saved_policy import SavedPolicy, choose

_FORMAT = 1


def _program(policy: SavedPolicy) -> Any:
    (count,), own = export.symbolic_shape("n"), policy.observation_space
    deployed = deployed_policy.from_export(policy)

    # The file keeps this function's name, which is how it records `_FORMAT`.
    def repertory_policy_1(obs: Any, *rest: Array) -> Any:
        if policy.takes_mask:
            obs = {spaces.MASK_KEY: rest[0] != 0, "observation": obs}
        action, memory = deployed(jax.tree.leaves(obs), rest[-1] if policy.remembers else None)
        return (action, memory) if policy.remembers else action

    def shape(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct((count, *leaf.shape), deployed_policy.input_dtype(leaf))

    shapes = spaces.map_space(shape, own)
    arguments = [shapes["observation"], shapes[spaces.MASK_KEY]] if policy.takes_mask else [shapes]
    if policy.remembers:
        arguments.append(jax.ShapeDtypeStruct((count, deployed.memory_size), deployed.memory_dtype))
    with x64.mode(policy.has_64_bits):
        return exported_program.make(repertory_policy_1, *arguments)


def _for_jax(policy: SavedPolicy) -> tuple[bytes, str]:
    program, arguments = _program(policy), "observations" + ", masks" * policy.takes_mask
    call = f"actions = policy.call({arguments})"
    if policy.remembers:
        size = program.in_avals[-1].shape[1]
        call = f"actions, state = policy.call({arguments}, state), from a state of (N, {size}) uint32 zeros"
    usage = f"Load it with repertory.load_export or jax.export.deserialize, and then: {call}"
    for path, leaf in spaces.leaves(policy.observation_space):
        if deployed_policy.input_dtype(leaf).kind == "f" != leaf.dtype.kind:
            name = spaces.field_name(path[policy.takes_mask :])
            usage += f". Without load_export, give {name} as float32, since its integers exceed 32 bits"
    return bytes(program.serialize()), usage


def write(out: Path, file: Path, best: bool, agent: Any, player: Any) -> str:
    """Writes a run's policy to `file`, and returns a sentence on how to call it."""
    is_onnx = file.suffix.lower() == ".onnx"
    files.check_output(file, ".onnx" if is_onnx else ".jax", "ONNX or a file for jax.export")
    folder = policy_files.find_folder(choose(out, best))
    if not is_onnx and (error := policy_files.read_description(folder).why_not_exported):
        raise UsageError(
            f"JAX cannot export this policy ({error}). `repertory.load_policy` runs it, given agent=."
        )
    policy = SavedPolicy(folder, False, 0, agent).for_player(player).without_critic_keys()
    deployed_policy.check_actions(policy.action_space)
    if is_onnx:
        from repertory.store import onnx_export  # It imports the training libraries.

        data, usage = onnx_export.convert(policy, agent)
    else:
        data, usage = _for_jax(policy)
    with files.writing_output(file):
        file_io.write(file, data)
    return f"{usage}."


class _Converting(export.Exported):
    """Casts each argument to the file's dtype, before JAX can cut a 64-bit integer to 32 bits."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        def cast(leaf: Any, aval: Any) -> Any:
            is_convertible = hasattr(leaf, "dtype") and np.can_cast(leaf.dtype, aval.dtype, "same_kind")
            return leaf.astype(aval.dtype) if is_convertible else leaf

        leaves, structure = jax.tree.flatten((args, kwargs))
        if len(leaves) == len(self.in_avals):  # Otherwise JAX says what differs.
            args, kwargs = jax.tree.unflatten(structure, map(cast, leaves, self.in_avals))
        return super().call(*args, **kwargs)


def read(file: Path) -> Any:
    """Runs `repertory.load_export`. It also opens an export that `write` did not make, with no version."""
    with as_usage_error(f"Cannot read {file} as an exported policy"):
        exported = exported_program.deserialize(file.expanduser().read_bytes())
    if version := re.fullmatch(r"repertory_policy_(\d+)", exported.fun_name):
        file_io.check_version(file, int(version[1]), _FORMAT)
        return _Converting(
            **{each.name: getattr(exported, each.name) for each in dataclasses.fields(exported)}
        )
    return exported
