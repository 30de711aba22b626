"""The checks of the files in docker/ that need neither a container engine nor a cluster."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import harness
import kubernetes_validate
import pytest
import yaml

from repertory.launch import cli
from repertory.launch.multihost import joining

DOCKER = harness.ROOT / "docker"


def test_the_manifests_fit_kubernetes_schema_and_their_commands_parse(monkeypatch):
    manifests = list(yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**manifests[1], "spec": {"port": 1}}, "1.32", strict=True)
    calls = []
    monkeypatch.setattr("repertory.train", lambda **options: calls.append(options["port"]))
    monkeypatch.setattr(joining, "join", lambda **options: calls.append(options["address"]))
    for manifest in manifests[2:4]:
        assert cli.main(manifest["spec"]["template"]["spec"]["containers"][0]["args"]) == 0
    assert calls == ["4000", f"{manifests[1]['metadata']['name']}:4000"]


def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True, timeout=30).returncode
        ):
            words = [*command, "-f", DOCKER / "compose.yaml", "config", "--format", "json"]
            return json.loads(subprocess.check_output(words, timeout=30))["services"]
    pytest.skip("needs Docker Compose's client")


@pytest.mark.slow
@pytest.mark.reverb
def test_composes_commands_train_outside_a_container(tmp_path):
    services, port = compose(), harness.free_port()
    learner, actor = (
        [
            word.replace("4000", str(port)).replace("learner", "localhost").replace("/runs", str(tmp_path))
            for word in services[name]["command"]
        ]
        for name in ("learner", "actor")
    )
    with harness.background(*learner, "--steps", 2000) as server, harness.background(*actor) as joined:
        assert (server.wait(150), joined.wait(15)) == (0, 0)
    assert harness.result(tmp_path / "run")["updates"] > 400 and "ports" not in services["learner"]


@pytest.mark.slow
@pytest.mark.reverb
def test_the_slurm_script_trains_with_a_stand_in_for_srun(tmp_path):
    for name, text in {
        "srun": 'shift; exec "$@" --actors 1 --patience 60',
        "hostname": "echo 127.0.0.1",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [
        "bash",
        DOCKER / "train.sbatch",
        "ppo",
        "CartPole-v1",
        "--steps",
        "3000",
        "--eval-episodes",
        "0",
    ]
    env = {**os.environ, "PATH": path, "SLURM_JOB_ID": "77"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "The run has ended." in done.stderr, done.stderr
    assert harness.result(tmp_path / "runs/slurm-77")["env_steps"] >= 3000
