"""`repertory export`: a greedy policy, parameters and all, as one `jax.export` or ONNX file."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from repertory.acting.policy_step import export_for_all_platforms
from repertory.core import spaces
from repertory.core.chunk import Array
from repertory.core.errors import UsageError
from repertory.runtime import file_io, files, seeds
from repertory.store import policy_files
from repertory.store.saved_policy import SavedPolicy, choose


def _as_32_bits(dtype: Any) -> Any:
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.uint32 if dtype == "uint32" else np.int32


def _carry_to_words(carry: list[Array], count: Any) -> Array:
    """The carry as [N, size] uint32. The first column is 1, so that all zeros can mean an episode's start."""
    words = [jax.lax.bitcast_convert_type(leaf.astype(_as_32_bits(leaf.dtype)), jnp.uint32) for leaf in carry]
    flat = [each.reshape(count, math.prod(each.shape[1:])) for each in words]
    return jnp.concatenate([jnp.ones((count, 1), jnp.uint32), *flat], axis=1)


def _words_to_carry(state: Array, memory: list[dict[str, Any]]) -> list[Array]:
    carry, start = [], 1
    for leaf in memory:
        size = math.prod(leaf["shape"])
        words, start = state[:, start : start + size].reshape(state.shape[0], *leaf["shape"]), start + size
        carry.append(jax.lax.bitcast_convert_type(words, _as_32_bits(leaf["dtype"])).astype(leaf["dtype"]))
    return carry


def _program(policy: SavedPolicy) -> Any:
    (count,), memory, remembers = export.symbolic_shape("n"), policy.memory, policy.remembers
    own, seen = policy.observation_space, policy.observations.seen

    # The file keeps this function's name, which is how it records the format's version.
    def repertory_policy_1(obs: Any, *rest: Array) -> Any:
        if policy.takes_mask:
            obs = {spaces.MASK_KEY: rest[0] != 0, "observation": obs}
        fields = [
            (spaces.pick(obs, path) - getattr(leaf, "start", 0)).astype(wanted.dtype)
            for (path, leaf), (_, wanted) in zip(spaces.leaves(own), spaces.leaves(seen), strict=True)
        ]
        if remembers:
            carry, first = _words_to_carry(rest[-1], memory), rest[-1][:, 0] == 0
        else:
            carry = [jnp.zeros((count, *leaf["shape"]), leaf["dtype"]) for leaf in memory]
            first = jnp.ones(count, bool)
        action, carry = policy.program.call(policy.params, carry, fields, first, seeds.random_key(0))
        action = policy.actions.decode(action)
        return (action, _carry_to_words(carry, count)) if remembers else action

    def shape(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(
            (count, *leaf.shape), jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
        )

    shapes = spaces.map_space(shape, own)
    arguments = [shapes["observation"], shapes[spaces.MASK_KEY]] if policy.takes_mask else [shapes]
    if remembers:
        size = 1 + sum(math.prod(leaf["shape"]) for leaf in memory)
        arguments.append(jax.ShapeDtypeStruct((count, size), np.uint32))
    return export_for_all_platforms(repertory_policy_1, *arguments)


def _for_jax(policy: SavedPolicy) -> tuple[bytes, str]:
    program, arguments = _program(policy), "observations" + ", masks" * policy.takes_mask
    call = f"actions = policy.call({arguments})"
    if policy.remembers:
        size = program.in_avals[-1].shape[1]
        call = f"actions, state = policy.call({arguments}, state), from a state of (N, {size}) uint32 zeros"
    return bytes(
        program.serialize()
    ), f"Load it with repertory.load_export or jax.export.deserialize, and then: {call}"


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
