"""What is particular to the processes launcher, and to `--inference learner`."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading

import agents
import envs
import gymnasium
import harness
import jax
import jax.numpy as jnp
import launching
import numpy as np
import psutil
import pytest
from counting import kept
from gymnasium.vector import AutoresetMode

import repertory
from repertory.core import Agent, Policy, Queue, Report
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.data.replay.service import Table
from repertory.launch.processes.shared_memory import Channel, ReplayListener, SocketClient
from repertory.loops.learner import Learner
from repertory.store.checkpoint import StartPoint

IN_LEARNER = {"inference": "learner", "eval_episodes": 0}


@pytest.mark.parametrize("has_memfd", [True, False])
def test_messages_of_any_size_cross_a_channel_with_or_without_linuxs_memfd(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    one, other = map(Channel, socket.socketpair())
    for size in (0, 10, 3_000_000, 7):
        array = np.arange(size, dtype=np.int32)
        one.send(("name", array, array[::2]))
        name, whole, strided = other.receive()
        assert name == "name" and np.array_equal(whole, array) and np.array_equal(strided, array[::2])
        one, other = other, one
    one.close()
    with pytest.raises(ConnectionError):
        other.receive()


WRITER = """
import itertools, sys, numpy as np
from repertory.launch.processes.shared_memory import SocketClient
client = SocketClient(sys.argv[1])
for number in itertools.count():
    client.insert(np.full((4, 2**20), number % 256, np.uint8), 1.0)
"""


def test_a_writer_that_is_killed_leaves_no_torn_item_and_holds_no_lock(tmp_path_factory):
    path, table = (
        str(tmp_path_factory.mktemp("s") / "s"),
        Table(item_bytes=2**20, size=8, min_diff=-1e9, max_diff=1e9),
    )
    server = MemoryServer(table, 0)
    ReplayListener(path, server, harness.in_thread)
    for _ in range(3):
        before = server.status().inserted
        with subprocess.Popen([sys.executable, "-c", WRITER, path]) as writer:
            try:
                harness.wait_until(lambda before=before: server.status().inserted > before + 40)
            finally:
                writer.kill()
        items = SocketClient(path).sample(40).items
        assert (items == items[:, :1]).all() and len(set(items[:, 0])) > 1


def mapped_files(pid):
    return " ".join(each.path for each in psutil.Process(pid).memory_maps())


def test_actors_need_no_jax_and_nothing_is_in_dev_shm_or_left_behind(tmp_path, tmp_path_factory):
    scratch, words = tmp_path_factory.mktemp("t"), [*launching.endless(), "--inference", "learner"]
    with harness.background(*words, "--out", tmp_path, env={**os.environ, "TMPDIR": str(scratch)}) as run:
        launching.await_learning(tmp_path)
        learner, actor = (mapped_files(harness.pid(tmp_path, role)) for role in ("learner", "actor"))
        assert "jaxlib" in learner and "jaxlib" not in actor
        assert "/dev/shm" not in learner + actor and "tensorflow/" not in learner + actor
        assert list(scratch.glob("repertory-*/socket"))
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130 and not list(scratch.glob("repertory-*"))
    assert repertory.load_policy(tmp_path)([1]) == 0


@pytest.mark.parametrize(
    "launcher", ["processes", "ray", pytest.param("launchpad", marks=pytest.mark.reverb)]
)
def test_a_factory_that_cannot_be_sent_is_refused_before_anything_starts(launcher, tmp_path):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to other processes"):
        repertory.train("dqn", lambda: lock and envs.Constant(), launcher=launcher, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_runs_at_once_share_no_socket_or_folder(tmp_path):
    words = [*launching.endless(), "--steps", 1000]
    with harness.background(*words, cwd=tmp_path) as one, harness.background(*words, cwd=tmp_path) as two:
        assert (one.wait(120), two.wait(120)) == (0, 0)
    assert [1000 <= harness.result(out)["env_steps"] <= 1032 for out in tmp_path.glob("runs/*")] == [True] * 2


@pytest.mark.slow
def test_in_the_learner_each_environment_has_its_own_rank_and_random_numbers(tmp_path):
    def agent(task):
        def act(params, carry, obs, context, key):
            draw = jax.random.randint(key, carry.shape, 0, 2**30)
            return obs[:, 1] % 3, carry, {"version": jnp.round(5 * context.rank).astype(int), "age": draw}

        recorder = agents.recording_agent(Queue(length=4, batch=6), room=10)(task)
        return dataclasses.replace(recorder, policy=dataclasses.replace(recorder.policy, act=act))

    repertory.train(agent, envs.Counting, steps=100, actors=2, envs_per_actor=3, out=tmp_path, **IN_LEARNER)
    windows = kept(harness.final_state(tmp_path))
    assert (windows["version"].reshape(-1, 6, 4) == np.array([0, 2, 4, 1, 3, 5])[:, None]).all()
    assert len(np.unique(windows["age"])) == windows["age"].size


@pytest.mark.slow
def test_acting_in_the_learner_honours_a_mask_and_its_run_resumes_under_another_launcher(tmp_path):
    options = {"steps": 5000, "actors": 2, "agent.n_step": 1, "inference": "learner", **harness.SMALL}
    result = harness.train_from_a_bad_start("dqn", envs.Masked, goal=3, out=tmp_path, **options)
    assert result.restarts == 0 and result.eval_return > 2.3
    assert repertory.resume(tmp_path, steps=5200, launcher="inline").env_steps >= 5200


@pytest.mark.slow
def test_after_a_learners_death_episodes_start_again_so_no_memory_is_wrong(tmp_path):
    out, agent = tmp_path / "run", tmp_path / "aged.py"
    agent.write_text(AGED)
    words = ["train", f"{agent}:make_agent", f"{agent}:Clock", "--steps", "1e8", "--checkpoint-every", 0.5]
    with harness.background(*words, *harness.flags(IN_LEARNER), "--out", out):
        harness.wait_until(lambda: harness.is_learning(out) and harness.checkpoints(out))
        for role in ("learner", "actor"):
            harness.signal_and_await_replacement(out, role, signal.SIGKILL)
    assert set(harness.series(out, "mismatch")) == {0} and max(harness.series(out, "age")) > 100


AGED = """
import gymnasium, numpy as np

class Clock(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1e6, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 0.0, False, self.t == 5000, {}

def make_agent(task):
    import jax.numpy as jnp
    from repertory.core import Agent, Policy, Queue, Report

    def update(state, batches, context, key):
        chunk = batches["rollouts"]
        mismatch = jnp.abs(chunk.extras - chunk.obs[:, :-1, 0]).max()
        return state + 1, Report({"mismatch": mismatch, "age": chunk.extras.max()})

    act = lambda params, carry, obs, context, key: (jnp.zeros(len(obs), int), carry + 1, carry)
    policy = Policy(act, reset=lambda count, key: jnp.zeros(count))
    sources = {"rollouts": Queue(length=20, batch=4)}
    init = lambda key: jnp.zeros(())
    return Agent(sources=sources, policy=policy, init=init, update=update, publish=lambda state: state)
"""


@pytest.mark.slow
def test_a_policy_that_raises_in_the_learner_ends_the_run_with_its_message(tmp_path):
    def fail(count):
        if count > 3:
            raise KeyError("the policy broke")

    def agent(task):
        def act(params, carry, obs, context, key):
            jax.debug.callback(fail, params)
            return jnp.zeros(len(obs), int), carry, jnp.full(len(obs), params)

        return dataclasses.replace(agents.ticker(task), policy=Policy(act))

    with pytest.raises(repertory.RunFailed, match=r"(?s)learner failed.*the policy broke"):
        repertory.train(agent, envs.Constant, out=tmp_path, **IN_LEARNER)
    assert not harness.survivors(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_learner_rebuilds_each_stack_from_an_actors_newest_frame(mode, tmp_path):
    def one():
        frames = envs.Random(gymnasium.spaces.Box(0, 255, (3, 3), np.uint8), gymnasium.spaces.Discrete(2))
        limited = gymnasium.wrappers.TimeLimit(frames, int(np.random.randint(2, 8)))
        return gymnasium.wrappers.FrameStackObservation(limited, 4)

    def batch(num_envs):
        return gymnasium.vector.SyncVectorEnv([one] * num_envs, autoreset_mode=mode)

    def agent(task):
        def update(state, batches, context, key):
            chunk = batches["experience"]
            is_same = (chunk.extras == chunk.obs[:, :-1]).all((2, 3, 4))
            is_real = chunk.weight > 0
            return state + jnp.array([(is_real & is_same).sum(), (is_real & ~is_same).sum()]), Report()

        return Agent(
            sources={"experience": Queue(length=9, batch=4)},
            policy=Policy(lambda params, carry, obs, context, key: (jnp.zeros(len(obs), int), carry, obs)),
            init=lambda key: jnp.zeros(2, int),
            update=update,
            publish=lambda state: state,
        )

    env = batch if mode else one
    assert harness.experiment(agent, env).compiled_step(2, False, keeps_frames=True).blank_rows().obs[
        0
    ].shape == (
        0,
        2,
        3,
        3,
    )
    assert harness.experiment(agent, env).env.stacked
    repertory.train(agent, env, steps=300, actors=2, out=tmp_path, **IN_LEARNER)
    same, different = harness.final_state(tmp_path)[""]
    assert same >= 300 and different == 0


def test_parameters_leave_the_learners_device_only_when_a_node_asks_for_them(monkeypatch):
    experiment = harness.experiment(harness.TICKER, envs.Constant, launcher="processes", **IN_LEARNER)
    server, copies = MemoryServer(experiment.table, 0), []
    monkeypatch.setattr(
        "repertory.loops.learner.as_payload", lambda _, params: copies.append(params) or b"bytes"
    )
    learner = Learner(experiment, lambda row: None, StartPoint())
    learner.connect(MemoryClient(server))
    learner.step()
    assert isinstance(server.held_params().tree, jax.Array) and b'"updates": 0' in server.latest_header()
    assert (
        not copies
        and server.latest() == server.latest() == server.latest_header() + b"bytes"
        and len(copies) == 1
    )
