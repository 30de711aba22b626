"""The launchpad launcher: a Launchpad program under our own supervisor. It alone imports Launchpad.

`lp.launch` is not used. It overlooks a failed worker, orphans the rest when it is killed, parses
`sys.argv` and leaves signal handlers behind.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from repertory.data.replay import reverb_extension
from repertory.data.replay.service import Unavailable
from repertory.job.experiment import Experiment
from repertory.job.job import Job
from repertory.launch.launchpad import connection, forwarding, node_main, tls
from repertory.launch.nodes import workers
from repertory.launch.supervision.run_supervisor import Launch, RunSupervisor, commands_for
from repertory.launch.supervision.spawner import Command, SubprocessSpawner
from repertory.runtime import process_setup
from repertory.runtime.cleanup import cleanup_after_exit, private_folder
from repertory.runtime.console import say

process_setup.preload_libpython()

import launchpad as lp  # noqa: E402
from launchpad.nodes.python.local_multi_processing import PythonProcess  # noqa: E402


def build(job: Job, path: str) -> lp.Program:
    """Nodes know only `path`, the Unix socket at which they reach replay."""
    program, pickled_job = lp.Program("repertory"), job.serialise()
    for role, number, _ in workers.nodes_of(job):
        if role != "replay" or job.run.replay_process:
            program.add_node(lp.PyNode(node_main.main, role, number, path, pickled_job), label=role)
    return program


@contextlib.contextmanager
def spawner_and_commands(
    job: Job, experiment: Experiment, path: str, only_role: str | None = None
) -> Iterator[tuple[SubprocessSpawner, list[Command]]]:
    """The commands of the program's nodes, or of those with one role, and a spawner to start them with."""
    groups, commands = build(job, path).groups, []
    for command in commands_for(job, experiment):
        if only_role in (None, role := command.roles[0]):
            node, process = groups[role][command.number], PythonProcess(env=command.environment)
            node.launch_context.initialize(lp.LaunchType.LOCAL_MULTI_PROCESSING, process)
            (executable,) = node.to_executables([node], role, node.launch_context)
            arguments = [word for word in executable.command_as_list[1:] if word != "--pdb_post_mortem"]
            commands.append(dataclasses.replace(command, arguments=arguments))
    # Launchpad passes each node its function in a temporary file, which it never removes.
    folders = {os.path.dirname(each.arguments[each.arguments.index("--data_file") + 1]) for each in commands}
    with cleanup_after_exit(sorted(folders)) as register_groups:
        yield SubprocessSpawner(register_groups), commands


def check(job: Job) -> None:
    """Refuses a job that cannot be sent to other processes, or whose port or key cannot be used."""
    job.serialise()
    if not job.run.port:
        return
    key = tls.load_key(job.run.key)
    if job.run.replay_host:
        # A replay host may start later. One that answers now must have the same key.
        with contextlib.suppress(Unavailable), contextlib.ExitStack() as stack:
            forwarding.dial(str(connection.fixed_address(job)), key, stack)
    else:
        forwarding.listen(job.run.port).close()


@contextlib.contextmanager
def _replay_socket(job: Job) -> Iterator[str]:
    """The Unix socket at which nodes reach replay. Only a run with a port uses the network."""
    if job.run.replay_host:
        with forwarding.Tunnel(str(connection.fixed_address(job)), tls.load_key(job.run.key), say) as tunnel:
            yield tunnel.path
        return
    with contextlib.ExitStack() as stack:
        path = reverb_extension.path_in(stack.enter_context(private_folder()))
        if job.run.port:
            stack.enter_context(forwarding.Gateway(job.run.port, tls.load_key(job.run.key), path, say))
        yield path


def run(launch: Launch) -> None:
    """Runs each node in a child process, with replay on Reverb."""
    with (
        _replay_socket(launch.job) as path,
        spawner_and_commands(launch.job, launch.experiment, path) as (spawner, commands),
    ):
        RunSupervisor(launch, spawner).run(commands)
