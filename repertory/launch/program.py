"""The launchpad launcher: a Launchpad program, run under our own supervisor. No other module imports it.

`lp.launch` is not used. It overlooks a failed worker, orphans the rest when it is killed, parses
`sys.argv` and leaves signal handlers behind.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

import cloudpickle

from repertory.core import libpython
from repertory.core.errors import UsageError, one_line
from repertory.core.experiment import Experiment
from repertory.launch import compile_cache, node, threads
from repertory.launch.interrupts import Interrupts
from repertory.launch.job import Job
from repertory.launch.recorder import Recorder
from repertory.launch.supervisor import Command, supervise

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
    assert job.run.actors is not None
    program, address, payload = lp.Program("repertory"), lp.Address("replay"), serialise(job)
    counts = {
        "replay": int(job.run.replay_process),
        "learner": 1,
        "actor": job.run.actors,
        "evaluator": int(job.run.eval_episodes > 0),
    }
    for role, count in counts.items():
        for index in range(count):
            program.add_node(lp.PyNode(node.main, role, index, address, payload), label=role)
    address.assign(program.groups["replay" if job.run.replay_process else "learner"][0])
    return program


@contextlib.contextmanager
def _commands(program: lp.Program, experiment: Experiment) -> Iterator[list[Command]]:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="repertory-"))
        common = {"REPERTORY_SCRATCH": scratch, "PYTHONUNBUFFERED": "1", "no_grpc_proxy": "127.0.0.1"}
        common.update(compile_cache.environment())
        for role, nodes in program.groups.items():
            for each in nodes:
                process = PythonProcess(env={**common, **threads.environment(role, experiment)})
                each.launch_context.initialize(lp.LaunchType.LOCAL_MULTI_PROCESSING, process)
                each.bind_addresses()
        commands = []
        for role, nodes in program.groups.items():
            hosted = [role, "replay"] if role == "learner" and "replay" not in program.groups else [role]
            for index, executable in enumerate(nodes[0].to_executables(nodes, role, nodes[0].launch_context)):
                arguments = [word for word in executable.command_as_list[1:] if word != "--pdb_post_mortem"]
                code = os.path.dirname(arguments[arguments.index("--data_file") + 1])
                stack.callback(shutil.rmtree, code, ignore_errors=True)
                commands.append(Command(hosted, index, arguments, executable.env_overrides))
        yield commands


def run(job: Job, experiment: Experiment, recorder: Recorder, interrupts: Interrupts) -> None:
    """Returns when the run has finished or has been stopped, and raises RunFailed if a node fails."""
    with _commands(build(job), experiment) as commands:
        supervise(commands, job.out / "logs", recorder, interrupts)
