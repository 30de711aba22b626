"""Ways to run the real loops in a test."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from repertory.core import storage
from repertory.core.actor import Actor
from repertory.core.learner import Learner
from repertory.core.replay_memory import MemoryClient, MemoryServer
from repertory.launch import preflight

TESTS = Path(__file__).parent
SMALL = {"agent.hidden": [16]}


class Services:
    def __init__(self, kind, folder):
        self._kind, self._folder, self._stack = kind, folder, contextlib.ExitStack()
        self.close = self._stack.close

    def start(self, table):
        if self._kind == "memory":
            server = MemoryServer(table, seed=0)
            return lambda: MemoryClient(server)
        import portpicker

        from repertory.core import replay_reverb

        port = portpicker.pick_unused_port()
        self._stack.callback(replay_reverb.serve(table, port, str(self._folder / f"reverb{port}")).Stop)
        return lambda: self._stack.enter_context(
            contextlib.closing(replay_reverb.ReverbClient(f"127.0.0.1:{port}"))
        )


def experiment(agent, env, **settings):
    return preflight.prepare(agent, env, None, None, {"launcher": "inline", **settings}, lambda notice: None)[
        1
    ]


def run_loops(experiment, service):
    """Steps actors and a learner in turn to the end, on either service. Returns them and the logged rows."""
    connect, rows = service(experiment.table), []
    actors = [Actor(experiment, connect(), index) for index in range(experiment.plan.actors)]
    learner = Learner(experiment, connect(), rows.append)
    deadline = time.monotonic() + 60
    while not learner.finished:
        assert time.monotonic() < deadline, "the loops are stuck"
        for actor in actors:
            actor.step()
        while learner.step() and experiment.plan.limited and not learner.finished:
            pass
    return actors, learner, rows


def metrics(out):
    return [
        json.loads(line)
        for line in (out / "metrics.jsonl").read_text().splitlines(keepends=True)
        if "\n" in line
    ]


def last(out, name):
    return [row[name] for row in metrics(out) if name in row][-1]


def final_state(out):
    (folder,) = (out / "checkpoints").iterdir()
    return storage.read_arrays(folder / "state.safetensors")


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


@contextlib.contextmanager
def background(*words):
    """`repertory WORDS` in a session of its own, as a shell would start it."""
    command = [sys.executable, "-m", "repertory", *map(str, words)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def is_learning(out):
    return (out / "metrics.jsonl").exists() and any(row["updates"] for row in metrics(out))


def nodes(out):
    return json.loads((out / "nodes.json").read_text())


def survivors(out):
    """The run's processes that are still there, this one aside."""
    alive = []
    for node in nodes(out):
        with contextlib.suppress(psutil.NoSuchProcess):
            if node["pid"] != os.getpid() and psutil.Process(node["pid"]).status() != psutil.STATUS_ZOMBIE:
                alive.append(node)
    return alive
