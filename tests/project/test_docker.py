"""The checks of the files in docker/ that need neither a container engine nor a cluster."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import harness
import kubernetes_validate
import pytest
import yaml

from repertory import cli
from repertory.launch.launchpad import joining, tls

DOCKER = harness.ROOT / "docker"
PACED = f"{harness.SUPPORT / 'envs.py'}:Paced"


@pytest.mark.reverb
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


def test_both_kinds_of_pod_can_read_the_key_that_their_commands_name():
    text = (DOCKER / "kubernetes.yaml").read_text()
    for manifest in list(yaml.safe_load_all(text))[2:4]:
        pod = manifest["spec"]["template"]["spec"]
        (container,), (volume,) = pod["containers"], [each for each in pod["volumes"] if "secret" in each]
        (mount,) = [each for each in container["volumeMounts"] if each["name"] == volume["name"]]
        key = Path(container["args"][container["args"].index("--key") + 1])
        assert str(key.parent) == mount["mountPath"]
        assert f"create secret generic {volume['secret']['secretName']} --from-file={key.name}=" in text
        # Root owns a Secret's files, and the pod's fsGroup is their group.
        assert pod["securityContext"]["fsGroup"] == 1000 and volume["secret"]["defaultMode"] == 0o440


def test_both_of_composes_services_can_read_the_key_that_their_commands_name():
    project = yaml.safe_load((DOCKER / "compose.yaml").read_text())
    for service in project["services"].values():
        (secret,), command = service["secrets"], service["command"]
        assert command[command.index("--key") + 1] == f"/run/secrets/{secret['source']}"
        # Compose sets the owner only of a secret that comes from a variable.
        assert secret["uid"] == "1000" and "environment" in project["secrets"][secret["source"]]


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
    (tmp_path / "key").write_bytes(tls.generate_key())
    learner, actor = (
        [
            re.sub(
                "^/runs|^/run/secrets",
                str(tmp_path),
                word.replace("4000", str(port)).replace("learner", "localhost"),
            )
            for word in services[name]["command"]
        ]
        for name in ("learner", "actor")
    )
    with harness.background(*learner, "--steps", 2000) as server, harness.background(*actor) as joined:
        assert (server.wait(150), joined.wait(15)) == (0, 0)
    assert harness.result(tmp_path / "run")["updates"] > 400 and "ports" not in services["learner"]


def test_compose_builds_its_image_once():
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"].values()
    assert sum("build" in each for each in services) == len({each["image"] for each in services}) == 1


@contextlib.contextmanager
def slurm_job(folder, *words, srun='shift; exec "$@" --actors 1 --patience 20'):
    """The Slurm script, with stand-ins for Slurm's commands."""
    for name, text in {"srun": srun, "hostname": "echo 127.0.0.1", "scontrol": 'echo "$@" > asked'}.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "SLURM_JOB_ID": str(harness.free_port())}
    command = ["env", "--default-signal=HUP", "bash", DOCKER / "train.sbatch", *words, "--eval-episodes", "0"]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=env, **options) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.reverb
def test_the_slurm_script_trains_custom_code_with_the_users_key_and_folder(tmp_path):
    kwargs = json.dumps({"seeds": str(tmp_path / "seeds")})
    (tmp_path / "key").write_bytes(tls.generate_key())
    flags = ["--env-kwargs", kwargs, "--key", "key", "--steps", "500", "--out", "a"]
    with slurm_job(tmp_path, harness.TICKER, PACED, *flags) as job:
        said = job.communicate(timeout=200)[1]
    assert job.returncode == 0 and "The run has ended." in said, said
    assert harness.result(tmp_path / "a")["env_steps"] >= 500 and not (tmp_path / "asked").exists()


@pytest.mark.slow
@pytest.mark.reverb
def test_a_slurm_job_saves_and_requeues_itself_before_its_time_limit(tmp_path):
    with slurm_job(tmp_path, harness.TICKER, PACED, "--steps", "1e8") as job:
        harness.wait_until(lambda: any(map(harness.is_learning, tmp_path.glob("runs/slurm-*"))))
        job.send_signal(signal.SIGUSR1)
        assert job.wait(20) == 143
    (out,) = tmp_path.glob("runs/*")
    assert harness.checkpoints(out) and (tmp_path / "asked").read_text() == f"requeue {out.name[6:]}\n"


@pytest.mark.slow
@pytest.mark.reverb
def test_a_slurm_job_whose_actors_fail_does_not_idle(tmp_path):
    with slurm_job(tmp_path, harness.TICKER, PACED, srun="sleep 3; exit 2") as job:
        assert job.wait(60) == 129 and not (tmp_path / "asked").exists()
