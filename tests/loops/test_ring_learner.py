"""What is particular to `--replay-on device`. `test_data_path.py` checks what its agent gets."""

import collections
import dataclasses

import agents
import envs
import gymnasium
import harness
import jax
import jax.numpy as jnp
import launching
import numpy as np
import pytest
from counting import assert_unaltered, kept

import repertory
from repertory.core import Priority, Replay
from repertory.data.replay import saved_replay
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.loops import ring_learner
from repertory.loops.actor import Actor
from repertory.loops.ring_learner import RingLearner
from repertory.runtime.nodes import Node
from repertory.runtime.xla import BackgroundCompile
from repertory.store.checkpoint import StartPoint

ON_DEVICE = {"launcher": "inline", "replay_on": "device", "eval_episodes": 0}


def connected(experiment):
    server, learner = (
        MemoryServer(experiment.service_table(0), 0),
        RingLearner(experiment, lambda row: None, StartPoint()),
    )
    actor = Actor(experiment.actor_setup, Node("actor"))
    for each in learner, actor:
        each.connect(MemoryClient(server))
    assert learner.step() and learner.started
    return actor, learner


@pytest.mark.oldest
@pytest.mark.usefixtures("accelerator_form")
@pytest.mark.parametrize("pack", [1, 16])
def test_a_thousand_updates_take_few_calls_and_transfers_and_none_by_accident(pack, monkeypatch):
    source = Replay(batch=8, warmup=0, ratio=0.5, pack=pack, priority=Priority())
    agent = agents.recording_agent(source, 1, lambda chunk: chunk.reward)
    actor, learner = connected(harness.experiment(agent, envs.Counting, **ON_DEVICE))
    counts = collections.Counter()

    def count(owner, name, kind, each):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda first, *rest: counts.update({kind: each(first)}) or original(first, *rest)
        )

    def arrays(tree):
        return len(jax.tree.leaves(tree))

    count(jax, "device_put", "transfers", arrays)
    count(jax, "device_get", "transfers", arrays)
    count(BackgroundCompile, "ready", "calls", lambda compiled: 1)
    before = None
    while learner.run_metrics.updates < 1500:
        actor.step()
        with jax.transfer_guard("disallow"), jax.no_tracing(before is not None):
            while learner.step():
                pass
        if before is None and learner.run_metrics.updates >= 300:  # The calls have reached their length.
            before, _ = learner.run_metrics.updates, counts.clear()
    thousands = (learner.run_metrics.updates - before) / 1000
    assert 10 < counts["calls"] / thousands <= 100 and 10 < counts["transfers"] / thousands <= 100, counts


def test_the_clock_cuts_a_burst_into_calls_and_changes_no_result(tmp_path, monkeypatch):
    source = Replay(batch=8, warmup=20, ratio=0.7, pack=2, capacity=100, priority=Priority())
    recorder, calls = agents.recording_agent(source, 300, lambda chunk: chunk.reward), collections.Counter()

    def agent(task):
        def update(state, batches, context, key):
            noted = batches["experience"]._replace(
                weight=jnp.full((8, 1), context.steps + jax.random.uniform(key))
            )
            return own.update(state, {"experience": noted}, context, key)

        return dataclasses.replace(own := recorder(task), update=update)

    dispatch = RingLearner._dispatch
    for seconds in 0, 1000:
        monkeypatch.setattr(ring_learner, "_CALL_SECONDS", seconds)
        monkeypatch.setattr(
            RingLearner, "_dispatch", lambda *given, name=seconds: calls.update([name]) or dispatch(*given)
        )
        result = repertory.train(agent, envs.Counting, steps=400, out=tmp_path / str(seconds), **ON_DEVICE)
    assert calls[0] == result.updates / 2 > 10 * calls[1000]
    short, long = (harness.final_state(tmp_path / name) for name in ("0", "1000"))
    jax.tree.map(np.testing.assert_array_equal, short, long)
    # A schedule's step count moves on with every pack, however many a call has.
    steps = long["['weight']"][: result.updates : 2, 0, 0]
    np.testing.assert_allclose(steps, 20.5 + np.arange(len(steps)) * 2 / 0.7, atol=0.501)


def _saved(out):
    folder = harness.checkpoints(out)[-1] / "replay"
    return np.load(folder / saved_replay.ITEMS), np.load(folder / saved_replay.PRIORITIES)


def test_either_kind_of_replay_goes_on_from_the_others_checkpoint(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(saved_replay, "_BLOCK_BYTES", 5000)  # A save then takes several reads.
    source = Replay(length=3, pack=4, batch=8, warmup=200, ratio=0.25, capacity=2000, priority=Priority())
    agent = agents.recording_agent(source, 400, lambda chunk: 1.0 + chunk.obs[:, 0, 1] % 5)
    results = [repertory.train(agent, envs.Counting, steps=400, out=tmp_path, **ON_DEVICE)]
    experiment = harness.experiment(agent, envs.Counting)
    for steps, place in (800, "host"), (1200, "device"):
        items, priorities = _saved(tmp_path)
        results.append(repertory.resume(tmp_path, agent, steps=steps, replay_on=place))
        later, later_priorities = _saved(tmp_path)
        chunks = (experiment.items.chunk(each) for each in (items, later[: len(items)]))
        jax.tree.map(np.testing.assert_array_equal, *chunks)
        assert len(later) > len(items) + 90 and len(set(priorities)) > 2
        assert np.isclose(priorities, later_priorities[: len(items)], rtol=1e-5).mean() > 0.3
    assert "refilled" not in capsys.readouterr().err
    assert results[0].updates < results[1].updates < results[2].updates == pytest.approx(250, abs=20)
    assert_unaltered(kept(harness.final_state(tmp_path)))


def test_a_frame_is_stored_once_on_the_device():
    def stacked():
        frames = envs.Random(gymnasium.spaces.Box(0, 255, (20, 20), np.uint8), gymnasium.spaces.Discrete(2))
        return gymnasium.wrappers.FrameStackObservation(frames, 4)

    _, learner = connected(harness.experiment(harness.TICKER, stacked, **ON_DEVICE, **{"agent.pack": 16}))
    assert learner._items.obs.shape == (2000 // 16, 16 + 4, 20, 20)


def test_an_error_of_nan_stops_the_run_before_any_checkpoint_has_it(tmp_path):
    source = Replay(batch=8, warmup=20, priority=Priority())
    agent = agents.recording_agent(source, 1, lambda chunk: chunk.reward * jnp.nan)
    with pytest.raises(repertory.RunFailed, match="NaN or infinity in the Report's error"):
        repertory.train(agent, envs.Counting, out=tmp_path, checkpoint_every=1e-6, **ON_DEVICE)
    assert all(
        np.isfinite(np.load(each)).all() for each in tmp_path.glob("checkpoints/*/replay/priorities.npy")
    )


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["inline", "processes"])
def test_with_no_replay_ratio_it_learns_from_the_warm_up_to_the_budget(launcher, tmp_path):
    agent = agents.recording_agent(Replay(length=3, batch=4, warmup=100, ratio=None, pack=2), 200)
    result = repertory.train(
        agent, envs.Counting, steps=5000, out=tmp_path, **{**ON_DEVICE, "launcher": launcher}
    )
    assert result.updates > 50 and 5000 <= result.env_steps < 5100
    assert_unaltered(kept({**harness.final_state(tmp_path), "['count']": min(200, result.updates)}))


def test_a_stop_saves_the_items_that_still_wait_for_the_device(tmp_path):
    actor, learner = connected(harness.experiment(agents.ticker, envs.Constant, **ON_DEVICE))
    actor.step()
    learner.finish()
    learner.replay_writer()(tmp_path / "replay")
    assert saved_replay.count(tmp_path / "replay") == learner.run_metrics.items > 0


_ON_TWO_DEVICES = """
import sys, numpy as np, harness, repertory
from pathlib import Path

options = {"dataset": str(harness.FIXTURES / "dataset-1.npz"), "agent.warmup": 200, "agent.optimiser": "sgd"}
options |= {"launcher": "inline", "eval_episodes": 0, **harness.SMALL}
for count in 1, 2:
    out = Path(sys.argv[1], str(count))
    repertory.train("dqn+gail", "CartPole-v1", steps=300, devices=count, out=out, **options)
    print(repertory.resume(out, steps=400).updates)
one, two = (harness.final_state(Path(sys.argv[1], name)) for name in "12")
for name, array in one.items():
    np.testing.assert_allclose(two[name], array, atol=2e-3, rtol=2e-3, err_msg=name)
"""


@pytest.mark.slow
def test_two_devices_learn_from_replay_and_a_dataset_what_one_does(accelerator_form, tmp_path):
    done = harness.python("-c", _ON_TWO_DEVICES, tmp_path, env=launching.environment(JAX_NUM_CPU_DEVICES=2))
    assert done.returncode == 0 and done.stderr.count("replay on the device") == 4, done.stderr
    assert min(map(int, done.stdout.split())) > 50
