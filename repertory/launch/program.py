"""The launchpad launcher: a Launchpad program, run under our own supervisor. No other module imports it.

`lp.launch` is not used. It overlooks a failed worker, orphans the rest when it is killed, parses
`sys.argv` and leaves signal handlers behind.
"""

import os

import cloudpickle

from repertory.core import libpython
from repertory.core.checkpoint import Start
from repertory.core.errors import UsageError, one_line
from repertory.core.experiment import Experiment
from repertory.launch import compile_cache, node, roles, threads
from repertory.launch.child import Command
from repertory.launch.interrupts import Interrupts
from repertory.launch.job import Job
from repertory.launch.recorder import Recorder
from repertory.launch.supervisor import Supervisor
from repertory.launch.sweeper import sweeping

libpython.preload()

import launchpad as lp  # noqa: E402
from launchpad.nodes.python.local_multi_processing import PythonProcess  # noqa: E402


def serialise(job: Job) -> bytes:
    """Launchpad hands a node its code in a private temporary file. None of it crosses Reverb or is kept."""
    try:
        return cloudpickle.dumps(job)
    except Exception as error:
        raise UsageError(
            f"The agent or the environment cannot be sent to other processes. {one_line(error)}. "
            "Create such objects inside the factory, or use the inline launcher."
        ) from error


def build(job: Job) -> lp.Program:
    """Nodes know nothing of each other but replay's address."""
    program, address, payload = lp.Program("repertory"), lp.Address("replay"), serialise(job)
    for role, number, _ in roles.nodes(job, ""):
        if role != "replay" or job.run.replay_process:
            program.add_node(lp.PyNode(node.main, role, number, address, payload), label=role)
    address.assign(program.groups["replay" if job.run.replay_process else "learner"][0])
    return program


def _commands(program: lp.Program, experiment: Experiment) -> list[Command]:
    common = {"PYTHONUNBUFFERED": "1", "no_grpc_proxy": "127.0.0.1", **compile_cache.environment()}
    for role, nodes in program.groups.items():
        for each in nodes:
            process = PythonProcess(env={**common, **threads.environment(role, experiment)})
            each.launch_context.initialize(lp.LaunchType.LOCAL_MULTI_PROCESSING, process)
            each.bind_addresses()
    commands = []
    for role, nodes in program.groups.items():
        hosted = [role, "replay"] if role == "learner" and "replay" not in program.groups else [role]
        for number, executable in enumerate(nodes[0].to_executables(nodes, role, nodes[0].launch_context)):
            arguments = [word for word in executable.command_as_list[1:] if word != "--pdb_post_mortem"]
            commands.append(Command(hosted, number, arguments, executable.env_overrides))
    return commands


def run(job: Job, experiment: Experiment, recorder: Recorder, interrupts: Interrupts, start: Start) -> None:
    """Returns when the run has finished or has been stopped, and raises RunFailed if it cannot go on."""
    experiment.windows = None  # The learner loads its own.
    commands = _commands(build(job), experiment)
    code = {os.path.dirname(each.arguments[each.arguments.index("--data_file") + 1]) for each in commands}
    with sweeping(sorted(code)) as list_groups:
        Supervisor(job, experiment, recorder, interrupts, list_groups).run(commands, start)
