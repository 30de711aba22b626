"""An exported program passes between versions of JAX, in both directions."""

import dataclasses

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from normalised_envs import QUESTIONS

import repertory
from repertory.acting import exported_program

pytestmark = pytest.mark.oldest


def test_a_custom_agents_policy_and_export_from_python_3_12_act_on_any_python():
    folder = harness.FIXTURES / "normalise-observation/raw-4"
    assert repertory.load_policy(folder)(QUESTIONS).tolist() == [0, 1, 2]
    assert repertory.load_export(folder / "exported.jax").call(QUESTIONS).tolist() == [0, 1, 2]


def program():
    def scaled(inputs, unused, scale):
        return [inputs["x"] * scale[0], None, (inputs["flags"].sum(dtype=jnp.int32),)]

    (n,) = jax.export.symbolic_shape("n")
    inputs = {"x": jax.ShapeDtypeStruct((n, 2), np.float32), "flags": jax.ShapeDtypeStruct((n,), bool)}
    return exported_program.make(scaled, inputs, np.uint8(0), [np.float32(0)])


def test_a_program_is_written_for_the_oldest_jax_and_read_without_jaxs_reader(monkeypatch):
    data, read = bytes(program().serialize()), jax.export.deserialize
    assert b"StableHLO_v1.10.6" in data

    def refusing(blob):
        if blob == data:
            raise NotImplementedError("unsupported version")
        return read(blob)

    monkeypatch.setattr(jax.export, "deserialize", refusing)
    again = exported_program.deserialize(data)
    inputs = {"x": np.float32([[1, 2], [3, 4], [5, 6]]), "flags": np.array([True, False, True])}
    x, nothing, (count,) = again.call(inputs, np.uint8(7), [np.float32(2)])
    assert (x.tolist(), nothing, count) == ([[2, 4], [6, 8], [10, 12]], None, 2)
    assert again.fun_name == "scaled" and not again.has_vjp()


def test_a_program_that_needs_a_newer_jax_is_refused_with_both_versions(tmp_path):
    own = program()
    module = own.mlir_module_serialized.replace(b"StableHLO_v1.10.6", b"StableHLO_v9.10.6")
    (tmp_path / "p.jax").write_bytes(dataclasses.replace(own, mlir_module_serialized=module).serialize())
    with pytest.raises(
        ValueError, match=rf"newer JAX wrote it in StableHLO 9\.10\.6, and jax {jax.__version__}"
    ):
        repertory.load_export(tmp_path / "p.jax")
