"""BTR, and its parts in the kit. The expected values are worked out in plain Python."""

import math
from types import SimpleNamespace

import envs
import haiku as hk
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory.agents import btr, dqn
from repertory.core import Chunk, Context, Task, distributional, encoders, modes, q_learning
from repertory.core.distributional import Quantiles
from repertory.job import agent_lookup

KEY = jax.random.PRNGKey(0)
RAINBOW = harness.ROOT / "examples/rainbow.py"


def one_step(reward, action, terminal=False):
    ones = np.ones((1, 1), np.float32)
    obs, first = np.array([[0, 1]]), np.zeros((1, 2), bool)
    return Chunk(obs, first, np.array([[action]]), reward * ones, np.array([[terminal]]), (), ones, ())


def quantile_network(*values, levels=(0.2, 0.9)):
    """`values` has [quantiles, actions] for each of two observations."""
    z = jnp.float32(values)
    return SimpleNamespace(q=lambda obs: Quantiles(z[obs].mean(1), z[obs], jnp.float32([levels])))


def quantile_huber(estimates, levels, targets):
    def one(error, level):
        return abs(level - (error < 0)) * (error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5)

    pairs = zip(estimates, levels, strict=True)
    return sum(one(y - z, level) for z, level in pairs for y in targets) / len(targets)


@pytest.mark.parametrize(("action", "terminal"), [(0, False), (1, False), (1, True)])
def test_btrs_target_has_the_clipped_bonus_and_the_soft_value(action, terminal):
    net = quantile_network([[-1, 2], [1, 4]], [[9, 9], [9, 9]])
    target = quantile_network([[9, 9], [9, 9]], [[1, 0], [3, 5]])
    config = btr.Config(discount=0.5, temperature=0.5, munchausen=0.9)
    loss, report = btr.munchausen_loss(config, net, target, one_step(2.0, action, terminal), KEY)
    # Now the means are 0 and 3, so the first action's bonus is at its floor. Next they are 2 and 2.5.
    bonus = 0.9 * [-1, -0.5 * math.log(1 + math.exp(-6))][action]
    p = 1 / (1 + math.e), math.e / (1 + math.e)
    soft = [
        sum(pi * (z - 0.5 * math.log(pi)) for pi, z in zip(p, row, strict=True)) for row in ([1, 0], [3, 5])
    ]
    targets, estimates = (
        [2 + bonus + 0.5 * (not terminal) * each for each in soft],
        [[-1, 1], [2, 4]][action],
    )
    assert loss[0] == pytest.approx(quantile_huber(estimates, (0.2, 0.9), targets), rel=1e-5)
    assert report.error[0] == pytest.approx(np.mean(targets) - np.mean(estimates), rel=1e-5)


def test_dqns_quantile_loss_follows_an_implicit_heads_own_levels():
    net = quantile_network([[1, 2], [3, 2.5]], [[5, 0], [5, 0]])
    target = quantile_network([[0, 0], [0, 0]], [[1, 8], [4, 8]])
    loss, _ = dqn.quantile_loss(dqn.Config(discount=0.5, huber=1), net, target, one_step(1.0, 0), KEY)
    assert loss[0] == pytest.approx(quantile_huber([1, 3], (0.2, 0.9), [1.5, 3]))


def test_the_c51_loss_projects_the_next_distribution_onto_its_atoms():
    def network(*probabilities):
        logits = jnp.log(jnp.float32(probabilities)).swapaxes(1, 2)
        return SimpleNamespace(q=lambda obs: distributional.categorical(logits[obs], -1, 1))

    net = network([[0.2, 0.3, 0.5], [0.8, 0.1, 0.1]], [[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]])
    target = network([[0.2, 0.3, 0.5]] * 2, [[0.1, 0.1, 0.8], [0.5, 0.25, 0.25]])
    c51_loss = agent_lookup.find_agent(f"{RAINBOW}:c51_loss")
    loss, _ = c51_loss(SimpleNamespace(discount=0.5), net, target, one_step(0.25, 0), KEY)
    # The online network picks the second action, whose atoms move to -0.25, 0.25 and 0.75.
    wanted = 0.5 * 0.25, 0.5 * 0.75 + 0.25 * 0.75 + 0.25 * 0.25, 0.25 * 0.25 + 0.25 * 0.75
    assert loss[0] == pytest.approx(-np.dot(wanted, np.log([0.2, 0.3, 0.5])), rel=1e-5)
    assert net.q(np.array([0])).q[0] == pytest.approx([0.3, -0.7])


def test_a_noisy_layer_has_the_papers_variance_and_is_still_when_greedy():
    layer, x = hk.transform(lambda x: q_learning.NoisyLinear(3, sigma=0.5)(x)), np.float32([[1, 2, 0, 2]])
    params = layer.init(KEY, x)
    outputs = jax.vmap(lambda key: layer.apply(params, key, x))(jax.random.split(KEY, 20_000))[:, 0]
    with modes.setting(modes.GREEDY, True):
        still = np.asarray(layer.apply(params, None, x)[0])
    factor = math.sqrt(2 / math.pi)  # The mean of |e|, and so the variance of sign(e) sqrt|e|.
    assert outputs.mean(0) == pytest.approx(still, abs=0.02)
    assert outputs.var(0) == pytest.approx([0.25**2 * factor * (9 * factor + 1)] * 3, rel=0.06)


def test_the_policy_follows_a_distributions_own_rule_within_the_mask():
    def cautious(obs):
        values = jnp.tile(jnp.float32([[-5, 1, 2], [15, 1, 2]]), (len(obs["observation"]), 1, 1))
        return distributional.quantiles(values + hk.get_parameter("b", (), init=jnp.zeros))._replace(
            q=values.min(1)
        )

    space = spaces.Dict(action_mask=spaces.MultiBinary(3), observation=spaces.Discrete(2))
    agent = dqn.make_agent(Task(observation_space=space, action_space=spaces.Discrete(3)), network=cautious)
    obs = {"action_mask": np.array([[1, 1, 1], [1, 1, 0]]), "observation": np.zeros(2, int)}
    action, *_ = agent.policy.act(agent.publish(agent.init(KEY)), (), obs, Context(greedy=True), KEY)
    assert action.tolist() == [2, 1]


@pytest.mark.slow
def test_spectral_norm_undoes_the_scale_of_the_residual_kernels_alone():
    network = hk.transform_with_state(lambda x: encoders.resnet(x, (4,), spectral_norm=True, pool_to=6))
    x = jax.random.uniform(KEY, (2, 22, 22, 1))
    params, state = network.init(KEY, x)
    for _ in range(100):
        before, state = jax.jit(network.apply)(params, state, None, x)
    first, *residual = sorted(params)

    def plain(name):
        w = params[name]["w"]
        return {**params[name], "w": w if name == first else w / np.linalg.norm(w.reshape(-1, 4), 2)}

    unpooled = hk.transform(lambda x: encoders.resnet(x, (4,))).apply(
        {name: plain(name) for name in params}, None, x
    )
    windows = [slice(*ends) for ends in [(0, 2), (1, 4), (3, 6), (5, 8), (7, 10), (9, 11)]]
    expected = [[unpooled[:, rows, columns].max((1, 2)) for columns in windows] for rows in windows]
    assert len(residual) == 4
    np.testing.assert_allclose(before, np.transpose(expected, (2, 0, 1, 3)), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rainbow", "iqn"])
def test_the_examples_learn_within_a_mask_and_their_values_are_still(name, tmp_path):
    settings = {"steps": 3000, "launcher": "inline", "eval_episodes": 100, "out": tmp_path}
    more = {"agent.largest_value": 5} if name == "rainbow" else {}
    assert repertory.train(f"{RAINBOW}:{name}", envs.Masked, **settings, **more).eval_return > 2.6
    agent = repertory.load_agent(tmp_path, agent=f"{RAINBOW}:{name}")
    assert agent.values(1, mask=[1, 1, 1]) > agent.values(1, mask=[1, 0, 0])
