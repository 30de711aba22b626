"""FlashSAC's networks and exploration. Its losses are in test_losses.py."""

import functools

import envs
import gymnasium
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import repertory
from repertory.agents import flash_sac
from repertory.core import Chunk, Context, Task

KEY = jax.random.PRNGKey(0)
TASK = Task(observation_space=spaces.Box(-9, 9, (3,)), action_space=spaces.Box(-1, 1, (2,)))
TINY = flash_sac.Config(critic_width=4, actor_width=4, blocks=1, atoms=11, warmup=0, actor_every=1)


def test_one_setting_gives_each_size_and_a_width_that_is_given_wins():
    def sizes(size="paper", **settings):
        agent = flash_sac.make_agent(TASK, flash_sac.Config(size=size, **settings))
        nets = jax.eval_shape(agent.init, KEY).inner.nets
        widest = (max(each.shape[-1] for each in jax.tree.leaves(nets[name])) for name in ("actor", "critic"))
        return agent.sources["experience"].batch, *widest

    assert sizes() == (512, 4 * 128, 4 * 256) and sizes(critic_width=50, batch=8) == (8, 4 * 128, 4 * 50)
    assert sizes(blocks=0) == (512, 128, 256)
    assert sizes("small") == (256, 4 * 64, 4 * 64) and sizes("medium") == (256, 4 * 96, 4 * 128)


@pytest.mark.slow
@pytest.mark.ci
def test_weights_keep_their_norms_under_a_users_optimiser_and_statistics_follow_the_batch():
    agent, random = flash_sac.make_agent(TASK, TINY, optimiser=optax.sgd(0.3)), np.random.default_rng(0)
    obs, action, reward = (random.normal(size=(64, *shape)).astype("f") for shape in [(2, 3), (1, 2), (1,)])
    flags, extras = np.zeros((64, 2), bool), {"inner": (), "running_return": reward}
    chunk = Chunk(obs + 5, flags, action, reward, flags[:, 1:], extras, np.ones((64, 1), "f"), ())
    start = jax.jit(agent.init)(KEY)
    end, _ = jax.jit(agent.update)(start, {"experience": chunk}, Context(), KEY)
    for name in ("actor", "critic"):
        (before, _), (after, statistics) = start.inner.nets[name], end.inner.nets[name]
        for module in before:
            assert not np.allclose(*(jax.tree.leaves(each[module])[-1] for each in (before, after))), module
            for params in (before[module], after[module]):
                if "w" in params:
                    np.testing.assert_allclose(np.linalg.norm(params["w"], axis=0), 1, rtol=1e-5)
                else:
                    joint = np.concatenate(list(params.values()))
                    assert np.linalg.norm(joint) == pytest.approx(len(params["scale"]) ** 0.5, rel=1e-5)
        means = statistics["unit_norm_scale"]["mean"][:3]
        np.testing.assert_allclose(means, 0.01 * chunk.obs.mean((0, 1)), rtol=1e-4)


@pytest.mark.slow
def test_noise_is_held_for_k_steps_with_a_chance_in_proportion_to_one_over_k_squared():
    agent = flash_sac.make_agent(TASK, TINY)
    params, obs = agent.publish(jax.jit(agent.init)(KEY)), jnp.ones((4000, 3))

    def step(carry, key):
        action, carry, _ = agent.policy.act(params, carry, obs, Context(), key)
        return carry, action[:, 0]

    _, actions = jax.lax.scan(step, agent.policy.reset(4000, KEY), jax.random.split(KEY, 17))
    held, chances = np.argmax(actions != actions[0], axis=0), 1 / np.arange(1, 17) ** 2
    np.testing.assert_allclose(
        np.bincount(held, minlength=17) / 4000, [0, *chances / chances.sum()], atol=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(("add_on", "divisor"), [("gail", (0, 1)), ("rlpd", (1000, 5000))])
def test_the_rewards_that_it_learns_from_set_its_scale_and_its_greedy_policy_has_no_memory(
    add_on, divisor, tmp_path
):
    """The environment pays 100 a step, and the dataset 5,000. The discriminator pays about 1 at most."""
    ones, constant = np.ones((100, 1)), functools.partial(envs.Constant, continuous=True)
    data = {"observations": ones, "actions": ones @ [[0.5, 0.5]], "rewards": 5000 * ones, "terminals": ones}
    options = {
        "steps": 700,
        "launcher": "inline",
        "eval_episodes": 0,
        "config": {"agent": harness.QUICK_FLASH_SAC},
    }
    env = lambda: gymnasium.wrappers.TransformReward(constant(), lambda reward: 100 * reward)  # noqa: E731
    repertory.train(f"flash-sac+{add_on}", env, dataset=data, out=tmp_path, **options)
    assert divisor[0] < harness.last(tmp_path, "reward_divisor") < divisor[1]
    policy, observations = repertory.load_policy(tmp_path), np.float32([[0], [0.5], [1]])
    actions = [policy(each) for each in observations]
    np.testing.assert_allclose(policy(observations), actions, atol=1e-5)
    exported = repertory.load_export(repertory.export(tmp_path, tmp_path / "policy.jax"))
    np.testing.assert_allclose(exported.call(observations), actions, atol=1e-5)
