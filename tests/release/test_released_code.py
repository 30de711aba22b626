"""Copies of a release's agent files and examples, run as a user's own code."""

import runpy

import harness
import pin
import pytest
import tomlkit

import repertory

RELEASE = harness.FIXTURES / "release-0.1.0"


def copied_agent(name):
    """The agent of one of the tiny runs, with the released file in place of ours."""
    file = RELEASE / "agents" / f"{name.replace('-', '_')}.py"
    inner, plus, _ = pin.RUNS[name][0].partition("+")
    return f"{inner}+{file}:add_on" if plus else f"{file}:make_agent"


def test_every_released_agent_file_has_a_run():
    assert {file.stem.replace("_", "-") for file in RELEASE.glob("agents/*.py")} == set(pin.RUNS)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", pin.RUNS)
def test_a_copy_of_an_agent_file_trains(name, tmp_path):
    result = repertory.train(**{**pin.options(name), "agent": copied_agent(name)}, out=tmp_path)
    assert result.status == "finished" and result.updates > 0
    assert any(
        key.endswith("/grad_norm") and row[key] > 0 for row in harness.metrics(tmp_path) for key in row
    )


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "least"), [("custom_loss", 475), ("crossq", -250), ("custom_network", 475), ("custom_env", -5)]
)
def test_an_example_learns_as_a_script(name, least, tmp_path):
    done = harness.python(RELEASE / f"examples/{name}.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (out,) = tmp_path.glob("runs/*")
    assert harness.result(out)["eval_return"] >= least


@pytest.mark.slow
@pytest.mark.ci
def test_the_sweep_example_trains_six_runs_and_compares_them(tmp_path):
    done = harness.python(RELEASE / "examples/sweep.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "6 runs compared" in (tmp_path / "runs/sweep.html").read_text()


@pytest.mark.slow
@pytest.mark.ci
def test_the_meta_imitation_example_adapts(tmp_path):
    assert runpy.run_path(RELEASE / "examples/meta_imitation.py")["error"](True, tmp_path) < 0.03


def test_the_supervised_example_fits_its_line():
    assert runpy.run_path(RELEASE / "examples/supervised_fit.py")["fit"]() == pytest.approx((3, 1), abs=0.1)


def test_the_example_settings_file_is_accepted():
    settings = tomlkit.parse((RELEASE / "examples/online_q_learning.toml").read_text()).unwrap()
    flags = {f"agent.{name}": value for name, value in settings["agent"].items()}
    assert harness.experiment("dqn", "FrozenLake-v1", **flags).plan.synchronous
