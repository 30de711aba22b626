"""Agents on environments whose true values and best actions are known."""

import functools

import envs
import haiku as hk
import harness
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.agents import dqn

QUICK = {
    "dqn": {"hidden": [16], "warmup": 100, "learning_rate": 0.01, "target_every": 20},
    "sac": {"hidden": [32], "warmup": 100, "learning_rate": 0.005, "batch": 64, "target_rate": 0.05},
    "ppo": {"hidden": [16], "length": 16, "learning_rate": 0.01, "minibatch": 64},
}
VALUE = {"dqn": "q/value", "sac": "critic/value", "ppo": "actor_critic/value"}
PLAIN = {"dqn": {}, "sac": {"alpha": 1e-6, "learn_alpha": False}, "ppo": {"normalise_returns": False}}


def train(agent, env, out, steps, factory=None, **config):
    options = {"steps": steps, "eval_every": steps, "config": {"agent": {**QUICK[agent], **config}}}
    return repertory.train(factory or agent, env, launcher="inline", out=out, **options)


@pytest.mark.slow
@pytest.mark.parametrize("agent", QUICK)
def test_values_bootstrap_at_a_time_limit_and_not_at_a_termination(agent, tmp_path):
    """The termination falls on the time limit's own step."""
    for terminated, length, value in [(True, 1, 1), (False, 2, 1 / (1 - 0.75))]:
        env = functools.partial(envs.Constant, length, terminated, truncated=True, continuous=agent == "sac")
        out = train(agent, env, tmp_path / str(terminated), 2500, discount=0.75, **PLAIN[agent]).out
        assert harness.last(out, VALUE[agent]) == pytest.approx(value, rel=0.03)


@pytest.mark.slow
def test_sacs_n_step_prioritised_values_are_right(tmp_path):
    env = functools.partial(envs.Constant, length=4, terminated=False, truncated=True, continuous=True)
    config = {"discount": 0.75, "n_step": 3, "prioritised": True, "reward_scale": 0.5, **PLAIN["sac"]}
    train("sac", env, tmp_path, 2000, **config)
    assert harness.last(tmp_path, "critic/value") == pytest.approx(0.5 / (1 - 0.75), rel=0.03)


@pytest.mark.parametrize(
    "n_step", [pytest.param(1, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.oldest)]
)
def test_dqn_discounts_a_delayed_reward_to_the_action_that_earned_it(n_step, tmp_path):
    table = lambda obs: hk.get_parameter("table", (6, 2), init=jnp.zeros)[obs]  # noqa: E731
    factory = functools.partial(dqn.make_agent, network=table)
    result = train("dqn", envs.Delayed, tmp_path, 3000, factory=factory, discount=0.5, n_step=n_step)
    (q,) = (array for name, array in harness.final_state(tmp_path).items() if name.startswith(".nets"))
    np.testing.assert_allclose(q, [[0.25, 0], [0, 0.25], [0, 0], [0.5, 0.5], [0, 0], [1, 1]], atol=0.02)
    assert result.eval_return == 1


@pytest.mark.slow
def test_a_loaded_policy_normalises_its_observations_as_in_training(tmp_path):
    train("ppo", envs.Aim, tmp_path, 8000)
    assert np.abs(envs.Aim.miss(repertory.load_policy(tmp_path)([[99], [101]]), [0, 1])).max() < 0.15


@pytest.mark.slow
def test_ppo_tells_rewards_apart_that_differ_little_beside_their_size(tmp_path):
    class Choice(envs.Constant):
        def step(self, action):
            return np.ones(1, np.float32), 100.0 + action, True, False, {}

    train("ppo", Choice, tmp_path, 2000)
    assert repertory.load_policy(tmp_path, sample=True)(np.ones((200, 1))).mean() > 0.9
