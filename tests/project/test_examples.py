"""The examples, as scripts and from the command line. Those that learn from data are in test_offline.py."""

import ast
import importlib
import os
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import harness
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.core import Chunk
from repertory.data.replay import saved_replay
from repertory.job import agent_lookup

EXAMPLES = harness.ROOT / "examples"
MUNCHAUSEN = f"{EXAMPLES / 'custom_loss.py'}:make_agent"


def test_examples_use_public_names_alone():
    for file in EXAMPLES.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("repertory"):
                names = {each.name for each in node.names}
                public = (
                    [name.replace("-", "_") for name in agent_lookup.AGENTS]
                    if node.module == "repertory.agents"
                    else None
                )
                assert names <= set(public or importlib.import_module(node.module).__all__), file.name
    assert len((EXAMPLES / "custom_loss.py").read_text().splitlines()) <= 30


def test_the_munchausen_loss_has_the_value_worked_out_by_hand():
    loss = agent_lookup.find_agent(MUNCHAUSEN).keywords["loss"]
    one = np.ones((1, 1), np.float32)
    obs = np.float32([[[0.0, 0.03], [1.0, 1.0]]])  # The target's values are the observation itself.
    batch = Chunk(obs, np.zeros((1, 2), bool), np.int32([[0]]), one, one < 0, (), one, ())
    net, target = SimpleNamespace(q=lambda obs: obs + 0.5), SimpleNamespace(q=jnp.asarray)
    value, report = loss(SimpleNamespace(discount=0.5), net, target, batch, None)
    error = 1 - 0.9 * 0.03 * np.log(1 + np.e) + 0.5 * (1 + 0.03 * np.log(2)) - 0.5
    assert (value[0], report.error[0]) == pytest.approx((error**2 / 2, error))


@pytest.mark.slow
def test_a_custom_loss_trains_resumes_and_loads_under_every_launcher(any_launcher, tmp_path):
    env = f"{harness.SUPPORT / 'envs.py'}:Delayed"
    flags = ["--steps", "2500", "--launcher", any_launcher, "--actors", "1", "--agent.hidden", "32"]
    assert cli.main(["train", MUNCHAUSEN, env, *flags, "--out", str(tmp_path)]) == 0
    _, priorities = next(
        saved_replay.blocks(
            harness.checkpoints(tmp_path)[-1] / "replay",
            50,
            harness.experiment(MUNCHAUSEN, env).items.item_bytes,
        )
    )
    assert len(set(priorities)) > 10
    assert repertory.resume(tmp_path, steps=3000, launcher="inline").eval_return == 1
    assert cli.main(["eval", str(tmp_path)]) == 0
    assert repertory.load_policy(tmp_path)(np.array([10, 11])).tolist() == [-1, 0]


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("custom_loss", 475),
        ("flax_network", 475),
        ("crossq", -250),
        ("custom_network", 475),
        ("custom_env", -5),
    ],
)
def test_an_example_learns_as_a_script(name, least, tmp_path):
    done = harness.python(EXAMPLES / f"{name}.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    returns = [harness.result(out)["eval_return"] for out in tmp_path.glob("runs/*")]
    assert len(returns) == (2 if name in ("custom_loss", "flax_network") else 1) and min(returns) >= least


def test_a_custom_agents_settings_become_flags(capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", f"{EXAMPLES / 'crossq.py'}:make_agent", "--help"])
    assert "--agent.width N" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.ci
def test_the_sweep_ends_with_a_page_of_two_groups_of_three(tmp_path):
    done = harness.python(EXAMPLES / "sweep.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "runs/sweep/report.html").read_text()
    assert re.findall(r'learning_rate = ([\d.]+)</td><td class="n">3<', page) == ["0.0001", "0.001"]


@pytest.mark.slow
def test_weights_and_biases_gets_every_row(tmp_path):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    quiet = {
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DATA_DIR": str(tmp_path),
        "WANDB_CACHE_DIR": str(tmp_path),
    }
    done = harness.python(EXAMPLES / "track_wandb.py", cwd=tmp_path, env=os.environ | quiet)
    assert done.returncode == 0, done.stderr
    (out,), (log,) = tmp_path.glob("runs/*"), tmp_path.glob("wandb/offline-*/*.wandb")
    data, records, place = log.read_bytes(), [b""], 7
    while place < len(data):  # The file is a LevelDB log: blocks of 32 KiB, in which a record may be split.
        place += (left := -place % 2**15) * (left < 7)
        size, part = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        records[-1] += data[place + 7 : (place := place + 7 + size)]
        records += [b""] * (part in (1, 4))
    items = [item for record in records for item in Record.FromString(record).history.item]
    logged = [float(item.value_json) for item in items if "eval_return" in (item.key, *item.nested_key)]
    assert logged == harness.series(out, "eval_return")


@pytest.mark.slow
def test_mlflow_gets_every_row(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    done = harness.python(EXAMPLES / "track_mlflow.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (out,), client = tmp_path.glob("runs/*"), mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("repertory").experiment_id])
    logged = sorted(
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "eval_return")
    )
    assert logged == sorted(
        {*zip(*(harness.series(out, name) for name in ("eval_env_steps", "eval_return")), strict=True)}
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_study_ends_with_a_figure_and_an_onnx_file_that_reaches_the_goal(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    subprocess.run([sys.executable, EXAMPLES / "study.py"], cwd=tmp_path, check=True, timeout=850)
    assert (tmp_path / "success.pdf").read_bytes().startswith(b"%PDF")
    assert len(list(tmp_path.glob("runs/*/seed=*/result.json"))) == 10
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    env, arrivals = runpy.run_path(EXAMPLES / "study.py")["Grid"](), 0
    for seed in range(50):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            (action,) = session.run(None, {"observation": observation[None]})[0]
            observation, _, arrived, is_late, _ = env.step(action)
            is_over = arrived or is_late
        arrivals += arrived
    assert arrivals >= 40


def test_the_study_is_short():
    assert len((EXAMPLES / "study.py").read_text().splitlines()) < 60
