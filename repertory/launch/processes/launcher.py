"""The processes launcher: each node is a child process, under the one supervisor."""

import dataclasses
from pathlib import Path

import cloudpickle

from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.processes import node_main
from repertory.launch.processes.remote_runner import RemoteRunners
from repertory.launch.supervision.run_supervisor import Launch, RunSupervisor, commands_for
from repertory.launch.supervision.spawner import SubprocessSpawner
from repertory.runtime.cleanup import cleanup_after_exit, make_private_folder


def _write_inputs(folder: Path, job: Job, experiment: Experiment) -> None:
    (folder / node_main.JOB).write_bytes(job.serialise())
    if job.run.acts_in_learner:
        shapes = [experiment.compiled_step(count, False).blank_rows() for count in job.splits]
        setup = dataclasses.replace(
            experiment.actor_setup,
            splits=job.splits,
            make_runner=RemoteRunners(
                str(folder / node_main.SOCKET), experiment.seed, shapes, job.env.stacked
            ),
            decode_params=None,
            first_params=None,
        )
        (folder / node_main.ACTOR_SETUP).write_bytes(cloudpickle.dumps(setup))


def check(job: Job) -> None:
    """Refuses a job that cannot be sent to other processes."""
    job.serialise()


def run(launch: Launch) -> None:
    """Runs each node in a child process, with replay in the learner's memory."""
    folder = make_private_folder()
    with cleanup_after_exit([folder]) as register_groups:
        _write_inputs(Path(folder), launch.job, launch.experiment)
        commands = [
            dataclasses.replace(each, arguments=[node_main.__file__, folder, each.roles[0], str(each.number)])
            for each in commands_for(launch.job, launch.experiment)
        ]
        RunSupervisor(launch, SubprocessSpawner(register_groups)).run(commands)
