"""Installing the package as a user does, and training outside the checkout. `make test-all` sets $UV."""

import json
import os
import shutil
import subprocess

import harness
import pytest

from repertory import cli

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
    run(command, "train", "ppo", "CartPole-v1", "--steps=15000", "--eval-episodes=0", "--out=run", cwd=folder)
    assert (
        json.loads(run(command, "eval", "run", "--json", cwd=folder).stdout)["mean_return"] > 60
    )  # Random is 22.
    return "launchpad" if len({node["pid"] for node in harness.nodes(folder / "run")}) > 1 else "inline"


def test_it_installs_from_git_and_trains_on_the_current_python(tmp_path):
    run("sh", ROOT / "scripts/make-venv", "3.12", "venv", cwd=tmp_path)
    assert install_and_train(f"git+{ROOT.as_uri()}", tmp_path / "venv/bin/python", tmp_path) == "inline"
    assert cli.main(["eval", str(tmp_path / "run"), "--episodes", "1"]) == 0, "another JAX must open the run"


@pytest.mark.reverb
def test_its_wheel_installs_and_trains_with_launchpad_on_python_3_10(tmp_path):
    """conda-forge's Python is the harder case, since it is statically linked."""
    python = tmp_path / "venv/bin/python"
    if shutil.which("micromamba"):
        channel = ["--override-channels", "-c", "conda-forge"]
        run("micromamba", "create", "-y", "-p", tmp_path / "venv", *channel, "python=3.10", cwd=tmp_path)
    else:
        run("sh", ROOT / "scripts/make-venv", "3.10", "venv", cwd=tmp_path)
    run(UV, "build", "--python", python, "--wheel", "--out-dir", "dist", ROOT, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert install_and_train(wheel, python, tmp_path) == "launchpad"
