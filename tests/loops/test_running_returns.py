"""The running returns that a source can ask for, wherever they come from, and their use as a scale."""

import functools

import envs
import harness
import jax
import jax.numpy as jnp
import jax_envs
import numpy as np
import pytest

import repertory
from repertory.core import Agent, Chunk, Context, Dataset, Policy, Replay, Report, normalise
from repertory.core.sources import RUNNING_RETURN
from repertory.data.datasets.sampler import DatasetSampler
from repertory.loops.actor import Rollout
from repertory.runtime.nodes import Node

KEY = jax.random.PRNGKey(0)


def agent_with(update, extras=(), **source):
    return Agent(
        sources={"replay": Replay(length=3, batch=16, pack=4, warmup=100, ratio=0.25, **source)},
        policy=Policy(
            lambda params, carry, obs, *_: (
                jnp.zeros(len(obs), int),
                carry,
                jax.tree.map(lambda _: jnp.zeros(len(obs)), extras),
            )
        ),
        init=lambda key: jnp.float32(0),
        update=update,
        publish=lambda state: state,
    )


@pytest.mark.parametrize(
    "env", [envs.Counting, pytest.param(functools.partial(envs.counting_batch, mode="SameStep"), id="batch")]
)
def test_actors_carry_them_from_item_to_item_and_start_each_episode_afresh(env):
    agent = agent_with(lambda state, *_: (state, Report()), {RUNNING_RETURN: 0}, running_return=0.5)
    experiment = harness.experiment(lambda task: agent, env, envs_per_actor=3)
    rollout = Rollout(experiment.actor_setup, Node("actor"))
    items = experiment.items.chunk(np.concatenate([rollout.gather(jnp.float32(0), 0) for _ in range(12)]))
    expected = []
    for first, _, reward in envs.counting_rows((1, 2, 3, 4, 7), 200):
        expected.append(reward + (0 if first else expected[-1] / 2))
    np.testing.assert_allclose(items.extras[RUNNING_RETURN], np.array(expected)[items.obs[:, :-1, 1]], 1e-6)


def test_the_compiled_launcher_gives_them_too(tmp_path):
    def update(state, batches, context, key):
        chunk = batches["replay"]
        name, time = (chunk.obs[:, 1:, i, None].astype(float) for i in range(2))
        earlier = np.arange(5)
        expected = jnp.sum(0.5**earlier * (name + time - earlier) * (earlier < time), axis=2)
        miss = jnp.abs(chunk.extras[RUNNING_RETURN] / expected - 1)
        return jnp.maximum(state, jnp.max(jnp.where(chunk.weight > 0, miss, 0))), Report({"miss": state})

    agent = agent_with(update, {RUNNING_RETURN: 0}, running_return=0.5)
    result = repertory.train(lambda task: agent, jax_envs.Counting, steps=600, eval_episodes=0, out=tmp_path)
    assert result.updates > 100 and harness.last(tmp_path, "miss") < 1e-5


def test_a_dataset_gives_them_only_to_the_source_that_asks():
    first, reward = np.array([1, 0, 0, 0, 1, 0], bool), np.float32([4, 2, 1, 0, 8])
    data = Chunk(np.arange(6), first, np.zeros(5), reward, np.zeros(5, bool), (), None, None)
    sources = {"asks": Dataset(batch=4, running_return=0.5), "other": Dataset(batch=4)}
    drawn = DatasetSampler(data, sources, seed=0, validation=0).draw(0, 1)
    pairs = zip(drawn["asks"].obs[0, :, 0], drawn["asks"].extras[RUNNING_RETURN][0, :, 0], strict=True)
    assert dict(pairs) == {0: 4, 1: 4, 2: 3, 4: 8} and drawn["other"].extras == ()


def test_a_policy_that_leaves_no_room_for_them_is_refused():
    with pytest.raises(ValueError, match="needs a policy whose extras have 'running_return'"):
        harness.prepare(lambda task: agent_with(None, running_return=0.5), envs.Counting)


@pytest.mark.parametrize(
    ("reward", "running", "terminal", "divisor"),
    [
        pytest.param([1, -1, 1, -1], [3, -3, 3, -3], False, 3, id="the returns' deviation"),
        pytest.param([1, -1, 1, -1], [20, 21, 20, 21], False, 21 / 5, id="the largest return"),
        pytest.param([9, -9, 0, 0], [0, 0, 0, 0], False, 9 / 5, id="a reward from an add-on"),
        pytest.param([1, 1, 1, 1], [1, 2, 1, 2], False, 2 * 10 / 5, id="values beyond a time limit"),
        pytest.param([1, 1, 1, 1], [1, 1, 1, 1], True, 2 / 5, id="one-step episodes"),
    ],
)
def test_rewards_are_divided_by_whatever_bounds_the_values(reward, running, terminal, divisor):
    inner = agent_with(lambda state, batches, *_: (batches["replay"].reward, Report()))
    agent = normalise.bound_values(inner, discount=0.9, limit=5)
    # The last step is not real.
    rewards, returns, weight = (np.float32([[*each, 99]]) for each in (reward, running, [1] * 4))
    weight[0, -1] = 0
    extras = {"inner": (), RUNNING_RETURN: returns}
    chunk = Chunk((), (), (), rewards, np.full((1, 5), terminal), extras, weight, ())
    state, report = agent.update(agent.init(KEY), {"replay": chunk}, Context(), KEY)
    np.testing.assert_allclose(state.inner, rewards / divisor, rtol=1e-5)
    assert report.metrics["reward_divisor"] == pytest.approx(divisor)
