"""Each loss against numbers worked out by hand or in plain NumPy, on stand-in networks."""

import math
from types import SimpleNamespace

import envs
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.agents import dqn, ppo, sac
from repertory.core import Chunk, distrax

KEY = jax.random.PRNGKey(0)


def transitions(reward, terminal, action):
    """One step from observation 0 to observation 1."""
    count = len(reward)
    obs, first = np.tile([0, 1], (count, 1)), np.zeros((count, 2), bool)
    columns = (np.array(action)[:, None], np.float32(reward)[:, None], np.array(terminal)[:, None])
    return Chunk(obs, first, *columns, (), np.ones((count, 1), np.float32), ())


def table(*rows):
    return lambda obs, *rest: jnp.float32(rows)[obs]


@pytest.mark.parametrize(
    ("double", "huber", "errors", "losses"),
    [
        (True, 1.0, [5 + 0.5 * 10 - 2, 0.5], [7.5, 0.125]),
        (False, 1.0, [5 + 0.5 * 20 - 2, 0.5], [12.5, 0.125]),
        (True, None, [8, 0.5], [32, 0.125]),
    ],
)
def test_dqn(double, huber, errors, losses):
    net, target = SimpleNamespace(q=table([1, 2], [4, 3])), SimpleNamespace(q=table([0, 0], [10, 20]))
    batch = transitions(reward=[5, 1.5], terminal=[False, True], action=[1, 0])
    loss, report = dqn.q_loss(dqn.Config(discount=0.5, double=double, huber=huber), net, target, batch, KEY)
    np.testing.assert_allclose(report.error, errors)
    np.testing.assert_allclose(loss, losses)


MEAN, STD = np.float32([0.3, -1.0, 0.0]), np.float32([0.5, 2.0, 1.0])


def actor(obs):
    return distrax.Independent(distrax.Normal(jnp.tile(MEAN, (len(obs), 1)), STD), 1)


def drawn(count):
    """The action that the key gives, and its log density by the change of variables."""
    u = np.float64(actor(np.zeros(count)).sample(seed=KEY))
    density = (
        -0.5 * ((u - MEAN) / STD) ** 2 - np.log(STD * math.sqrt(2 * math.pi)) - np.log(1 - np.tanh(u) ** 2)
    )
    return np.tanh(u), density.sum(1)


def critic(obs, action):
    return jnp.stack([action.sum(1) + 7 * obs, action.sum(1) + 7 * obs + 1], 1)


SAC_NET = SimpleNamespace(actor=actor, critic=critic, log_alpha=lambda: jnp.log(0.2))
SAC_BATCH = transitions(reward=[1, 2], terminal=[False, True], action=np.full((2, 3), 0.5, np.float32))


def test_sacs_critic_uses_one_sampled_action_for_the_value_and_the_entropy():
    target = SimpleNamespace(critic=lambda obs, action: 2 * critic(obs, action))
    loss, _ = sac.critic_loss(sac.Config(discount=0.9, reward_scale=3), SAC_NET, target, SAC_BATCH, KEY)
    action, log_pi = drawn(2)
    y = np.array([3 + 0.9 * (2 * (action[0].sum() + 7) - 0.2 * log_pi[0]), 6])
    np.testing.assert_allclose(loss, ((y - 1.5) ** 2 + (y - 2.5) ** 2) / 2, rtol=1e-4)


def test_sacs_actor_follows_the_lower_critic():
    action, log_pi = drawn(2)
    loss, _ = sac.actor_loss(sac.Config(), SAC_NET, None, SAC_BATCH, KEY)
    np.testing.assert_allclose(loss, 0.2 * log_pi - action.sum(1), rtol=1e-4)


def test_sacs_entropy_target_is_minus_the_action_dimensions():
    loss, _ = sac.alpha_loss(sac.Config(), SAC_NET, None, SAC_BATCH, KEY)
    np.testing.assert_allclose(loss, math.log(0.2) * (-drawn(2)[1] + 3), rtol=1e-4)


def ppo_loss(policy, action, old_log_prob, advantage, weight=None, **config):
    count = len(action)
    net = SimpleNamespace(actor_critic=lambda obs: (policy, jnp.ones(count)))
    full = lambda value: np.full(count, value, np.float32)  # noqa: E731
    batch = ppo.Steps(
        None, np.array(action), old_log_prob, np.float32(advantage), full(4), full(0.2), weight or full(1)
    )
    return ppo.clipped_loss(ppo.Config(**{"value_weight": 0.0, **config}), net, None, batch, KEY)


def test_ppo_clips_after_multiplying_by_the_advantage():
    ratios, coin = np.float32([1.5, 0.5, 1.5, 0.5]), distrax.Categorical(probs=np.full((4, 2), 0.5))
    loss, _ = ppo_loss(coin, [0] * 4, np.log(0.5 / ratios), [-1, -1, 1, 1])
    np.testing.assert_allclose(loss, [1.5, 0.8, -1.2, -0.5], rtol=1e-5)


def test_ppo_weighs_the_value_error_and_the_entropy():
    coin = distrax.Categorical(probs=np.full((1, 2), 0.5))
    loss, _ = ppo_loss(coin, [0], np.log([0.5]), [0], value_weight=0.5, entropy_weight=0.1)
    np.testing.assert_allclose(loss, [0.5 * 9 - 0.1 * math.log(2)], rtol=1e-5)


def test_ppos_kl_is_over_the_actions_that_were_taken():
    coin, actions = distrax.Categorical(probs=np.full((10, 2), 0.5)), [0] * 9 + [1]
    _, report = ppo_loss(coin, actions, np.log([0.9] * 9 + [0.1]), [0] * 10)
    assert report.metrics["kl"] == pytest.approx(0.368, abs=1e-3)


def test_ppos_first_minibatch_has_a_ratio_of_one_under_normalisation(tmp_path):
    config = {"agent": {"epochs": 1, "minibatch": 10**6, "length": 16, "learning_rate": 0.05}}
    repertory.train(
        "ppo", envs.Aim, steps=300, launcher="inline", out=tmp_path, config=config, eval_episodes=0
    )
    divergences = [row["ppo/kl"] for row in harness.metrics(tmp_path) if "ppo/kl" in row]
    assert len(divergences) > 2 and max(divergences) < 1e-6


def test_ppo_stops_early_on_kl_and_anneals_its_clip(tmp_path):
    def loss(config, net, target, batch, key):
        losses, report = ppo.clipped_loss(config, net, target, batch, key)
        return losses, type(report)({**report.metrics, "clip": batch.clip})

    config = ppo.Config(
        learning_rate=0.05, target_kl=1e-3, anneal_clip=True, shared=True, length=16, minibatch=32
    )
    agent = lambda task: ppo.make_agent(task, config, loss=loss)  # noqa: E731
    repertory.train(agent, envs.Aim, steps=256, launcher="inline", out=tmp_path, eval_episodes=0)
    rows = [row for row in harness.metrics(tmp_path) if "ppo/kl" in row]
    assert [row["ppo/clip"] for row in rows] == pytest.approx([0.2, 0.15, 0.1, 0.05])
    assert 1 <= rows[0]["gradient_steps"] < 10
