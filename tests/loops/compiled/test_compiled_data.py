"""What the compiled program gives an agent, and the parts that it is built from."""

import functools

import agents
import counting
import harness
import hypothesis
import jax
import jax.numpy as jnp
import jax_envs
import numpy as np
import pytest
from hypothesis import strategies

import repertory
from repertory.core import Priority, Queue, Replay
from repertory.data.replay import saved_replay
from repertory.data.replay.on_device import DeviceReplay
from repertory.loops.progress import StepCount
from repertory.runtime import trees

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def recorded(out, source, room, steps, error=None, **settings):
    agent = agents.recording_agent(source, room, error)
    result = repertory.train(agent, jax_envs.Counting, steps=steps, eval_episodes=0, out=out, **settings)
    return result, counting.kept(harness.final_state(out))


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (Queue(length=6, batch=4), {}),
        slow(Queue(length=6, batch=4, max_lag=2), {"envs_per_actor": 2}),
        slow(Queue(length=6, batch=4), {"launcher": "inline"}, id="on the host"),
    ],
)
def test_rounds_hold_every_step_once_and_every_episode_starts_afresh(source, settings, either_form, tmp_path):
    result, windows = recorded(tmp_path, source, 40, 400, **settings)
    steps = jax_envs.assert_counted(windows)
    assert len(set(steps)) == len(steps) == result.env_steps and 400 <= result.env_steps < 400 + 24
    assert all(time == 0 or (name, time - 1) in steps for name, time in steps)
    np.testing.assert_array_equal(windows["version"][::4, 0], np.arange(result.updates))
    ended = [(name, time + 1) for name, time in steps if time + 1 == min(name % 7 + 1, 5)]
    assert harness.last(tmp_path, "episodes") == len(ended)
    # An episode that terminates at its very time limit is terminal, and one that is cut there is not.
    at_limit = windows["terminal"][windows["obs"][:, 1:, 1] == 5]
    assert at_limit.any() and not at_limit.all()


def test_logged_returns_are_those_of_the_episodes(either_form, tmp_path):
    _, windows = recorded(tmp_path, Queue(length=6, batch=4), 40, 300)
    lengths = {name: time + 1 for name, time in sorted(jax_envs.assert_counted(windows))}
    whole = {name: length for name, length in lengths.items() if length == min(name % 7 + 1, 5)}
    rows = [row for row in harness.metrics(tmp_path) if "episode_return" in row]
    counts = np.diff([0, *(row["episodes"] for row in rows)])
    for metric, expected in (
        ("episode_length", sum(whole.values())),
        ("episode_return", sum(int(name) * n + n * (n + 1) // 2 for name, n in whole.items())),
    ):
        assert counts @ [row[metric] for row in rows] == pytest.approx(expected, rel=1e-5)


def test_whole_episodes_start_at_their_first_step_and_are_padded(either_form, tmp_path):
    result, windows = recorded(tmp_path, Queue(length=4, batch=5, episodes=True), 40, 200)
    name, time = windows["obs"][:, 0, 0], windows["obs"][:, 0, 1]
    assert not time.any() and len(set(name)) == len(name)
    real = np.arange(4) < (name % 7 + 1)[:, None]
    np.testing.assert_array_equal(windows["weight"] > 0, real)
    np.testing.assert_array_equal(windows["reward"], (name[:, None] + np.arange(1, 5)) * real)
    np.testing.assert_array_equal(windows["terminal"], np.arange(4) == (name % 7)[:, None])
    assert result.env_steps == real.sum()


@pytest.mark.parametrize(("length", "stride", "pack"), [(3, 1, 4), slow(4, 2, 2)])
def test_replay_gives_unaltered_windows_at_the_replay_ratio(length, stride, pack, either_form, tmp_path):
    source = Replay(length=length, stride=stride, pack=pack, batch=16, warmup=40, ratio=0.5, capacity=160)
    result, windows = recorded(tmp_path, source, 400, 600, envs_per_actor=3)
    steps = jax_envs.assert_counted(windows)
    assert 0 <= result.updates - 0.5 * (600 - 40) < pack
    assert len(set(steps)) > 0.9 * result.env_steps
    # The last updates see only what the ring still holds.
    assert set(steps[:20]).isdisjoint(steps[-500:])


@pytest.mark.slow
@pytest.mark.ci
def test_an_item_with_a_large_error_is_drawn_more_and_weighs_less(either_form, tmp_path):
    def error(chunk):
        return jnp.where(chunk.obs[:, 0, 1] == 1, 10.0, 1.0)

    priority = Priority(exponent=1, importance=1)
    source = Replay(pack=1, batch=32, warmup=300, ratio=8, capacity=1000, priority=priority)
    _, windows = recorded(tmp_path, source, 400, 330, error)
    steps, late = jax_envs.assert_counted(windows), slice(-3000, None)
    share = np.mean([time == 1 for _, time in set(steps)])
    is_large, weight = windows["obs"][late, 0, 1] == 1, windows["weight"][late, 0]
    assert is_large[weight > 0].mean() == pytest.approx(10 * share / (1 + 9 * share), abs=0.06)
    assert np.median(weight[is_large & (weight > 0)]) == pytest.approx(0.1, rel=0.02)


@pytest.fixture(scope="module")
def prioritised():
    source = Replay(pack=1, capacity=300, warmup=0, priority=Priority(exponent=0.5))
    agent = agents.recording_agent(source, 1, lambda chunk: chunk.reward)
    experiment = harness.experiment(agent, jax_envs.Counting, steps=10_000)
    replay = DeviceReplay(experiment.table, experiment.items)
    shapes = experiment.items.shapes

    def numbered(start, count):
        items = jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), shapes)
        items.reward[:, 0] = start + np.arange(count)
        return items

    return experiment, replay, numbered


def test_the_ring_draws_in_proportion_to_priority_and_never_an_empty_place(prioritised):
    _, replay, numbered = prioritised
    errors = np.arange(1, 201, dtype=np.float32) ** 2

    @jax.jit
    def draws(is_active):
        ring = replay.insert(replay.empty(), numbered(0, 200), True)
        ring = replay.insert(ring, numbered(200, 50), False)
        ring = replay.update_priorities(ring, jnp.arange(200), jnp.asarray(errors), is_active)
        return replay.sample(ring, 50_000, jax.random.PRNGKey(0))[1].reward[:, 0]

    for is_active, weights in ((True, np.sqrt(errors / errors.max() + 1e-4)), (False, np.ones(200))):
        counts = np.bincount(np.asarray(draws(is_active), int), minlength=200)
        expected = 50_000 * weights / weights.sum()
        assert len(counts) == 200 and np.sum((counts - expected) ** 2 / expected) < 270  # Chi-squared, 0.999.


def test_a_ring_that_has_wrapped_is_saved_oldest_first_and_restored_exactly(prioritised, tmp_path):
    experiment, replay, numbered = prioritised

    @jax.jit
    def filled():
        ring = replay.insert(replay.insert(replay.empty(), numbered(0, 200), True), numbered(200, 170), True)
        return replay.update_priorities(ring, jnp.arange(300), jnp.linspace(0.1, 7, 300), True)

    ring, again = trees.to_host((filled(), jax.jit(replay.empty)()))
    replay.save(ring, tmp_path / "replay")
    blocks = list(saved_replay.blocks(tmp_path / "replay", 300, experiment.items.item_bytes))
    saved = experiment.items.chunk(np.concatenate([items for items, _ in blocks]))
    np.testing.assert_array_equal(saved.reward[:, 0], np.arange(70, 370))
    replay.restore(again, blocks, oldest=70)
    jax.tree.map(np.testing.assert_array_equal, again[:4], ring[:4])


@hypothesis.given(strategies.integers(0, 10**13), strategies.integers(0, 2**30), strategies.integers(-3, 3))
def test_steps_are_counted_exactly_beyond_32_bits(start, more, off):
    total = jax.jit(StepCount.plus)(StepCount.of(start), np.int32(more))
    assert total.exact() == start + more and total.low.dtype == np.int32
    assert np.sign(total.minus(StepCount.of(max(0, start + more + off)))) == np.sign(min(start + more, -off))
