"""`repertory export`: a greedy policy, parameters and all, as one `jax.export` or ONNX file."""

import re
from pathlib import Path
from typing import Any

import jax
from jax import export

from repertory.acting import policy_step
from repertory.core import spaces
from repertory.core.chunk import Array
from repertory.core.errors import UsageError
from repertory.runtime import file_io, files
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
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
        return jax.ShapeDtypeStruct((count, *leaf.shape), dtype)

    shapes = spaces.map_space(shape, own)
    arguments = [shapes["observation"], shapes[spaces.MASK_KEY]] if policy.takes_mask else [shapes]
    if policy.remembers:
        arguments.append(jax.ShapeDtypeStruct((count, deployed.memory_size), deployed.memory_dtype))
    return policy_step.export_for_all_platforms(repertory_policy_1, *arguments)


def _for_jax(policy: SavedPolicy) -> tuple[bytes, str]:
    program, arguments = _program(policy), "observations" + ", masks" * policy.takes_mask
    call = f"actions = policy.call({arguments})"
    if policy.remembers:
        size = program.in_avals[-1].shape[1]
        call = f"actions, state = policy.call({arguments}, state), from a state of (N, {size}) uint32 zeros"
    usage = f"Load it with repertory.load_export or jax.export.deserialize, and then: {call}"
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
    policy = SavedPolicy(folder, False, 0, agent).for_player(player)
    if is_onnx:
        from repertory.store import onnx_export  # It imports the training libraries.

        data, usage = onnx_export.convert(policy, agent)
    else:
        data, usage = _for_jax(policy)
    with files.writing_output(file):
        file_io.write(file, data)
    return f"{usage}."


def read(file: Path) -> Any:
    """Runs `repertory.load_export`. It also opens an export that `write` did not make, with no version."""
    with as_usage_error(f"Cannot read {file} as an exported policy"):
        exported = policy_step.deserialize(file.expanduser().read_bytes())
    if version := re.fullmatch(r"repertory_policy_(\d+)", exported.fun_name):
        file_io.check_version(file, int(version[1]), _FORMAT)
    return exported
