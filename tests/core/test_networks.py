import functools

import envs
import haiku as hk
import harness
import jax
import numpy as np
import pytest
from gymnasium import spaces

from repertory.agents import bootstrapped_dqn
from repertory.core import Context, memory, networks, q_learning
from repertory.core.deterministic import DeterministicConfig, noisy_policy

KEY = jax.random.PRNGKey(0)


@pytest.mark.parametrize(
    "core",
    [
        memory.lstm(8),
        pytest.param(
            memory.transformer(8, layers=2, heads=2, window=3), marks=[pytest.mark.slow, pytest.mark.ci]
        ),
    ],
)
def test_step_by_step_equals_the_whole_sequence_and_an_episodes_start_forgets(core):
    random = np.random.default_rng(0)
    x, first = np.float32(random.normal(size=(2, 20, 5))), np.zeros((2, 20), bool)
    first[0, [0, 6, 7, 15]] = first[1, 0] = True
    net = hk.without_apply_rng(hk.transform(core.unroll))
    apply = functools.partial(jax.jit(net.apply), jax.jit(net.init)(KEY, x, first, core.start(2)))
    whole, _ = apply(x, first, core.start(2))
    carry, parts = core.start(2), []
    for t in range(20):
        y, carry = apply(x[:, t : t + 1], first[:, t : t + 1], carry)
        parts.append(y)
    np.testing.assert_allclose(np.concatenate(parts, 1), whole, atol=1e-5)

    x[:, 5] += random.normal(size=5)
    moved = np.abs(apply(x, first, core.start(2))[0] - whole).max(axis=2) > 1e-6
    assert moved[0].tolist() == [t == 5 for t in range(20)], "the next step starts an episode"
    assert not moved[1, :5].any() and moved[1, 5:8].all(), "causal, and remembered"


@pytest.mark.parametrize(
    ("shape", "encoder", "features"),
    [
        ((84, 84, 4), "auto", 7 * 7 * 64),
        ((4, 84, 84), "auto", 7 * 7 * 64),
        ((10, 10, 4), "auto", 8 * 8 * 16),
        ((84, 84), "resnet", 11 * 11 * 32),
        ((4, 84, 84, 3), "auto", 7 * 7 * 64),
        ((7, 7, 3), "small", 5 * 5 * 16),
        ((10, 10, 4), "pooled", 2 * 2 * 32),
        ((9, 12, 4), "pooled", 2 * 2 * 32),
        ((10, 10, 4), "flat", 400),
        ((3, 3, 2), "auto", 18),
    ],
)
def test_an_images_encoder_follows_its_size(shape, encoder, features):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), extra=spaces.Discrete(3))
    net = hk.transform(lambda obs: networks.features(space, obs, encoder))
    obs = {"image": np.zeros((2, *shape), np.uint8), "extra": np.zeros(2, np.int32)}
    assert jax.eval_shape(lambda: net.apply(net.init(KEY, obs), KEY, obs)).shape == (2, features + 3)


@pytest.mark.parametrize("side", [20, 21], ids=["even quarters", "overlapping ones"])
def test_the_pooled_encoder_tells_quarters_apart_and_not_places_within_one(side):
    space, images = spaces.Box(0, 1, (side, side, 1)), np.zeros((3, side, side, 1), np.float32)
    images[0, 4, 4] = images[1, 5, 6] = images[2, 4, 15] = 1
    net = hk.transform(lambda obs: networks.features(space, obs, "pooled"))
    first, moved, across = net.apply(net.init(KEY, images), KEY, images).reshape(3, 2, 2, -1)
    assert first[0, 0].any() and not first[1].any()
    np.testing.assert_allclose(moved, first, atol=1e-6)
    np.testing.assert_allclose(across, first[:, ::-1], atol=1e-6)


@pytest.mark.parametrize("full", [False, True])
def test_gaussian_heads_give_the_density_of_the_whole_action(full):
    net = hk.transform(lambda x: networks.action_distribution(spaces.Box(-1, 1, (2,)), x, np.log(2), full))
    x = np.zeros((1, 1), np.float32)
    params = net.init(KEY, x)
    params["linear"]["b"] += 1
    assert net.apply(params, KEY, x).log_prob(np.float32([[3, 3]])) == pytest.approx(2 * -2.112, abs=1e-3)
    if full:
        params["~"]["mixing"] += 0.5
        covariance, gap = np.array([[4.0, 2], [2, 5]]), np.array([2.0, 2])
        expected = -(2 * np.log(2 * np.pi) + np.log(16) + gap @ np.linalg.solve(covariance, gap)) / 2
        assert net.apply(params, KEY, x).log_prob(np.float32([[3, 3]])) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_dropout_and_batch_norm_work_in_each_member_of_an_ensemble(tmp_path):
    def network(obs, training):
        x = hk.BatchNorm(True, True, 0.9)(hk.Linear(32)(jax.nn.one_hot(obs, 6)), training)
        return hk.Linear(2)(jax.nn.relu(hk.dropout(hk.next_rng_key(), 0.1 * training, x)))

    agent = functools.partial(bootstrapped_dqn.make_agent, network=network)
    result = harness.train_from_a_bad_start(agent, envs.Delayed, steps=4000, launcher="inline", out=tmp_path)
    assert result.eval_return == 1


def test_each_env_can_have_an_epsilon_of_its_own():
    rank, q = np.repeat([0.0, 1 / 7, 1.0], 20_000), np.tile([0.0, 1.0], (60_000, 1))
    config = q_learning.EpsilonConfig(epsilon_per_env=True)
    worse = 1 - q_learning.epsilon_greedy(config, q, Context(rank=rank), KEY).reshape(3, -1).mean(1)
    assert np.asarray(2 * worse) == pytest.approx([0.4, 0.16, 0.00066], abs=0.015)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_exploration_noise_has_the_deviation_and_correlation_asked_for(correlation):
    config = DeterministicConfig(noise=0.1, noise_correlation=correlation, warmup=0)
    policy = noisy_policy(config, 1, lambda params, obs, key: np.zeros((20_000, 1)))
    keys = jax.random.split(KEY, 3)
    one, carry, _ = policy.act(None, policy.reset(20_000, keys[0]), None, Context(), keys[1])
    two, _, _ = policy.act(None, carry, None, Context(), keys[2])
    assert (one.std(), two.std()) == pytest.approx((0.1, 0.1), rel=0.03)
    assert np.corrcoef(one[:, 0], two[:, 0])[0, 1] == pytest.approx(correlation, abs=0.03)
