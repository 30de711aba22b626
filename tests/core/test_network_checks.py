"""A greedy action depends on its own observation alone, and a loss gets a network's whole output."""

import functools

import games
import haiku as hk
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from gymnasium import spaces

from repertory.agents import bootstrapped_dqn, dqn, ppo, pqn
from repertory.core import Chunk, Context, Report, Task, distrax, network_checks

pytestmark = pytest.mark.oldest

TASK = Task(observation_space=spaces.Box(-1, 1, (4,)), action_space=spaces.Discrete(2))
KEY = np.zeros(2, np.uint32)


def check(agent):
    params, carry = jax.eval_shape(lambda: (agent.publish(agent.init(KEY)), agent.policy.reset(1, KEY)))
    network_checks.check_greedy(agent.policy, params, carry, TASK.observation)


def noise(x):
    return jax.random.normal(hk.next_rng_key(), x.shape[-1:])


def dropout(x):
    return hk.dropout(hk.next_rng_key(), 0.5, x)


class OwnName(linen.Module):
    learning: bool = True

    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(linen.Dropout(0.5, deterministic=not self.learning)(x))


REFUSED = {
    "dropout": (lambda x: hk.Linear(2)(dropout(x)), "draws random"),
    "noise": (lambda x: hk.Linear(2)(x + noise(x)), "draws random"),
    "constant key": (lambda x: hk.Linear(2)(hk.dropout(KEY, 0.5, x)), "draws random"),
    "flax": (OwnName(), "draws random"),
    "batch norm": (lambda x: hk.Linear(2)(hk.BatchNorm(True, True, 0.9)(x, True)), "combines"),
    "deviation": (lambda x: hk.Linear(2)(x / (1 + jnp.std(x))), "combines"),
    "attention": (lambda x: hk.Linear(2)(x @ x.T @ x), "combines"),
    "loop": (lambda x: hk.Linear(2)(jax.lax.fori_loop(0, 2, lambda _, x: x / x.max(), x)), "combines"),
}
ACCEPTED = {
    "is_training": lambda x, is_training=True: hk.Linear(2)(hk.BatchNorm(True, True, 0.9)(x, is_training)),
    "rate": lambda x, train: hk.Linear(2)(hk.dropout(hk.next_rng_key(), 0.5 * train, x)),
    "product": lambda x, training: hk.Linear(2)(x + training * x * noise(x)),
    "where": lambda x, training: hk.Linear(2)(jnp.where(training, dropout(x), x)),
    "greedy": lambda x, greedy: hk.Linear(2)(x if greedy else x + noise(x)),
    "random features": lambda x: hk.Linear(2)(x @ jax.random.normal(KEY, (4, 8))),
    "as wide as the traced batch": lambda x: hk.Linear(2)(hk.Linear(509)(x)),
    "layer norm": lambda x: hk.Linear(2)(hk.LayerNorm(-1, True, True)(x)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_network_that_stays_random_or_reads_the_whole_batch_is_refused(name):
    network, cause = REFUSED[name]
    with pytest.raises(ValueError, match=f"the network 'q' {cause}"):
        check(dqn.make_agent(TASK, network=network))


@pytest.mark.parametrize("name", ACCEPTED)
def test_one_that_does_neither_in_the_greedy_policy_is_accepted(name):
    check(dqn.make_agent(TASK, network=ACCEPTED[name]))


def test_only_what_the_action_depends_on_counts():
    def network(x):
        return distrax.Categorical(logits=hk.Linear(2)(x)), hk.Linear(1)(dropout(x))[:, 0]

    check(ppo.make_agent(TASK, network=network))


def test_a_run_makes_the_check_before_it_starts_and_sees_into_an_ensemble():
    with pytest.raises(ValueError, match="the network 'q' draws random"):
        harness.prepare(functools.partial(bootstrapped_dqn.make_agent, network=OwnName()), "CartPole-v1")


def test_the_noise_of_self_plays_opponents_is_not_the_greedy_policys():
    noisy = functools.partial(dqn.make_agent, network=ACCEPTED["greedy"])
    assert harness.prepare(noisy, games.Roles, self_play=True).job.env.roster.pool


def test_a_network_is_told_greedy_only_while_a_greedy_policy_acts():
    agent = dqn.make_agent(TASK, network=lambda x, greedy: told.append(greedy) or hk.Linear(2)(x))
    told = []
    params = jax.eval_shape(agent.init, KEY).nets
    for greedy in (True, False):
        jax.eval_shape(agent.policy.act, params, (), TASK.observation, Context(greedy=greedy), KEY)
    assert told == [False, True, False]


def two_heads(x):
    """The first head prefers the action 0, and the mean of the two prefers 1."""
    return jnp.zeros((len(x), 1, 1)) + hk.get_parameter("w", (), init=jnp.ones) * np.float32([[1, 0], [1, 4]])


@pytest.mark.parametrize(
    ("settings", "network", "shape"),
    [({}, None, (3, 2)), ({"quantiles": 5}, None, (3, 5, 2)), ({}, two_heads, (3, 2, 2))],
)
def test_a_dqn_loss_gets_the_networks_own_shape(settings, network, shape):
    def loss(config, net, target, batch, key):
        seen.extend(each.q(batch.obs[:, 0]).shape for each in (net, target))
        return jnp.zeros(3), Report()

    seen, agent = [], dqn.make_agent(TASK, dqn.Config(**settings), loss=loss, network=network)
    batch = Chunk(np.zeros((3, 2, 4), "f"), *[None] * 7)
    jax.eval_shape(lambda: agent.update(agent.init(KEY), {"experience": batch}, Context(), KEY))
    assert seen == [shape, shape]


def test_the_policy_and_the_default_loss_use_the_mean_of_several_heads():
    agent = dqn.make_agent(TASK, network=two_heads)
    obs, one, flags = np.zeros((1, 2, 4), "f"), np.ones((1, 1), "f"), np.zeros((1, 2), bool)
    batch = Chunk(obs, flags, np.ones((1, 1), int), 5 * one, one > 0, (), one, ())

    @jax.jit
    def run():
        state = agent.init(KEY)
        action = agent.policy.act(state.nets, (), obs[:, 0], Context(greedy=True), KEY)[0]
        return action, agent.update(state, {"experience": batch}, Context(), KEY)[1].error

    np.testing.assert_array_equal(run(), [[1], [5 - 2]])


@pytest.mark.parametrize(
    ("module", "shape"), [(dqn, (3,)), (dqn, (2, 5)), (pqn, (5, 2)), (bootstrapped_dqn, (3,))]
)
def test_values_that_do_not_end_in_one_for_each_action_are_refused(module, shape):
    agent = module.make_agent(TASK, network=lambda x: jnp.zeros((len(x), *shape)))
    with pytest.raises(ValueError, match=r"For N observations and 2 actions, it must give \[N, 2\]"):
        jax.eval_shape(agent.init, KEY)
