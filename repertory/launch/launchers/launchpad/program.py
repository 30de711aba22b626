"""The launchpad launcher: a Launchpad program under our own supervisor. It alone imports Launchpad.

`lp.launch` is not used. It overlooks a failed worker, orphans the rest when it is killed, parses
`sys.argv` and leaves signal handlers behind.
"""

import contextlib
import os
from collections.abc import Iterator

from repertory.core.replay import libpython
from repertory.core.run.experiment import Experiment
from repertory.launch.base import addresses, compile_cache, threads
from repertory.launch.base.cleanup import cleanup_after_exit
from repertory.launch.job.job import Job
from repertory.launch.launchers.launchpad import connection, node_main
from repertory.launch.launchers.subprocesses.spawner import SubprocessSpawner
from repertory.launch.nodes import workers
from repertory.launch.supervision.child import Command
from repertory.launch.supervision.run_supervisor import Launch, RunSupervisor

libpython.preload()

import launchpad as lp  # noqa: E402
from launchpad.nodes.python.local_multi_processing import PythonProcess  # noqa: E402


def build(job: Job, fixed_address: str | None) -> lp.Program:
    """Nodes know only replay's address, which Launchpad chooses unless it is fixed."""
    program, address, pickled_job = (
        lp.Program("repertory"),
        fixed_address or lp.Address("replay"),
        job.serialise(),
    )
    for role, number, _ in workers.nodes_of(job):
        if role != "replay" or job.run.replay_process:
            program.add_node(lp.PyNode(node_main.main, role, number, address, pickled_job), label=role)
    if not isinstance(address, str):
        address.assign(program.groups["replay" if job.run.replay_process else "learner"][0])
    return program


@contextlib.contextmanager
def spawner_and_commands(
    job: Job, experiment: Experiment, address: str | None, only_role: str | None = None
) -> Iterator[tuple[SubprocessSpawner, list[Command]]]:
    """The commands of the program's nodes, or of those with one role, and a spawner to start them with."""
    groups = {role: nodes for role, nodes in build(job, address).groups.items() if only_role in (None, role)}
    common = {"PYTHONUNBUFFERED": "1", **compile_cache.environment(), **connection.bypass_proxy(address)}
    for role, nodes in groups.items():
        for each in nodes:
            process = PythonProcess(env={**common, **threads.environment(role, experiment)})
            each.launch_context.initialize(lp.LaunchType.LOCAL_MULTI_PROCESSING, process)
            each.bind_addresses()
    commands, replay_is_separate = [], job.run.replay_process or job.run.replay_host
    for role, nodes in groups.items():
        hosted = [role, "replay"] if role == "learner" and not replay_is_separate else [role]
        for number, executable in enumerate(nodes[0].to_executables(nodes, role, nodes[0].launch_context)):
            arguments = [word for word in executable.command_as_list[1:] if word != "--pdb_post_mortem"]
            commands.append(Command(hosted, number, arguments, executable.env_overrides))
    # Launchpad passes each node its function in a temporary file, which it never removes.
    folders = {os.path.dirname(each.arguments[each.arguments.index("--data_file") + 1]) for each in commands}
    with cleanup_after_exit(sorted(folders)) as register_groups:
        yield SubprocessSpawner(register_groups), commands


def check(job: Job) -> None:
    """Refuses a job that cannot be sent to other processes, or whose port cannot be used."""
    job.serialise()
    if job.run.replay_host:
        addresses.split(str(connection.fixed_address(job)))
    elif job.run.port:
        connection.check_port(job.run.port)


def run(launch: Launch) -> None:
    """Runs each node in a child process, with replay on Reverb."""
    address = connection.fixed_address(launch.job)
    with spawner_and_commands(launch.job, launch.experiment, address) as (spawner, commands):
        RunSupervisor(launch, spawner).run(commands)
