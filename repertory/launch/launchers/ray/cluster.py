"""The ray launcher: each node is a Ray actor, on a local Ray or on an existing cluster."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from gymnasium.envs.registration import EnvSpec, load_env_creator

from repertory.job.job import Job
from repertory.launch.base import threads
from repertory.launch.lookup import origins
from repertory.launch.nodes import workers
from repertory.launch.ray import session
from repertory.launch.ray.cluster import RaySpawner
from repertory.launch.supervision import fork_server
from repertory.launch.supervision.child import Command
from repertory.launch.supervision.run_supervisor import Launch, RunSupervisor


def _serialise_with_user_modules(job: Job) -> bytes:
    """Another machine may lack the files of the user's agent and environment, so their code goes along."""
    make_env = job.env.make_env
    source: Any = make_env and make_env.source
    if make_env and isinstance(source, EnvSpec):
        spec, entry_point = source, source.entry_point
        source = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        if any(map(origins.import_folder, origins.defining_modules(source))):
            make_env = dataclasses.replace(make_env, source=dataclasses.replace(spec, entry_point=source))
            job = dataclasses.replace(job, env=dataclasses.replace(job.env, make_env=make_env))
    modules = set(
        filter(
            origins.import_folder, origins.defining_modules(job.factory) | origins.defining_modules(source)
        )
    )
    modules -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with contextlib.ExitStack() as stack:
        for name in modules:
            if not name.startswith("repertory."):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return job.serialise()


def check(job: Job) -> None:
    """Refuses a job that cannot be sent to other processes, or whose cluster does not answer."""
    job.serialise()
    if job.run.ray_address:
        session.check_cluster(job.run.ray_address)


def run(launch: Launch) -> None:
    """Runs each node in a Ray actor, with replay in the learner's memory."""
    fork_server.close()
    job, address = launch.job, launch.job.run.ray_address
    is_local = address is None and not ray.is_initialized()
    # A local Ray starts with a temporary HOME, and the nodes should have the user's.
    home = {"HOME": str(Path.home())} if is_local else {}
    commands = [
        Command(
            roles=[role, "replay"] if role == "learner" else [role],
            number=number,
            arguments=[],
            environment={**home, **threads.environment(role, launch.experiment, is_local)},
        )
        for role, number, _ in workers.nodes_of(job)
        if role != "replay"
    ]
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(
                session.connected_to(address) if address else session.local_ray(job.out / "logs/ray.log")
            )
        pickled_job = job.serialise() if is_local else _serialise_with_user_modules(job)
        RunSupervisor(launch, RaySpawner(pickled_job, job.run.devices, len(commands))).run(commands)
