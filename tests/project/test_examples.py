"""The examples, as scripts and from the command line. Those that learn from data are in test_offline.py."""

import ast
import importlib
import os
import re
from types import SimpleNamespace

import harness
import jax.numpy as jnp
import numpy as np
import pytest
import small_runs

import repertory
from repertory import cli
from repertory.core import Chunk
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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_the_custom_loss_solves_cartpole_as_a_script_and_its_run_goes_on(folder):
    done = harness.python(EXAMPLES / "custom_loss.py")
    assert done.returncode == 0, done.stderr
    compiled, inline = sorted(
        folder.glob("runs/*"), key=lambda out: "gymnax" not in (out / "run.json").read_text()
    )
    assert 'launcher = "compiled"' in (compiled / "config.toml").read_text()
    assert min(harness.result(out)["eval_return"] for out in (compiled, inline)) >= 475
    before = harness.result(inline)
    resumed = repertory.resume(
        inline, MUNCHAUSEN, steps=before["env_steps"] + 100, stop_at_return=None, eval_episodes=0
    )
    assert resumed.updates > before["updates"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runs", "least", "eval_every"),
    [
        # Random actions earn 22 on CartPole, -1,200 on Pendulum about -30 on Reach, and -23 on the line.
        ("flax_network", 2, 200, 2000),
        ("custom_network", 1, 200, 2000),
        ("rainbow", 1, 200, 2000),
        ("crossq", 1, -700, 1000),
        ("custom_env", 1, -5, 20_000),
        ("func_env", 1, -7, 2000),
    ],
)
def test_an_example_learns(name, runs, least, eval_every, folder):
    with small_runs.limited(stop_at_return=least, eval_every=eval_every):
        small_runs.run_script(EXAMPLES / f"{name}.py")
    results = [harness.result(out) for out in folder.glob("runs/*")]
    assert len(results) == runs and all(each["updates"] and each["eval_return"] >= least for each in results)


def test_a_custom_agents_settings_become_flags(capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", f"{EXAMPLES / 'crossq.py'}:make_agent", "--help"])
    assert "--agent.width N" in capsys.readouterr().out


@pytest.mark.slow
def test_the_sweep_ends_with_a_page_of_two_groups(folder):
    with small_runs.limited(steps=1200, seeds=1):
        small_runs.run_script(EXAMPLES / "sweep.py")
    page = (folder / "runs/sweep/report.html").read_text()
    assert re.findall(r'learning_rate = ([\d.]+)</td><td class="n">1<', page) == ["0.0001", "0.001"]


@pytest.mark.slow
def test_weights_and_biases_gets_every_row(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    quiet = {
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DATA_DIR": str(tmp_path),
        "WANDB_CACHE_DIR": str(tmp_path),
    }
    done = harness.python(
        small_runs.__file__, EXAMPLES / "track_wandb.py", 2400, cwd=tmp_path, env=os.environ | quiet
    )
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
    import mlflow

    done = harness.python(small_runs.__file__, EXAMPLES / "track_mlflow.py", 2400, cwd=tmp_path)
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
def test_the_study_ends_with_a_figure_and_an_onnx_file_of_its_policy(folder):
    import onnxruntime

    with small_runs.limited(steps=1200, trials=1, seeds=1, eval_episodes=10):
        small_runs.run_script(EXAMPLES / "study.py")
    assert (folder / "success.pdf").read_bytes().startswith(b"%PDF")
    runs = sorted(folder.glob("runs/*/seed=0"))
    assert len({harness.trained_digest(out) for out in runs}) == 2, "the changed loss must matter"
    observations = np.random.default_rng(0).uniform(-1, 1, (50, 4)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": observations})
    assert len(set(actions)) > 1 and actions.tolist() == repertory.load_policy(runs[0])(observations).tolist()


def test_the_study_is_short():
    assert len((EXAMPLES / "study.py").read_text().splitlines()) < 60
