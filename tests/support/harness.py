"""Ways to run the real loops in a test."""

import contextlib
import copy
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import repertory
from repertory.acting import policy_step
from repertory.acting.actor_setup import envs_to_play
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.envs import evaluation
from repertory.envs.batch import FIRST, EnvBatch
from repertory.envs.maker import EnvMaker
from repertory.envs.spec import EnvSpec
from repertory.launch.processes.shared_memory import ReplayListener, SocketClient
from repertory.loops.actor import Actor
from repertory.loops.learner import Learner
from repertory.loops.ring_learner import RingLearner
from repertory.runtime import cleanup, file_io, seeds
from repertory.runtime.nodes import Node
from repertory.settings import settings_file
from repertory.store import checkpoint
from repertory.workflows import preflight, training

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
FIXTURES = ROOT / "tests/fixtures"
TICKER = f"{SUPPORT / 'agents.py'}:ticker"
SMALL = {"agent.hidden": [16]}
# The agents that learn only from a dataset, and the others that take only Box actions.
OFFLINE, CONTINUOUS = ("bc", "iql", "td3-bc"), ("ddpg", "flash-sac", "mpo", "sac", "td3")
QUICK_FLASH_SAC = {
    "critic_width": 16,
    "actor_width": 16,
    "blocks": 1,
    "batch": 64,
    "warmup": 500,
    "learning_rate": 3e-3,
}


def in_thread(function):
    threading.Thread(target=function, daemon=True).start()


def flags(settings):
    """Run settings as the words of a command."""
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]


class Services:
    def __init__(self, kind, folder):
        self._kind, self._folder, self._stack = kind, folder, contextlib.ExitStack()
        self.close = self._stack.close

    def start(self, table):
        if self._kind == "memory":
            server = MemoryServer(table, seed=0)
            return lambda: MemoryClient(server)
        if self._kind == "socket":
            path = os.path.join(self._stack.enter_context(tempfile.TemporaryDirectory()), "socket")
            ReplayListener(path, MemoryServer(table, seed=0), in_thread)
            return lambda: self._stack.enter_context(contextlib.closing(SocketClient(path)))
        from repertory.data.replay import reverb_extension, reverb_service

        folder = self._stack.enter_context(cleanup.private_folder())
        self._stack.callback(reverb_service.serve(table, folder, tempfile.mkdtemp(dir=self._folder)).stop)
        return lambda: self._stack.enter_context(
            contextlib.closing(reverb_service.ReverbClient(reverb_extension.path_in(folder)))
        )


def prepare(agent, env, /, say=lambda notice: None, **settings):
    layers = [({"launcher": "inline", **settings}, "")]
    return preflight.prepare(agent, env, Path("unused"), layers, say)


def experiment(agent, env, /, **settings):
    return prepare(agent, env, **settings).experiment


def train_from_a_bad_start(agent, env, goal=1, **options):
    """`repertory.train`, with the first seed whose untrained greedy policy earns a return far from `goal`.

    On a task with two observations and two actions, one untrained network in four is right by luck.
    """
    flags, arrays = training.split_dataset({**options, "launcher": "inline", "inference": None})
    out, config, _ = flags.pop("out"), flags.pop("config", None), flags.pop("callback", None)
    layers = [settings_file.as_layer(config), (flags, "")]
    built = preflight.prepare(agent, env, out, layers, lambda notice: None, arrays).experiment
    seed = next(
        (seed for seed, earned in enumerate(_untrained_returns(built)) if abs(earned - goal) > 0.25), None
    )
    assert seed is not None, "every untrained policy reaches the goal"
    return repertory.train(agent, env, seed=seed, **options)


def _untrained_returns(experiment, count=20):
    """For seeds 0 to 9, the mean return of the parameters that the learner starts from."""
    agent, context = experiment.agent, policy_step.trained_context(greedy=True)

    @jax.jit
    def step(key, carry, obs, first):
        acted = policy_step.step(
            agent.policy, agent.publish(agent.init(key)), carry, obs, first, context, key
        )
        return acted.action, acted.carry

    def act(key, memory, envs):
        action, memory[0] = step(key, memory[0], envs.observation, envs.row.step_type == FIRST)
        return np.asarray(action)

    carry = jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape[1:]), leaf.dtype), experiment.carry_shapes)
    for seed in range(10):
        policy = functools.partial(act, seeds.random_key(seed, "init"), [carry])
        with contextlib.closing(
            envs_to_play(experiment.env, experiment.seed, Node("evaluator"), count)
        ) as envs:
            played = evaluation.play(envs, policy, 200, evaluation.Cap.of(None, envs.time_limit))
            yield np.mean([each.episode_return for each in played])


def spec_of(source, **kwargs):
    """The EnvSpec of a factory or a registration, with no trial."""
    with contextlib.closing((make_env := EnvMaker(source, kwargs))(0)) as env:
        return EnvSpec(make_env, env.observation_space, env.action_space)


def batch_of(factory, count=1, **kwargs):
    return EnvBatch(spec_of(factory, **kwargs), range(count))


def rows_of(batch, steps):
    """A copy of a batch's row after a restart, and after each of some steps with the action 0."""
    batch.restart()
    rows = [copy.deepcopy(batch.row)]
    for _ in range(steps):
        batch.step(np.zeros((len(batch), *batch.actions.seen.shape), batch.actions.seen.dtype))
        rows.append(copy.deepcopy(batch.row))
    return rows


def run_loops(experiment, service):
    """Steps actors and a learner in turn to the end, on either service. Returns them and the logged rows."""
    connect, rows = service(experiment.service_table(0)), []
    actors = [
        Actor(experiment.actor_setup, Node("actor", number)) for number in range(experiment.plan.actors)
    ]
    learner = (RingLearner if experiment.replay_on == "device" else Learner)(
        experiment, rows.append, checkpoint.StartPoint()
    )
    for worker in (*actors, learner):
        worker.connect(connect())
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


def series(out, name):
    """Every logged value of a metric. A metric that was never logged is a failure."""
    values = [row[name] for row in metrics(out) if name in row]
    assert values, f"{name} was never logged"
    return values


def last(out, name):
    return series(out, name)[-1]


def checkpoints(out):
    return checkpoint.folders(out / "checkpoints")


def manifest(out):
    """What the newest checkpoint says of itself."""
    return json.loads((checkpoints(out)[-1] / "manifest.json").read_text())


def steps_done(out):
    """The steps of a run that was killed. Either its checkpoint or its metrics may be the later one."""
    return max([manifest(out)["env_steps"], *series(out, "env_steps")])


def result(out):
    return json.loads((out / "result.json").read_text())


def trained_digest(out):
    """The `params_sha256` of a run that trained to its end. Runs that fail all have the same one, None."""
    found = result(out)
    assert found["status"] == "finished" and found["updates"] > 0 and found["params_sha256"], found
    return found["params_sha256"]


def assert_never_backwards(out):
    for name in ("env_steps", "updates", "seconds"):
        values = [row[name] for row in metrics(out)]
        assert values and values == sorted(values), name


def final_state(out):
    return file_io.read_arrays(checkpoints(out)[-1] / "state.safetensors")


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


@contextlib.contextmanager
def background(*words, inside=(), **options):
    """`repertory WORDS` in a session of its own, as a shell would start it."""
    command = [*inside, sys.executable, "-m", "repertory", *map(str, words)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options)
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


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def signal_and_await_replacement(out, role, number, grace=0):
    """Signals a node, and waits until another has its place and the run is further on than it was.

    By then the old process must be gone, or within `grace` seconds.
    """
    old, updates = pid(out, role), last(out, "updates")
    os.kill(old, number)
    wait_until(lambda: pid(out, role) != old)
    wait_until(lambda: is_learning(out) and last(out, "updates") > updates + 20)
    wait_until(lambda: not is_alive(old), grace)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def pid(out, role, index=0):
    return next(node["pid"] for node in nodes(out) if (node["role"], node["index"]) == (role, index))


def survivors(out):
    """The run's processes that are still there, this one aside."""
    assert nodes(out), "the run lists no process"
    return [node for node in nodes(out) if node["pid"] != os.getpid() and is_alive(node["pid"])]
