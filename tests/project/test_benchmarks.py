"""A GPU's first minutes should not be spent on a typo."""

import re
import subprocess
import sys

import harness
import pytest

from repertory.envs import maker


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_accelerators_benchmark_gives_every_row_at_toy_sizes(accelerator_form):
    command = [sys.executable, harness.ROOT / "benchmarks/accelerator.py", "--toy", "--seconds", "0.3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1450)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("|")][2:]
    compared = [row for row in rows if row[2] != "2 runs"]
    assert len(compared) == 16 and all(float(row[-1].strip(" |").split(";")[0]) >= 0 for row in compared)
    assert [row[1] for row in rows if row not in compared] == ["1 different result(s)"]
    # The toy sizes have smaller bodies in the place of these.
    robots = [row[0].rpartition(" ")[2] for row in compared if row[2].startswith("Brax")]
    assert [maker.find_env(name).id for name in robots] == ["brax/ant", "playground/CheetahRun"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_its_races_run_at_toy_sizes():
    command = [
        sys.executable,
        harness.ROOT / "benchmarks/accelerator.py",
        "--toy",
        "--only",
        "robots",
        "games",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (
        done.stdout.count(" steps | Brax's PPO: ") == 2 and len(re.findall(r"\| \d+ s, ", done.stdout)) == 4
    )
