"""From an environment's step to the learner's batch, and back as a priority."""

import functools
import threading

import agents
import envs
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from counting import assert_unaltered, kept, rows_by_env, steps_in_diaries
from hypothesis import given, settings
from hypothesis import strategies as st

import repertory
from repertory.core import Priority, Queue, Replay
from repertory.core.errors import UsageError
from repertory.data.plan import Plan
from repertory.data.replay.in_memory import MemoryClient, MemoryServer
from repertory.data.replay.service import Status
from repertory.loops import fused_update
from repertory.loops.actor import Rollout
from repertory.loops.learner import Learner
from repertory.runtime import trees
from repertory.runtime.nodes import Node
from repertory.store.checkpoint import StartPoint

INLINE = {"launcher": "inline"}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
REVERB = [pytest.mark.slow, pytest.mark.reverb]
memory_first = pytest.mark.parametrize(
    "service", ["memory", slow("socket"), pytest.param("reverb", marks=REVERB)], indirect=True
)


@pytest.mark.parametrize(
    ("where", "max_lag"),
    [
        (INLINE, 0),
        (INLINE, 2),
        slow({"launcher": "processes"}, 2),
        slow({"launcher": "processes", "inference": "learner"}, 0),
    ],
)
def test_a_queue_delivers_every_step_once_and_unaltered(where, max_lag, tmp_path):
    agent, out = agents.recording_agent(Queue(length=3, batch=4, max_lag=max_lag), room=400), tmp_path / "run"
    options = {"actors": 2, "envs_per_actor": 2, "eval_episodes": 0, "env_kwargs": {"diary": str(tmp_path)}}
    result = repertory.train(agent, envs.Counting, steps=2000, out=out, **where, **options)
    windows = kept(harness.final_state(out))
    assert_unaltered(windows)
    by_env = rows_by_env(windows, slice(None, -1))
    assert len(by_env) == 4 and all(rows == list(range(len(rows))) for rows in by_env.values())

    stepped = steps_in_diaries(tmp_path)
    assert result.env_steps == harness.last(out, "env_steps") == stepped
    assert 2000 <= stepped <= 2000 + 2 * 2 * 3
    unfinished = stepped - windows["weight"].sum()
    assert unfinished == 0 if max_lag == 0 else unfinished <= 2 * 4 * 3
    if max_lag == 0:
        np.testing.assert_array_equal(windows["version"][:, 0], np.arange(len(windows["obs"])) // 4)
        assert (windows["obs"][:, 0, 0].reshape(-1, 4) == windows["obs"][:4, 0, 0]).all(), "ordered by slot"


@pytest.mark.parametrize(
    "where",
    [
        INLINE,
        {**INLINE, "replay_on": "device"},
        slow({"inference": "learner", "replay_on": "device"}),
        pytest.param({"launcher": "launchpad"}, marks=REVERB),
    ],
)
def test_replay_delivers_unaltered_windows_at_the_ratio_with_fresh_parameters(where, tmp_path):
    source = Replay(length=3, batch=16, warmup=100, ratio=0.5, pack=4, capacity=200)
    options = {"actors": 2, "envs_per_actor": 2, "eval_episodes": 0, "env_kwargs": {"diary": str(tmp_path)}}
    out = tmp_path / "run"
    result = repertory.train(
        agents.recording_agent(source, 1500), envs.Counting, steps=3000, out=out, **where, **options
    )
    windows = kept(harness.final_state(out))
    assert_unaltered(windows)
    stepped = steps_in_diaries(tmp_path)
    assert result.env_steps == stepped and 3000 <= stepped <= 3000 + (
        128 if "replay_on" in where else 2 * 2 * 4
    )
    assert result.updates == pytest.approx(0.5 * (3000 - 100), abs=8)
    seeds = windows["obs"][:, 0, 0]
    assert len(set(seeds)) == 4
    assert all(windows["version"][seeds == seed].max() > 0.8 * result.updates for seed in set(seeds))


@pytest.mark.parametrize(("pack", "stride"), [(1, 1), (4, 1), (3, 2)])
def test_every_row_starts_exactly_one_stored_window(service, pack, stride):
    source = Replay(length=3, batch=1, warmup=0, ratio=None, pack=pack, stride=stride)
    experiment = harness.experiment(agents.recording_agent(source, 1), envs.Counting, envs_per_actor=2)
    client, rollout = service(experiment.table)(), Rollout(experiment.actor_setup, Node("actor"))
    for _ in range(15):
        client.insert(rollout.gather(jnp.int32(0), 0), 1.0)
    assert client.flush(10) and client.status().inserted == 30
    sample = client.sample(2000)
    items = experiment.items.chunk(sample.items[np.unique(sample.keys, return_index=True)[1]])
    chunks = [experiment.items.window(items, np.full(30, k), np.ones(30)) for k in range(pack)]
    chunk = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
    windows = {**chunk._asdict(), **chunk.extras}
    assert_unaltered(windows)
    assert list(rows_by_env(windows, 0).values()) == [list(range(0, 15 * pack * stride, stride))] * 2


@pytest.mark.parametrize("replay_on", ["host", "device"])
def test_errors_become_priorities_that_change_what_the_learner_sees(service, replay_on):
    def error(chunk):  # Large for one row in ten, and huge where the step is not real.
        return jnp.where(chunk.weight[:, 0] == 0, 1e6, jnp.where(chunk.obs[:, 0, 1] % 10 == 0, 1.0, 0.01))

    priority = Priority(exponent=1.0, importance=1.0)
    source = Replay(batch=32, warmup=200, ratio=1.0, pack=1, priority=priority)
    experiment = harness.experiment(
        agents.recording_agent(source, 200, error),
        envs.Counting,
        steps=400,
        envs_per_actor=2,
        replay_on=replay_on,
    )
    windows = kept(harness.run_loops(experiment, service)[1].state)
    rows, weight = windows["obs"][-3200:, 0, 1], windows["weight"][-3200:, 0]
    assert np.mean(rows % 10 == 0) > 0.5
    assert np.mean(weight == 0) < 0.15, "a quarter of all rows have weight zero"
    assert np.median(weight[rows % 10 == 0]) == pytest.approx(0.01, rel=0.05) and weight.max() == 1


@pytest.mark.slow
@pytest.mark.ci
def test_k_fused_updates_equal_k_single_ones():
    config = {"agent.pack": 4, "agent.batch": 8, "agent.target_every": 3, **harness.SMALL}
    experiment = harness.experiment("dqn", "CartPole-v1", **config)
    agent = experiment.agent
    state = start = trees.without_weak_types(jax.jit(agent.init)(jax.random.PRNGKey(0)))
    items, random = (
        Rollout(experiment.actor_setup, Node("actor")).gather(agent.publish(state), 0),
        np.random.default_rng(0),
    )
    fetch = fused_update.Fetch(4, 10, items, random.random(8))
    inputs = fused_update.make_inputs(
        experiment, fetch, {}, fused_update.make_context(experiment, 10, 0, 0), random
    )
    fused_state, outputs = jax.jit(functools.partial(fused_update.updates, experiment))(start, inputs)

    errors, packed = [], inputs.items
    for k, key in enumerate(jax.random.split(inputs.key, 4)):
        rows = ((k + inputs.offsets) % 4)[:, None] + np.arange(4)
        wide, narrow = (np.arange(8)[:, None], rows), (np.arange(8)[:, None], rows[:, :-1])
        weight = ~packed.first[wide][:, 1:] * inputs.importance[:, None]
        steps = packed.action[narrow], packed.reward[narrow], packed.terminal[narrow]
        chunk = type(packed)(packed.obs[wide], packed.first[wide], *steps, (), weight, ())
        state, report = jax.jit(agent.update)(state, {"experience": chunk}, inputs.context, key)
        errors.append(np.abs(report.error))
    for ours, theirs in zip(jax.tree.leaves(fused_state), jax.tree.leaves(state), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert state.count == 4
    np.testing.assert_allclose(outputs.errors, 0.9 * np.max(errors, 0) + 0.1 * np.mean(errors, 0), rtol=1e-4)


replays = st.builds(
    Replay,
    length=st.integers(1, 4),
    batch=st.integers(1, 300),
    capacity=st.integers(1, 2000),
    warmup=st.integers(0, 400),
    ratio=st.none() | st.sampled_from([1e-3, 0.1, 1 / 3, 1.0, 7.0]),
    pack=st.integers(1, 40),
)
queues = st.builds(Queue, length=st.integers(1, 9), batch=st.integers(1, 9), max_lag=st.integers(0, 2))


@settings(max_examples=300)
@given(replays | queues, st.integers(1, 9), st.integers(1, 9), st.randoms(use_true_random=False))
def test_the_limiter_never_holds_up_both_sides(source, actors, envs_per_actor, random):
    try:
        plan = Plan(source=source, steps=10**6, actors=actors, envs_per_actor=envs_per_actor)
    except UsageError:
        assert source.capacity < source.warmup + source.pack or source.capacity < source.pack
        return
    table, inserted, sampled, bias = plan.table(1), 0, 0, random.random()
    for turn in range(1000):
        status = Status(inserted, sampled, 0, 0)
        can_insert, can_sample = table.can_insert(status), table.can_sample(status, plan.batch)
        assert can_insert or can_sample
        if can_insert and (not can_sample or (turn * 0.618) % 1 < bias):
            inserted += 1
        else:
            sampled += plan.batch


@memory_first
@pytest.mark.parametrize(
    ("source", "actors", "envs_per_actor", "steps"),
    [
        (Replay(batch=300, warmup=0, ratio=1e-3, pack=40), 3, 1, 2000),
        (Replay(batch=1, warmup=5, ratio=7.0, pack=1, capacity=5), 2, 5, 60),
        (Replay(batch=8, warmup=50, ratio=None, pack=3), 3, 2, 500),
        (Replay(batch=8, warmup=500), 2, 2, 1),
        (Queue(length=2, batch=2), 5, 1, 100),
        (Queue(length=5, batch=6), 2, 3, 30),
        (Queue(length=4, batch=1, max_lag=1), 3, 4, 300),
    ],
)
def test_awkward_mixes_finish_within_one_round_of_the_budget(service, source, actors, envs_per_actor, steps):
    options = {"actors": actors, "envs_per_actor": envs_per_actor, "steps": steps}
    experiment = harness.experiment(agents.recording_agent(source, 1), envs.Counting, **options)
    workers, learner, rows = harness.run_loops(experiment, service)
    stepped = sum(actor.env_steps for actor in workers)
    assert steps <= stepped == rows[-1]["env_steps"] <= steps + actors * envs_per_actor * experiment.plan.span
    assert (learner.run_metrics.updates > 0) == (steps > getattr(source, "warmup", 0))


def test_on_an_accelerator_the_learner_takes_in_new_items_while_a_call_runs(accelerator_form, monkeypatch):
    monkeypatch.setattr(Learner, "_donates", False)
    experiment = harness.experiment(
        agents.ticker, envs.Constant, **{"agent.source": "queue", "envs_per_actor": 2}
    )
    server, rollout = MemoryServer(experiment.table, 0), Rollout(experiment.actor_setup, Node("actor"))
    learner, writer = Learner(experiment, lambda row: None, StartPoint()), MemoryClient(server)
    learner.connect(MemoryClient(server))
    for _ in range(2):
        writer.insert(rollout.gather(jnp.int32(0), 0), 1.0)
        learner.step()
    assert server.status().sampled == 4
    monkeypatch.setattr(type(learner._in_flight), "is_done", lambda call: False)  # The device stays busy.
    threading.Timer(0.1, writer.insert, (rollout.gather(jnp.int32(0), 0), 1.0)).start()
    assert learner.step() and learner.run_metrics.updates == 0 and server.status().inserted == 6


@pytest.mark.parametrize(
    ("source", "actors", "envs_per_actor", "steps"),
    [
        (Replay(batch=300, warmup=0, ratio=1e-3, pack=40), 3, 1, 2000),
        (Replay(batch=1, warmup=5, ratio=7.0, pack=1, capacity=5), 2, 9, 60),
        (Replay(batch=8, warmup=500), 2, 2, 1),
    ],
)
def test_awkward_mixes_on_the_device_make_the_updates_that_they_do_on_the_host(
    source, actors, envs_per_actor, steps
):
    options, found = {"actors": actors, "envs_per_actor": envs_per_actor, "steps": steps}, []
    for place in "host", "device":
        experiment = harness.experiment(
            agents.recording_agent(source, 1), envs.Counting, replay_on=place, **options
        )
        found.append(harness.run_loops(experiment, harness.Services("memory", None).start)[1].run_metrics)
    assert found[0].updates == found[1].updates and steps <= found[1].env_steps <= 2 * found[0].env_steps


@pytest.mark.slow
def test_many_actors_share_the_work_and_all_get_fresh_parameters(tmp_path):
    source = Replay(batch=16, warmup=100, ratio=1.0, pack=4, capacity=500)
    options = {"actors": 5, "envs_per_actor": 8, "eval_episodes": 0, "out": tmp_path, **INLINE}
    result = repertory.train(agents.recording_agent(source, 4000), envs.Counting, steps=4000, **options)
    windows = kept(harness.final_state(tmp_path))
    seeds = windows["obs"][:, 0, 0]
    assert len(set(seeds)) == 40
    assert min(windows["version"][seeds == seed].max() for seed in set(seeds)) > result.updates / 2


def test_whole_episodes_arrive_padded_and_the_long_ones_are_waited_for(service):
    source = Queue(length=5, batch=2, episodes=True)
    experiment = harness.experiment(
        agents.recording_agent(source, 9), envs.Counting, steps=30, envs_per_actor=2
    )
    windows = kept(harness.run_loops(experiment, service)[1].state)
    lengths = np.repeat([1, 2, 3, 4, 5], 2)  # The last, of 7, is cut.
    np.testing.assert_array_equal(windows["weight"], np.arange(5) < lengths[:, None])
    np.testing.assert_array_equal(windows["terminal"].sum(1), np.repeat([1, 0, 1, 0, 0], 2))
    np.testing.assert_array_equal(windows["reward"], windows["obs"][:, 1:, 1] * windows["weight"])
    assert windows["first"][:, 0].all() and not windows["carry"].any()
