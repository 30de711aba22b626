"""A policy that JAX cannot export is saved all the same, and runs from its agent's code."""

import json
import shutil

import harness
import jax
import numpy as np
import pytest

import repertory
from repertory import cli

pytestmark = pytest.mark.timeout(200)

AGENT = f"{harness.SUPPORT / 'calling_back.py'}:make_agent"
NOTICE = "JAX cannot export this policy"
OBSERVATIONS = np.random.default_rng(0).normal(size=(200, 4))


def train(out, launcher):
    flags = ["--steps", 300, "--eval-episodes", 1, "--actors", 1, "--launcher", launcher, "--out", out]
    return cli.main(["train", AGENT, "CartPole-v1", *map(str, flags)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("unexported")
    assert train(out, "inline") == 0
    return out


@pytest.mark.slow
def test_the_run_says_so_once_at_its_first_update(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(
        "repertory.store.policy_writer.say",
        lambda text: said.append(
            (text, [row["updates"] for row in harness.metrics(tmp_path) if row["updates"]])
        ),
    )
    assert train(tmp_path, "processes") == 0 and harness.checkpoints(tmp_path)
    ((text, updates),) = said
    assert NOTICE in text and "--agent" in text and len(updates) == 1


@pytest.mark.parametrize("name", ["policy", "best"])
def test_it_loads_with_its_agent_and_acts_by_its_q_values(name, trained):
    with pytest.raises(ValueError, match=r"could not export.*calling_back\.py:make_agent"):
        repertory.load_policy(trained / name)
    actions = repertory.load_policy(trained / name, agent=AGENT)(OBSERVATIONS)
    q_values = repertory.load_agent(trained / name, agent=AGENT).q_values(OBSERVATIONS)
    assert set(actions) == {0, 1} and actions.tolist() == q_values.argmax(axis=1).tolist()


@pytest.mark.slow
def test_it_is_scored_and_recorded_and_refused_as_a_jax_file(trained, tmp_path, capsys):
    flags = [str(trained), "--agent", AGENT]
    assert cli.main(["eval", *flags, "--episodes", "2", "--best", "--sample"]) == 0
    assert cli.main(["record", *flags, "--episodes", "2", "--out", str(tmp_path / "data.npz")]) == 0
    assert cli.main(["export", *flags, "--out", str(tmp_path / "policy.jax")]) == 2
    assert NOTICE in (said := capsys.readouterr().err) and "callback" in said
    assert not (tmp_path / "policy.jax").exists()


@pytest.mark.slow
def test_it_resumes_and_keeps_a_best_that_it_does_not_beat(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    (out / "best/score.json").write_text(json.dumps({"format": 1, "eval_return": 1000}))
    assert repertory.resume(out, steps=400).updates > harness.result(trained)["updates"]
    assert json.loads((out / "best/score.json").read_text())["eval_return"] == 1000


def test_an_export_that_would_call_back_into_python_is_not_loaded(tmp_path):
    target, shape = "xla_ffi_python_cpu_callback", jax.ShapeDtypeStruct((1,), np.float32)
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(target)]
    program = jax.export.export(jax.jit(jax.ffi.ffi_call(target, shape)), disabled_checks=unchecked)(shape)
    (tmp_path / "policy.jax").write_bytes(program.serialize())
    with pytest.raises(ValueError, match="would call back into Python"):
        repertory.load_export(tmp_path / "policy.jax")


@pytest.mark.slow
def test_a_run_of_the_same_agent_can_start_from_it(trained, tmp_path):
    settings = {"steps": 1, "eval_episodes": 0, "launcher": "inline", "out": tmp_path}
    repertory.train(AGENT, "CartPole-v1", init_from=trained, **settings)
    source, copy = (repertory.load_policy(out, agent=AGENT)(OBSERVATIONS) for out in (trained, tmp_path))
    np.testing.assert_array_equal(copy, source)
