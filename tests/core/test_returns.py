import envs
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repertory.core import Chunk, gae, n_step, vtrace
from repertory.core.normalise import Moments
from repertory.core.returns import n_step_returns, two_hot


@pytest.fixture(autouse=True)
def in_both_forms(either_form):
    """A jitted function would otherwise keep the form in which it was first traced."""
    for function in n_step, gae, vtrace:
        jax.jit(function).clear_cache()


def windows(lengths, size, count=24):
    """Every window of `size` steps over Counting's rows. An observation is its row's number."""
    first, terminal, reward = map(np.array, zip(*envs.counting_rows(lengths, count + size + 1), strict=True))
    rows = np.arange(count)[:, None] + np.arange(size + 1)
    steps = rows[:, :-1]
    weight = 1.0 - first[rows[:, 1:]]
    return Chunk(rows, first[rows], steps, reward[steps].astype(np.float32), terminal[steps], (), weight, ())


episode_lengths = st.lists(st.integers(1, 6), min_size=1, max_size=4)


@given(episode_lengths, st.integers(1, 4))
def test_n_step_matches_a_plain_loop_and_never_crosses_an_episodes_end(lengths, n):
    chunk = windows(lengths, n)
    folded = jax.jit(n_step)(chunk, 0.5)
    for row in np.flatnonzero(chunk.weight[:, 0]):
        total, discount, taken = 0.0, 1.0, 0
        while taken < n and chunk.weight[row, taken]:
            total += discount * chunk.reward[row, taken]
            discount *= 0 if chunk.terminal[row, taken] else 0.5
            taken += 1
        assert (folded.reward[row], folded.discount[row], folded.next_obs[row]) == (
            total,
            discount,
            row + taken,
        )


@given(episode_lengths, st.integers(1, 4))
def test_a_shorter_n_gives_what_shorter_windows_do_also_when_it_is_traced(lengths, n):
    expected = n_step(windows(lengths, n), 0.5)
    for found in n_step(windows(lengths, 4), 0.5, n), jax.jit(n_step)(windows(lengths, 4), 0.5, n + 0.2):
        jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_an_n_beyond_the_window_is_refused():
    with pytest.raises(ValueError, match="from 1 to the window's 3, not 5"):
        n_step(windows([2], 3), 0.5, 5)


def test_n_step_by_hand():
    # Rows 0-2 are an episode that terminates, and rows 3-5 one that meets its time limit.
    folded = n_step(windows([2], 3), 0.5)
    assert (folded.reward[0], folded.discount[0]) == (1 + 0.5 * 2, 0)
    assert (folded.reward[3], folded.discount[3], folded.next_obs[3]) == (4 + 0.5 * 5, 0.25, 5)


@given(episode_lengths, st.sampled_from([0.0, 0.7, 1.0]))
def test_gae_matches_a_plain_loop(lengths, lambda_):
    chunk = windows(lengths, 6)
    values = np.sin(chunk.obs).astype(np.float32) * 5
    expected = np.zeros((len(values), 7))
    for t in reversed(range(6)):
        delta = chunk.reward[:, t] + 0.9 * ~chunk.terminal[:, t] * values[:, t + 1] - values[:, t]
        expected[:, t] = chunk.weight[:, t] * (delta + 0.9 * lambda_ * expected[:, t + 1])
    np.testing.assert_allclose(jax.jit(gae)(chunk, values, 0.9, lambda_), expected[:, :6], atol=1e-4)


def test_no_gradient_flows_through_advantages():
    chunk = windows([3], 4)
    assert not jax.grad(lambda values: gae(chunk, values, 0.9, 0.9).sum())(np.ones((24, 5), np.float32)).any()


def test_running_moments_equal_those_of_all_the_real_values():
    random = np.random.default_rng(0)
    values, real = random.normal(100, 3, (3, 4, 5, 2)) * [1, -2], random.random((3, 4, 5)) < 0.7
    moments = Moments.start((2,))
    for part, mask in zip(values, real, strict=True):
        moments = moments.add(part, mask)
    assert np.asarray(moments.mean) == pytest.approx(values[real].mean(0), rel=1e-5)
    assert np.asarray(moments.variance) == pytest.approx(values[real].var(0), rel=1e-4)


@given(episode_lengths)
def test_on_policy_vtrace_targets_are_lambda_returns(lengths):
    chunk = windows(lengths, 6)
    values = np.sin(chunk.obs).astype(np.float32) * 5
    targets, _ = jax.jit(vtrace)(chunk, values, np.zeros((24, 6), np.float32), 0.9, 0.7)
    np.testing.assert_allclose(targets, jax.jit(gae)(chunk, values, 0.9, 0.7) + values[:, :-1], atol=1e-4)


@given(episode_lengths)
def test_n_step_returns_over_a_sequence_agree_with_each_windows_own(lengths):
    long, folded = windows(lengths, 6), jax.jit(n_step)(windows(lengths, 3), 0.5)
    returns = jax.jit(n_step_returns, static_argnums=3)(long, np.float32(long.obs), 0.5, 3)
    real = long.weight[:, 0] > 0
    np.testing.assert_allclose(returns[real, 0], (folded.reward + folded.discount * folded.next_obs)[real])


@given(st.lists(st.floats(-8, 8, width=32), min_size=4, max_size=4))
def test_two_hot_splits_each_value_between_its_neighbours(values):
    atoms, chances = np.linspace(-5, 5, 11, dtype=np.float32), np.float32([0.1, 0.2, 0.3, 0.4])
    nearness = np.maximum(0, 1 - np.abs(np.clip(values, -5, 5)[:, None] - atoms))
    projected = two_hot(np.float32([values]), chances[None], atoms)
    np.testing.assert_allclose(projected[0], chances @ nearness, atol=1e-5)
