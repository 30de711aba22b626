"""Each loss against numbers worked out by hand or in plain NumPy, on stand-in networks."""

import math
from types import SimpleNamespace

import envs
import gymnasium
import haiku as hk
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.agents import (
    a2c,
    awr,
    bootstrapped_dqn,
    dagger,
    ddpg,
    dqn,
    flash_sac,
    impala,
    iql,
    mpo,
    ppo,
    pqn,
    r2d2,
    reinforce,
    rnd,
    sac,
    td3,
    td3_bc,
)
from repertory.core import Agent, Chunk, Context, Policy, Replay, Report, Task, distrax
from repertory.core.actor_critic import Outputs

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


def test_pqns_returns_mix_at_lambda_and_stop_at_each_kind_of_end():
    # Two steps to a time limit, the filler, a step that terminates, the filler, and a step that goes on.
    first = np.array([[1, 0, 0, 1, 0, 1, 0]], bool)
    terminal, reward = np.array([[0, 0, 0, 1, 0, 0]], bool), np.float32([[1, 2, 0, 3, 0, 4]])
    chunk = Chunk((), first, (), reward, terminal, (), 1.0 - first[:, 1:], ())
    q = np.float32([[[5, 0], [0, 10], [20, 0], [1, 2], [99, 0], [0, 7], [8, 6]]])
    second = 2 + 0.5 * 20
    expected = [1 + 0.5 * (0.25 * second + 0.75 * 10), second, 3, 4 + 0.5 * 8]
    returns = pqn.q_lambda_returns(chunk, q, discount=0.5, lambda_=0.25)
    np.testing.assert_allclose(returns[0, np.array([0, 1, 3, 5])], expected)


def test_dagger_scores_the_teachers_action_and_not_its_own():
    policy = distrax.Categorical(probs=np.float32([[0.25, 0.75], [0.5, 0.5]]))
    net = SimpleNamespace(actor=lambda obs, first, carry: (policy, carry))
    batch = transitions([0, 0], [False, False], action=[1, 1])._replace(
        info={"teacher_action": np.zeros((2, 1), int)}
    )
    loss, _ = dagger.imitation_loss(dagger.Config(), net, None, batch, KEY)
    np.testing.assert_allclose(loss, [[math.log(4)], [math.log(2)]], rtol=1e-5)


def test_pqn_regresses_the_chosen_actions_value():
    batch = pqn.Steps(np.array([0, 1]), np.array([1, 0]), np.float32([5, 3]), np.ones(2))
    loss, report = pqn.q_lambda_loss(pqn.Config(), SimpleNamespace(q=table([1, 2], [4, 6])), None, batch, KEY)
    np.testing.assert_allclose(loss, [4.5, 0.5])
    assert report.metrics["value"] == 4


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


def test_sacs_target_takes_the_lowest_of_random_critics_and_its_actor_the_mean_of_all():
    net = SimpleNamespace(
        **{**vars(SAC_NET), "critic": lambda obs, _: jnp.tile(jnp.float32([1, 2, 6]), (2, 1))}
    )
    config = sac.Config(discount=0.5, critics=3, target_critics=2, entropy_in_target=False)
    keys = jax.random.split(KEY, 300)
    errors = jax.vmap(lambda key: sac.critic_loss(config, net, net, SAC_BATCH, key)[1].error[0])(keys)
    # Two pairs in three hold the critic at 1, for a target of 1.5. The third has a target of 2.
    values, counts = np.unique(np.round(3 * errors, 3), return_counts=True)
    assert values == pytest.approx([1 + 0 + 4, 0.5 + 0.5 + 4.5])
    assert counts[0] == pytest.approx(100, abs=25)
    np.testing.assert_allclose(
        sac.actor_loss(config, net, None, SAC_BATCH, KEY)[0], 0.2 * drawn(2)[1] - 3, 1e-4
    )
    with pytest.raises(ValueError, match=r"target_critics \(3\) is above agent.critics \(2\)"):
        harness.prepare("sac", envs.Aim, **{"agent.target_critics": 3})


def categorical(now, following):
    """Two critics over the atoms -5, 0 and 5. It insists on a batch that has both observations."""

    def critic(obs, action, **mode):
        calls.append((obs.tolist(), mode))
        return jnp.log(jnp.float32([now, following]))[obs]

    calls = critic.calls = []
    return critic


FLASH = flash_sac.Config(atoms=3, discount=0.5)
ONLINE = [[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]


def test_flash_sacs_critics_match_the_moved_distribution_of_the_lower_target():
    net = SimpleNamespace(actor=actor, critic=categorical(ONLINE, ONLINE[::-1]), log_alpha=SAC_NET.log_alpha)
    target = SimpleNamespace(critic=categorical(ONLINE, [[0.1, 0.1, 0.8], [0.25, 0.5, 0.25]]))
    batch = SAC_BATCH._replace(reward=np.float32([[3.5], [-2]]))
    loss, report = flash_sac.critic_loss(FLASH, net, target, batch, KEY)
    moved = 3.5 + 0.5 * (np.array([-5, 0, 5]) - 0.2 * drawn(2)[1][0])
    assert 0 < moved[0] < moved[1] < 5 < moved[2]
    top = 0.25 * moved[0] / 5 + 0.5 * moved[1] / 5 + 0.25
    wanted = np.array([[0, 1 - top, top], [0.4, 0.6, 0]])
    np.testing.assert_allclose(loss, -wanted @ np.log(ONLINE).sum(0), rtol=1e-4)
    assert report.error[1] == pytest.approx((3.5 + 0.5) / 2), "the critics' means are 1.5 and -2.5"
    assert net.critic.calls == [([0, 0, 1, 1], {})]
    assert target.critic.calls == [([0, 0, 1, 1], {"training": True})]


def test_flash_sacs_actor_follows_the_lower_mean_and_alpha_the_entropy_of_a_narrow_gaussian():
    net = SimpleNamespace(
        actor=actor, critic=categorical(ONLINE, ONLINE[:1] * 2), log_alpha=SAC_NET.log_alpha
    )
    loss, _ = flash_sac.actor_loss(FLASH, net, None, SAC_BATCH, KEY)
    np.testing.assert_allclose(loss, 0.2 * drawn(4)[1][:2] + 2.5, rtol=1e-4)
    loss, _ = flash_sac.alpha_loss(FLASH, net, None, SAC_BATCH, KEY)
    np.testing.assert_allclose(loss, 0.2 * (-drawn(2)[1] + 0.4782 * 3), rtol=1e-3)


def test_iqls_three_losses():
    coin = distrax.Categorical(probs=np.full((3, 2), 0.5))
    net = SimpleNamespace(value=table(2, 10), actor=lambda obs: coin, critic=lambda *_: jnp.ones((3, 2)))
    # The lower target critic gives 1, 2.5 and 9, so the advantages are -1, 0.5 and 7.
    target = SimpleNamespace(critic=lambda *_: jnp.float32([[1, 5], [3, 2.5], [9, 9]]))
    batch = transitions(reward=[1, 2, 0], terminal=[False, True, False], action=[0, 1, 0])
    inputs = iql.Config(discount=0.5, expectile=0.8, beta=2, reward_scale=3), net, target, batch, KEY
    np.testing.assert_allclose(iql.value_loss(*inputs)[0], [0.2, 0.8 * 0.25, 0.8 * 49], rtol=1e-5)
    np.testing.assert_allclose(
        iql.actor_loss(*inputs)[0], np.log(2) * np.array([np.exp(-2), np.e, 100]), 1e-5
    )
    np.testing.assert_allclose(iql.critic_loss(*inputs)[0], [(3 + 5 - 1) ** 2, (6 - 1) ** 2, (5 - 1) ** 2])


def fixed_outputs(policy, values):
    return SimpleNamespace(actor_critic=lambda *inputs: Outputs(policy, jnp.float32(values), ()))


def ppo_loss(policy, action, old_log_prob, advantage, **config):
    ones = np.ones((len(action), 1), np.float32)
    given = (np.array(column)[:, None] for column in (action, old_log_prob, np.float32(advantage)))
    batch = ppo.Steps(None, None, *given, 4 * ones, 0.2 * ones, ones, ())
    config = ppo.Config(**{"value_weight": 0.0, **config})
    loss, report = ppo.clipped_loss(config, fixed_outputs(policy, ones), None, batch, KEY)
    return loss[:, 0], report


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


@pytest.mark.slow
def test_ppos_first_minibatch_has_a_ratio_of_one_under_normalisation(tmp_path):
    config = {"agent": {"epochs": 1, "minibatch": 10**6, "length": 16, "learning_rate": 0.05}}
    repertory.train(
        "ppo", envs.Aim, steps=300, launcher="inline", out=tmp_path, config=config, eval_episodes=0
    )
    divergences = [row["actor_critic/kl"] for row in harness.metrics(tmp_path) if "actor_critic/kl" in row]
    assert len(divergences) > 2 and max(divergences) < 1e-6


@pytest.mark.slow
def test_ppo_stops_early_on_kl_and_anneals_its_clip(tmp_path):
    def loss(config, net, target, batch, key):
        losses, report = ppo.clipped_loss(config, net, target, batch, key)
        return losses, type(report)({**report.metrics, "clip": batch.clip})

    config = ppo.Config(
        learning_rate=0.05, target_kl=1e-3, anneal_clip=True, shared=True, length=16, minibatch=32
    )
    agent = lambda task: ppo.make_agent(task, config, loss=loss)  # noqa: E731
    repertory.train(agent, envs.Aim, steps=256, launcher="inline", out=tmp_path, eval_episodes=0)
    rows = [row for row in harness.metrics(tmp_path) if "actor_critic/kl" in row]
    assert [row["actor_critic/clip"] for row in rows] == pytest.approx([0.2, 0.15, 0.1, 0.05])
    assert 1 <= rows[0]["gradient_steps"] < 10
    counts = [array for name, array in harness.final_state(tmp_path).items() if name.endswith(".count")]
    assert counts == [sum(row["gradient_steps"] for row in rows)] * 2, "Adam's goes on across rounds too"


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "transformer"])
def test_a_recurrent_ppos_first_minibatch_has_a_ratio_of_one_too(memory, tmp_path):
    config = {"agent": {"epochs": 1, "minibatch": 10**6, "sequence": 4, "length": 12, "learning_rate": 0.05}}
    options = {"config": config, "eval_episodes": 0, "agent.memory": memory, "agent.shared": True}
    repertory.train("ppo", "CartPole-v1", steps=400, launcher="inline", out=tmp_path, **options)
    divergences = [row["actor_critic/kl"] for row in harness.metrics(tmp_path) if "actor_critic/kl" in row]
    assert len(divergences) > 2 and max(divergences) < 1e-6


def test_quantile_regression():
    def quantiles(*rows):  # Two quantiles, at 0.25 and 0.75, of one action.
        return lambda obs: jnp.float32(rows)[obs][..., None]

    net, target = SimpleNamespace(q=quantiles([1, 3], [0, 0])), SimpleNamespace(q=quantiles([0, 0], [2, 6]))
    batch = transitions(reward=[1], terminal=[False], action=[0])
    loss, _ = dqn.quantile_loss(dqn.Config(discount=0.5, double=False), net, target, batch, KEY)
    # The targets are 2 and 4.
    np.testing.assert_allclose(loss, [(0.25 * 1 + 0.25 * 3) / 2 + (0.25 * 1 + 0.75 * 1) / 2])


def test_bootstrapped_dqn_keeps_members_apart_and_adds_the_prior_on_both_sides():
    net = SimpleNamespace(
        q=table([[1, 0], [2, 0]], [[9, 9], [9, 9]]), prior=table([[1, 0], [0, 0]], [[0, 2], [0, 0]])
    )
    target = SimpleNamespace(q=table([[0, 0], [0, 0]], [[3, 0], [8, 1]]))
    extras = {"keep": np.array([[[1, 1]], [[0, 1]]]), "noise": np.zeros((2, 1, 2))}
    batch = transitions(reward=[1, 1], terminal=[False, False], action=[0, 0])._replace(extras=extras)
    config = bootstrapped_dqn.Config(discount=0.5, prior_scale=3)
    loss, _ = bootstrapped_dqn.ensemble_loss(config, net, target, batch, KEY)
    errors = 1 + 0.5 * 6 - 4, 1 + 0.5 * 8 - 2
    np.testing.assert_allclose(loss, [(errors[0] ** 2 + errors[1] ** 2) / 2, errors[1] ** 2 / 2])


def three_steps(terminal=False):
    """Rewards 1, 2 and 3, under a fair coin. The last step may terminate."""
    ones, ends = np.ones((1, 3), np.float32), np.array([[False, False, terminal]])
    extras = {"log_prob": np.log(np.float32([[0.25, 1.0, 0.5]]))}
    return Chunk(
        np.arange(4)[None],
        np.zeros((1, 4), bool),
        np.zeros((1, 3), int),
        ones.cumsum(1),
        ends,
        extras,
        ones,
        (),
    )


@pytest.mark.parametrize("rescale", [False, True])
def test_r2d2_skips_the_burn_in_and_rescales_its_targets(rescale):
    def h(x):
        return np.sign(x) * (np.sqrt(np.abs(x) + 1) - 1) + 1e-3 * x if rescale else x

    def q(rows):
        return SimpleNamespace(q=lambda obs, first, carry: (jnp.float32(h(np.array(rows)))[obs], carry))

    net, target = q([[9, 9], [1, 0], [2, 0], [0, 1]]), q([[9, 9], [9, 9], [9, 9], [50, 8]])
    config = r2d2.Config(discount=0.5, burn_in=1, n_step=2, rescale=rescale)
    _, report = r2d2.sequence_loss(config, net, target, three_steps(), KEY)
    np.testing.assert_allclose(report.error, [[0, h(2 + 1.5 + 2) - h(1), h(3 + 4) - h(2)]], atol=2e-3)


def test_r2d2_starts_from_the_stored_memory_and_its_burn_in_passes_no_gradient():
    def error(stored):
        def q(obs, first, carry):  # It remembers the stored number, and adds one for each step.
            seen = carry[:, None] + 1 + jnp.arange(obs.shape[1])
            return seen[..., None], seen[:, -1]

        net, config = SimpleNamespace(q=q), r2d2.Config(discount=0, burn_in=2, rescale=False)
        return r2d2.sequence_loss(config, net, net, three_steps()._replace(carry=stored[None]), KEY)[1].error[
            0, 2
        ]

    assert jax.value_and_grad(error)(jnp.float32(10)) == (3 - 13, 0)


COIN = fixed_outputs(distrax.Categorical(probs=np.full((4, 2), 0.5)), [[1, 1, 1, 4]])
HALF = math.log(0.5)
WEIGHTS = {"discount": 0.5, "value_weight": 2.0}


def test_a2c():
    config = a2c.Config(gae_lambda=0.5, entropy_weight=0.1, **WEIGHTS)
    advantage = np.array([0.5 + 0.25 * 2.5, 1.5 + 0.25 * 4, 4])
    loss, _ = a2c.a2c_loss(config, COIN, None, three_steps(), KEY)
    np.testing.assert_allclose(loss[0], -HALF * advantage + 2 * advantage**2 + 0.1 * HALF, rtol=1e-5)


@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce_uses_the_reward_to_go(baseline):
    config, returns = (
        reinforce.Config(entropy_weight=0, baseline=baseline, **WEIGHTS),
        np.array([2.75, 3.5, 3]),
    )
    loss, _ = reinforce.reinforce_loss(config, COIN, None, three_steps(terminal=True), KEY)
    np.testing.assert_allclose(loss[0], -HALF * (returns - baseline) + 2 * (returns - 1) ** 2, rtol=1e-5)


def test_impala_clips_its_ratios_and_bootstraps_the_advantage_from_the_next_target(either_form):
    # The ratios are 2, 0.5 and 1, and the one-step errors 0.5, 1.5 and 4.
    targets = np.array([1 + 0.5 + 0.5 * 1.75, 1 + 0.5 * 1.5 + 0.5 * 0.5 * 4, 5])
    advantage = np.array([1 + 0.5 * targets[1] - 1, 0.5 * (2 + 0.5 * 5 - 1), 4])
    config = impala.Config(gae_lambda=1, entropy_weight=0, **WEIGHTS)
    loss, _ = impala.vtrace_loss(config, COIN, None, three_steps(), KEY)
    np.testing.assert_allclose(loss[0], -HALF * advantage + 2 * (targets - 1) ** 2, rtol=1e-5)


def test_awr_caps_its_weights():
    advantage = np.array([0.5, 1.5, 4])
    weights = np.minimum(np.exp((advantage - 2) / advantage.std() / 0.5), 3)
    config = awr.Config(gae_lambda=0, temperature=0.5, max_weight=3, **WEIGHTS)
    loss, _ = awr.awr_loss(config, COIN, None, three_steps(), KEY)
    np.testing.assert_allclose(loss[0], -HALF * weights + 2 * advantage**2, rtol=1e-5)


def deterministic(action, scale):
    return SimpleNamespace(
        actor=lambda obs: jnp.full((len(obs), 3), action), critic=lambda *x: scale * critic(*x)
    )


def test_ddpg_takes_its_target_from_the_target_networks_and_masks_terminations():
    net, target = deterministic(-1.0, 1), deterministic(0.9, 2)
    loss, _ = ddpg.critic_loss(ddpg.Config(discount=0.5), net, target, SAC_BATCH, KEY)
    y = np.array([1 + 0.5 * 2 * (2.7 + 7), 2])
    np.testing.assert_allclose(loss, ((y - 1.5) ** 2 + (y - 2.5) ** 2) / 2, rtol=1e-5)
    np.testing.assert_allclose(ddpg.actor_loss(None, net, target, SAC_BATCH, KEY)[0], [3, 3])


def test_td3_clips_the_targets_noise_and_then_its_action():
    config = td3.Config(discount=0.5, target_noise=1e4, target_noise_clip=0.5)
    loss, _ = td3.critic_loss(config, deterministic(-1.0, 1), deterministic(0.9, -2), SAC_BATCH, KEY)
    action = np.where(jax.random.normal(KEY, (2, 3))[0] > 0, 1.0, 0.4)
    y = np.array([1 + 0.5 * -2 * (action.sum() + 8), 2])
    np.testing.assert_allclose(loss, ((y - 1.5) ** 2 + (y - 2.5) ** 2) / 2, rtol=1e-5)


def test_td3_bc_scales_the_value_by_its_size_and_passes_no_gradient_through_that():
    def loss(action):
        return td3_bc.actor_loss(td3_bc.Config(), deterministic(action, 10), None, SAC_BATCH, KEY)[0][0]

    # Q is 30 times the action, and so -6. The dataset's action is 0.5.
    assert jax.value_and_grad(loss)(-0.2) == pytest.approx((0.7**2 + 2.5, 2 * -0.7 - 2.5 / 6 * 30))


def test_mpo_weighs_samples_and_measures_its_kl_in_deviations():
    def normal(mean, scale):
        return lambda obs: distrax.Normal(jnp.full((len(obs), 3), mean), jnp.full((len(obs), 3), scale))

    def log_density(x, mean, scale):
        return (-0.5 * ((x - mean) / scale) ** 2 - math.log(scale * math.sqrt(2 * math.pi))).sum(2)

    net = SimpleNamespace(actor=normal(0.1, 0.2), duals=lambda: (0.5, jnp.full(3, 2.0), jnp.full(3, 3.0)))
    target, config = SimpleNamespace(actor=normal(0.0, 0.1), critic=critic), mpo.Config()
    loss, report = mpo.actor_loss(config, net, target, SAC_BATCH, KEY)
    assert np.mean(report.metrics["mean_kl"]) == pytest.approx(0.5)
    assert np.mean(report.metrics["scale_kl"]) == pytest.approx(math.log(2) + 1 / 8 - 1 / 2)
    actions = np.float64(target.actor([0, 0]).sample(seed=KEY, sample_shape=config.samples))
    boltzmann = np.exp(actions.sum(2) / 0.5)
    fit = (
        boltzmann / boltzmann.sum(0) * (log_density(actions, 0.1, 0.1) + log_density(actions, 0, 0.2))
    ).sum(0)
    bounds = 3 * (2 * config.kl_mean + 3 * config.kl_scale)
    np.testing.assert_allclose(
        loss, 0.5 * (config.kl_weights + np.log(boltzmann.mean(0))) - fit + bounds, rtol=1e-4
    )

    def total(mean, dual):
        moved = SimpleNamespace(actor=normal(mean, 0.2), duals=lambda: (0.5, jnp.full(3, dual), jnp.ones(3)))
        return mpo.actor_loss(config, moved, target, SAC_BATCH, KEY)[0][0]

    by_mean, by_dual = jax.grad(total, (0, 1))(0.1, 2.0)
    pull = ((boltzmann / boltzmann.sum(0))[:, 0] * (actions[:, 0] - 0.1).sum(1)).sum() / 0.01
    assert (by_mean, by_dual) == pytest.approx(
        (3 * 2 * 0.1 / 0.01 - pull, 3 * (config.kl_mean - 0.5)), rel=1e-3
    )


def test_a_slack_dual_of_mpos_stops_at_its_floor():
    optimiser, log = mpo._dual_optimiser(mpo.Config(dual_learning_rate=1.0)), jnp.float32([-9.5, 0])
    assert log + optimiser.update(jnp.ones(2), optimiser.init(log), log)[0] == pytest.approx(
        np.array([-10, -1]), rel=1e-4
    )


def test_rnd_adds_a_normalised_bonus_for_the_next_observation_to_the_whole_reward():
    def network(x):
        return x * hk.get_parameter("w", (), init=hk.initializers.RandomNormal())

    inner = Agent(
        sources={"replay": Replay()},
        policy=Policy(None),
        init=lambda key: jnp.zeros((1, 3)),
        update=lambda state, batches, *rest: (batches["replay"].reward, Report()),
        publish=None,
    )
    task = Task(
        observation_space=gymnasium.spaces.Box(0, 99, (1,)), action_space=gymnasium.spaces.Discrete(2)
    )
    agent = rnd.add_on(inner, task, rnd.Config(rnd_weight=0.5), network=network)
    chunk = three_steps()._replace(obs=np.float32([[[99], [10], [10], [40]]]))
    state, _ = jax.jit(agent.update)(agent.init(KEY), {"replay": chunk}, Context(), KEY)
    # Standardised, the next observations' squares are 0.5, 0.5 and 2, and the errors are in proportion.
    np.testing.assert_allclose(
        state.inner[0], [1, 2, 3] + 0.5 * np.array([0.5, 0.5, 2]) / 1.5**0.5, rtol=1e-4
    )
