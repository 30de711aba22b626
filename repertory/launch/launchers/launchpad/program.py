"""The launchpad launcher: a Launchpad program, run under our own supervisor. No other module imports it.

`lp.launch` is not used. It overlooks a failed worker, orphans the rest when it is killed, parses
`sys.argv` and leaves signal handlers behind.
"""

import contextlib
import os
from collections.abc import Iterator

from repertory.core.replay import libpython
from repertory.core.run.experiment import Experiment
from repertory.core.storage.checkpoint import Start
from repertory.launch.base import compile_cache, threads
from repertory.launch.base.cleanup import sweeping
from repertory.launch.job.job import Job
from repertory.launch.launchers.launchpad import connection as wire
from repertory.launch.launchers.launchpad import node_main as process_node
from repertory.launch.launchers.subprocesses.spawner import Processes
from repertory.launch.multihost.serving import Announcer
from repertory.launch.nodes import workers as roles
from repertory.launch.records.run_writer import Recorder
from repertory.launch.supervision.child import Command
from repertory.launch.supervision.signals import Interrupts
from repertory.launch.supervision.supervisor import Supervisor

libpython.preload()

import launchpad as lp  # noqa: E402
from launchpad.nodes.python.local_multi_processing import PythonProcess  # noqa: E402


def build(job: Job, fixed: str | None) -> lp.Program:
    """Nodes know nothing of each other but replay's address, which Launchpad picks unless it is fixed."""
    program, address, code = lp.Program("repertory"), fixed or lp.Address("replay"), job.serialise()
    for role, number, _ in roles.nodes(job, ""):
        if role != "replay" or job.run.replay_process:
            program.add_node(lp.PyNode(process_node.main, role, number, address, code), label=role)
    if not isinstance(address, str):
        address.assign(program.groups["replay" if job.run.replay_process else "learner"][0])
    return program


@contextlib.contextmanager
def launching(
    job: Job, experiment: Experiment, address: str | None, only: str | None = None
) -> Iterator[tuple[Processes, list[Command]]]:
    """The commands of the program's groups, or of only one, and what to start them with."""
    groups = {role: nodes for role, nodes in build(job, address).groups.items() if only in (None, role)}
    common = {"PYTHONUNBUFFERED": "1", **compile_cache.environment(), **wire.direct(address)}
    for role, nodes in groups.items():
        for each in nodes:
            process = PythonProcess(env={**common, **threads.environment(role, experiment)})
            each.launch_context.initialize(lp.LaunchType.LOCAL_MULTI_PROCESSING, process)
            each.bind_addresses()
    commands, apart = [], job.run.replay_process or job.run.replay_host
    for role, nodes in groups.items():
        hosted = [role, "replay"] if role == "learner" and not apart else [role]
        for number, executable in enumerate(nodes[0].to_executables(nodes, role, nodes[0].launch_context)):
            arguments = [word for word in executable.command_as_list[1:] if word != "--pdb_post_mortem"]
            commands.append(Command(hosted, number, arguments, executable.env_overrides))
    code = {os.path.dirname(each.arguments[each.arguments.index("--data_file") + 1]) for each in commands}
    with sweeping(sorted(code)) as list_groups:
        yield Processes(list_groups), commands


def run(job: Job, experiment: Experiment, recorder: Recorder, interrupts: Interrupts, start: Start) -> None:
    """Returns when the run has finished or has been stopped, and raises RunFailed if it cannot go on."""
    experiment.windows = None  # The learner loads its own.
    address = f"{job.run.replay_host or '127.0.0.1'}:{job.run.port}" if job.run.port else None
    with (
        launching(job, experiment, address) as (processes, commands),
        contextlib.closing(Announcer(job, experiment, address, interrupts)) as announcer,
    ):
        Supervisor(job, experiment, recorder, interrupts, processes).run(commands, start, announcer.farewell)
