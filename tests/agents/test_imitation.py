"""GAIL and AIRL copy the expert, a bad one too, and never see the true reward."""

from types import SimpleNamespace

import envs
import gymnasium
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.agents import airl, gail
from repertory.core import Agent, Chunk, Context, Dataset, Policy, Replay, Report, Task, adversarial

KEY = jax.random.PRNGKey(0)
# The wrong first action on Delayed, for either sign. It earns 0, where the right one earns 1.
BAD = {"observations": [10, 12, 14, 11, 12, 14], "actions": [0, 0, 0, -1, 0, 0], "terminals": [0, 0, 1] * 2}


def steps(obs):
    obs = jnp.float32(obs)[:, None]
    return gail.Steps(obs, 0 * obs, obs, 0 * obs[:, 0], 0 * obs[:, 0])


def test_the_discriminators_loss_and_its_gradient_penalty():
    net = SimpleNamespace(
        discriminator=lambda steps, training=True: 3 * steps.obs[:, 0] + 4 * steps.action[:, 0]
    )
    pair = gail.Pair(expert=steps([1, 0]), agent=steps([0.5, -1]))
    loss, report = gail.discriminator_loss(gail.Config(gradient_penalty=0.5), net, None, pair, KEY)
    expected = np.log1p(np.exp([-3, 0])) + np.log1p(np.exp([1.5, -3])) + 0.5 * (5 - 1) ** 2
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    assert np.mean(report.metrics["accuracy"]) == 0.5
    # Half right is also what a reversed verdict gives, so here both sides are told apart without a miss.
    apart = gail.Pair(expert=steps([1, 2]), agent=steps([-1, -2]))
    assert np.mean(gail.discriminator_loss(gail.Config(), net, None, apart, KEY)[1].metrics["accuracy"]) == 1


@pytest.mark.parametrize(
    ("form", "reward"),
    [("positive", np.log(3)), ("negative", np.log(2 / 3)), ("logit", np.log(2)), ("fairl", -2 * np.log(2))],
)
def test_each_reward_form_where_the_odds_are_two_to_one(form, reward):
    assert adversarial.REWARDS[form](jnp.log(2.0)) == pytest.approx(reward, rel=1e-5)


def relabelled(add_on, config, reward=5, **options):
    """The rewards that an agent inside receives for one step that goes on and one that terminates."""
    inner = Agent(
        sources={"replay": Replay(batch=2)},
        policy=Policy(None, log_prob=lambda params, chunk: jnp.full_like(chunk.reward, -0.7)),
        init=lambda key: jnp.zeros(2),
        update=lambda state, batches, *rest: (batches["replay"].reward[:, 0], Report()),
        publish=lambda state: (),
    )
    task = Task(observation_space=gymnasium.spaces.Box(0, 9, (1,)), action_space=gymnasium.spaces.Discrete(2))
    agent, ones = add_on(inner, task, config, **options), np.ones((2, 1), np.float32)
    own = Chunk(
        np.float32([[[1], [2]], [[3], [9]]]),
        np.zeros((2, 2), bool),
        np.int32(ones),
        reward * ones,
        np.array([[False], [True]]),
        (),
        ones,
        (),
    )
    shown = jax.tree.map(lambda leaf: leaf[np.arange(config.discriminator_batch) % 4 // 3], own)
    before = jax.jit(agent.init)(KEY)
    return before, jax.jit(agent.update)(before, {"replay": own, "demonstrations": shown}, Context(), KEY)[0]


def test_airl_subtracts_the_policys_log_probability_and_a_termination_is_valued_by_the_experts_rate():
    config = airl.Config(discount=0.5, discriminator_batch=4000)
    _, state = relabelled(airl.add_on, config, network=lambda steps: jnp.full(len(steps.obs), 2.0))
    assert state.inner.tolist() == pytest.approx([2.7 - np.log(0.25 / 0.5)] * 2, abs=0.05)


def test_airls_reward_is_shaped_by_a_potential_that_a_termination_zeroes(monkeypatch):
    monkeypatch.setattr(adversarial, "scalar", lambda config, x, training: x[:, 0] * x.shape[1])
    _, state = relabelled(airl.add_on, airl.Config(discount=0.5, absorbing=False, discriminator_batch=4))
    (one, two, three), stats = np.float32([1, 2, 3]), state.inputs
    one, two, three = ((x - stats.mean[0]) / np.sqrt(stats.variance[0]) for x in (one, two, three))
    # g has three inputs, so here it is 3 s, and h is s.
    expected = [3 * one + 0.5 * two - one + 0.7, 3 * three - three + 0.7]
    np.testing.assert_allclose(state.inner, expected, rtol=1e-4)


def test_an_agent_may_read_another_dataset_unless_it_learns_from_that_ones_rewards():
    task = Task(observation_space=gymnasium.spaces.Box(0, 9, (1,)), action_space=gymnasium.spaces.Discrete(2))

    def reading(**sources):
        sources["replay"] = Replay()
        return Agent(sources=sources, policy=Policy(None), init=None, update=None, publish=None)

    imitator = gail.add_on(reading(rlpd=Dataset()), task)
    with pytest.raises(ValueError, match="has already"):
        gail.add_on(imitator, task)
    with pytest.raises(ValueError, match="rewards that an agent reads from a dataset"):
        gail.add_on(reading(prior=Dataset(rewards=True)), task)


@pytest.mark.slow
@pytest.mark.ci
def test_spectral_norm_is_state_that_moves_and_a_loss_can_be_replaced():
    def loss(config, net, target, batch, key):
        return 0 * net.discriminator(batch.expert), Report()

    before, after = relabelled(gail.add_on, gail.Config(spectral_norm=True, discriminator_batch=4), loss=loss)
    old, new = (state.discriminator.nets["discriminator"] for state in (before, after))
    same = jax.tree.map(np.array_equal, old, new)
    for name, kept in new.state.items():
        largest = np.linalg.norm(new.params[name.partition("/")[0]]["w"], 2)
        assert 0.5 * largest < kept["sigma"] <= 1.001 * largest
    assert all(jax.tree.leaves(same.params)) and len(new.state) == 2 and not all(jax.tree.leaves(same.state))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "steps", "config"),
    [("dqn+gail", 2000, {"batch": 16, "warmup": 100}), ("a2c+airl", 10_000, {"discriminator_batch": 512})],
)
def test_a_bad_teacher_is_copied_by_a_discriminator_with_the_larger_batch(agent, steps, config, tmp_path):
    options = {
        "dataset": BAD,
        "steps": steps,
        "launcher": "inline",
        "config": {"agent": config},
        **harness.SMALL,
    }
    result = harness.train_from_a_bad_start(
        agent, envs.Delayed, goal=0, out=tmp_path, eval_every=steps, **options
    )
    assert result.eval_return == 0
    assert repertory.load_policy(tmp_path)([10, 11, 12, 14]).tolist() == [0, -1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("module", [gail, airl], ids=["gail", "airl"])
def test_the_true_reward_changes_nothing(module):
    config = module.Config(discriminator_batch=4)
    paid, unpaid = (relabelled(module.add_on, config, reward=each)[1] for each in (5, 0))
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, paid, unpaid))) and paid.inner.all()


@pytest.mark.slow
def test_a_teacher_who_ends_episodes_at_once_is_copied_although_every_reward_is_positive(tmp_path):
    class Quitting(envs.Constant):
        def step(self, action):
            self.t += 1
            return np.ones(1, np.float32), 1.0, action == 1, self.t == 20, {}

    data = {"observations": [[1.0]], "actions": [1], "terminals": [1]}
    options = {"dataset": data, "steps": 3000, "launcher": "inline", "agent.warmup": 100, **harness.SMALL}
    assert harness.train_from_a_bad_start("dqn+gail", Quitting, out=tmp_path, **options).eval_return == 1
