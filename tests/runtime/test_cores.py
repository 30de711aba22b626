"""The cores and the memory that a run may use, and the number of actors that follows."""

import os

import pytest

from repertory.runtime import machine


@pytest.mark.parametrize(("text", "most"), [("150000 100000", 2), ("50000 100000", 1), ("max 100000", 16)])
def test_usable_cores_follow_a_containers_quota(text, most, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    (tmp_path / "cpu.max").write_text(text)
    assert machine.usable_cores() == most


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("0::/", "memory.max"),
        ("5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_memory_follows_the_limit_of_any_group_that_holds_this_process(
    membership, file, tmp_path, monkeypatch
):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "own")
    files = {
        "own": membership,
        "slurm/job_7/step_0/memory.max": "max",
        "slurm/job_8/memory.max": "5",
        file: "1000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.memory_bytes() == 1000
