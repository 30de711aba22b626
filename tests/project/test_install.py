"""Installing the package as a user does, and training outside the checkout. `make test-all` sets $UV."""

import json
import os
import shutil
import subprocess

import harness
import pytest

ROOT = harness.ROOT
UV = os.environ.get("UV") or shutil.which("uv")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.installs,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not UV, reason="needs uv"),
]


def run(*words, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    done = subprocess.run(
        words, cwd=cwd, env={**environment, "UV": UV}, capture_output=True, text=True, timeout=800
    )
    assert done.returncode == 0, done.stderr
    return done


def install_and_train(requirement, python, folder):
    """Returns the launcher that the run took by default."""
    run(UV, "pip", "install", "--python", python, requirement, cwd=folder)
    command = python.with_name("repertory")
    run(
        command,
        "train",
        "ppo",
        "CartPole-v1",
        "--steps",
        "15000",
        "--eval-episodes",
        "0",
        "--out",
        "run",
        cwd=folder,
    )
    assert (
        json.loads(run(command, "eval", "run", "--json", cwd=folder).stdout)["mean_return"] > 60
    )  # Random is 22.
    return "launchpad" if len({node["pid"] for node in harness.nodes(folder / "run")}) > 1 else "inline"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize(
    ("version", "launcher"), [pytest.param("3.10", "launchpad", marks=pytest.mark.reverb), ("3.12", "inline")]
)
def test_it_installs_and_trains(source, version, launcher, tmp_path):
    run("sh", ROOT / "scripts/make-venv", version, "venv", cwd=tmp_path)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(UV, "build", "--python", "venv/bin/python", "--wheel", "--out-dir", "dist", ROOT, cwd=tmp_path)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    assert install_and_train(requirement, tmp_path / "venv/bin/python", tmp_path) == launcher
    # What one Python and JAX saved, this one opens.
    assert harness.python("-m", "repertory", "eval", tmp_path / "run", "--episodes", "1").returncode == 0


@pytest.mark.reverb
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_it_trains_on_conda_forges_statically_linked_python(tmp_path):
    prefix = tmp_path / "conda"
    run(
        "micromamba",
        "create",
        "-y",
        "-p",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
        "python=3.10",
        cwd=tmp_path,
    )
    assert install_and_train(ROOT, prefix / "bin/python", tmp_path) == "launchpad"
