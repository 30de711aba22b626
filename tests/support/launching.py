"""What the tests of launchers share: commands for runs that count their updates, and checks of their end."""

import json
import os
import textwrap

import harness
import psutil

from repertory.runtime import file_io

ENVS = harness.SUPPORT / "envs.py"
PACED = f"{ENVS}:Paced"
# A run that goes on until it is stopped.
ENDLESS = ["--steps", "1e9", "--actors", 1, "--eval-episodes", 0]


def endless(launcher="processes"):
    return ["train", harness.TICKER, PACED, *ENDLESS, "--launcher", launcher]


def faulty_once(fault, folder):
    """The words for an environment of which one copy has a fault, once. It first writes `folder/fault`."""
    kwargs = json.dumps({"fault": fault, "once": str(folder / "fault")})
    return [f"{ENVS}:Faulty", "--env-kwargs", kwargs, "--envs-per-actor", 12]


def environment(*folders, **variables):
    """This process's variables, for a child that imports from `folders` and from `tests/support`."""
    path = filter(None, [*folders, harness.SUPPORT, os.environ.get("PYTHONPATH")])
    changes = {"PYTHONPATH": os.pathsep.join(map(str, path)), **variables}
    return {**os.environ, **{name: str(value) for name, value in changes.items()}}


def script(code, folder, *arguments):
    return harness.python("-c", textwrap.dedent(code), *arguments, cwd=folder, env=environment())


def await_learning(out):
    harness.wait_until(lambda: harness.is_learning(out))


def await_checkpoint(out):
    harness.wait_until(lambda: harness.is_learning(out) and harness.checkpoints(out))


def await_updates(out, count=20):
    """Waits until the run has made that many more updates."""
    await_learning(out)
    before = harness.last(out, "updates")
    harness.wait_until(lambda: harness.is_learning(out) and harness.last(out, "updates") > before + count)


def await_joined_actors(out, count):
    harness.wait_until(
        lambda: harness.is_learning(out) and harness.metrics(out)[-1].get("joined_actors") == count
    )


def await_paused(out, paused=True):
    def states():
        return {psutil.Process(node["pid"]).status() == psutil.STATUS_STOPPED for node in harness.nodes(out)}

    harness.wait_until(lambda: states() == {paused}, 30)


def descendants(run):
    return [each.pid for each in psutil.Process(run.pid).children(recursive=True)]


def await_gone(pids):
    harness.wait_until(lambda: not any(map(harness.is_alive, pids)), 30)


def restarts(out):
    """What each restart so far was for, starting with the node's name."""
    return [
        row["cause"] for row in file_io.read_json_lines(out / "history.jsonl") if row["event"] == "restart"
    ]


def assert_saved(out):
    """The last checkpoint of a ticker has every update that the run made."""
    assert harness.final_state(out)["['count']"] == harness.result(out)["updates"] > 0


_PLUGIN = """
import os
from jax.extend.backend import register_backend_factory

def start():
    raise RuntimeError("no card")

def initialize():
    with open(os.environ["TOUCHED"], "a") as file:
        print(os.getpid(), file=file)
    register_backend_factory("pretend", start, priority=-1, fail_quietly=True)
"""


def with_pretend_accelerator(folder, **variables):
    """Variables for a JAX plug-in that lists those who load it in `folder/touched`, and finds no card."""
    (folder / "jax_plugins").mkdir()
    (folder / "jax_plugins/pretend.py").write_text(_PLUGIN)
    return environment(folder, TOUCHED=folder / "touched", **variables)
