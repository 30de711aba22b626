"""The trust region of a fine-tuning run, around an agent whose updates can be worked out by hand."""

import dataclasses
import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from repertory.agents import ppo
from repertory.core.agent import Agent, Context, Policy, Report
from repertory.core.chunk import Chunk
from repertory.core.nets import Network
from repertory.core.sources import Replay
from repertory.core.task import Task
from repertory.core.trainer import Objective, Target, Trainer
from repertory.job import fine_tuning
from repertory.job.fine_tuning import PolicyArrays, action_distance
from repertory.runtime import trees
from repertory.runtime.trees import named_leaves

TASK = Task(observation_space=spaces.Box(-1, 1, (1,)), action_space=spaces.Box(-1, 1, (1,)))
KEY, FROZEN, THAWED = np.zeros(2, np.uint32), 4_999.0, 5_000.0


def chunk_of(obs):
    count = len(obs)
    zeros = np.zeros((count, 1), np.float32)
    return Chunk(
        obs=np.repeat(np.float32(obs)[:, None, None], 2, axis=1),
        action=zeros[..., None],
        reward=zeros,
        terminal=zeros > 0,
        first=np.zeros((count, 2), bool),
        weight=zeros + 1,
        extras=(),
        carry=(),
    )


def climber():
    """The action is `w * obs`. Each update adds 1 to `w`, to the critic's weight and to the temperature."""

    def linear(obs, training):
        hk.set_state("calls", hk.get_state("calls", (), init=jnp.zeros) + training)
        return obs @ hk.get_parameter("w", (1, 1), init=jnp.zeros) + 0 * hk.get_state("calls")

    def loss(config, net, target, batch, key):
        return -(net.actor(batch.obs[:, 0]) + net.critic(batch.obs[:, 0]))[:, 0] - net.log_alpha(), Report()

    networks = {name: Network(linear, TASK.observation) for name in ("actor", "critic")}
    networks["log_alpha"] = Network(lambda: hk.get_parameter("w", (), init=jnp.zeros))
    objective = Objective(loss, dict.fromkeys(networks, optax.sgd(1.0)))
    trainer = Trainer(networks, {"all": objective}, dict.fromkeys(["actor", "critic"], Target(rate=0.5)))
    return Agent(
        sources={"experience": Replay(warmup=1_000)},
        policy=Policy(lambda params, carry, obs, context, key: (trainer.bind(params).actor(obs), carry, ())),
        init=trainer.init,
        update=lambda state, batches, context, key: trainer.step(state, batches["experience"], context, key),
        publish=lambda state: {"actor": state.nets["actor"]},
    )


AGENT = fine_tuning.with_trust_region(climber(), TASK, is_discrete=False)
UPDATE = jax.jit(AGENT.update)


def start(scores=(100.0, 0.0), budget=100_000):
    return fine_tuning.begin(AGENT, TASK, AGENT.init(KEY), budget, scores)


def learn(state, updates=5, steps=THAWED, **context):
    for _ in range(updates):
        state, _ = UPDATE(state, {"experience": chunk_of([1, 1])}, Context(steps=steps, **context), KEY)
    return state


def weight(state, name, part="nets"):
    return getattr(state.inner, part)[name].params["~"]["w"].item()


near = functools.partial(pytest.approx, rel=1e-4)


def test_at_first_only_the_critic_learns_and_its_target_follows_faster():
    state = learn(start(), 1, FROZEN)
    assert [weight(state, name) for name in ("actor", "log_alpha", "critic")] == [0, 0, 1]
    assert weight(state, "critic", "targets") == near(0.55) and weight(state, "actor", "targets") == 0


def test_a_short_run_is_frozen_for_a_fifth_of_its_steps():
    assert weight(learn(start(budget=2_000), steps=1_399.0), "actor") == 0
    assert weight(learn(start(budget=2_000), steps=1_400.0), "actor") > 0


def test_the_policy_then_goes_no_further_than_the_radius_and_its_temperature_waits_for_it():
    state = learn(start())
    assert [weight(state, name) for name in ("actor", "log_alpha", "critic")] == near([0.02, 0.02, 5])
    assert 0.019 < weight(state, "actor", "targets") <= 0.02


def test_only_the_policys_running_statistics_are_frozen():
    before, after = start().inner.nets, learn(start()).inner.nets
    calls = [
        after[name].state["~"]["calls"] - before[name].state["~"]["calls"] for name in ("actor", "critic")
    ]
    assert calls == near([0, 5])


def test_an_evaluation_that_is_no_worse_lets_the_policy_go_on_once():
    assert weight(learn(learn(start()), 20, evaluations=1, score=100.0), "actor") == near(0.04)


def test_a_worse_evaluation_takes_the_policy_back_and_halves_the_radius():
    state = learn(learn(start()), 1, evaluations=1, score=90.0)
    assert (weight(state, "actor"), weight(state, "critic")) == (0, 6)
    assert weight(learn(state, evaluations=1, score=90.0), "actor") == near(0.01)


@pytest.mark.parametrize("untrained", [0.0, -1_000.0])
def test_the_region_widens_with_the_gain_on_the_source(untrained):
    """The score to match becomes the mean of the old one and the new: a gain of the source's whole lead."""
    state = learn(start((untrained + 100, untrained)))
    assert weight(learn(state, evaluations=1, score=untrained + 300), "actor") == near(0.02 + 0.02 * 3.25)


def test_evaluations_of_the_frozen_policy_measure_the_source():
    state = learn(start(), 1, FROZEN, evaluations=1, score=40.0)
    state = learn(learn(state, evaluations=1, score=40.0), evaluations=2, score=70.0)
    assert weight(state, "actor") == near(0.04)


def test_a_source_that_is_no_better_than_an_untrained_policy_is_not_held():
    assert weight(learn(start((0.0, 0.0)), evaluations=1, score=-5.0), "actor") == near(5)


def test_with_no_evaluations_the_region_widens_over_the_run():
    assert weight(learn(start(None), progress=0.5), "actor") == near(0.2)
    assert weight(learn(start(None), progress=1.0), "actor") == near(5)


def test_the_agents_arrays_keep_their_stored_names():
    names = [name for name in named_leaves(start()) if not name.startswith(trees.TRUST_REGION)]
    assert names == list(named_leaves(climber().init(KEY)))


@pytest.mark.parametrize(("shared", "free"), [(False, 6), (True, 2)])
def test_a_value_function_in_the_policys_network_is_not_part_of_the_policy(shared, free):
    """It has a head, and two hidden layers unless they are shared. Each has weights and biases."""
    agent = ppo.make_agent(TASK, ppo.Config(shared=shared))
    state = jax.eval_shape(agent.init, KEY)
    held, published = map(id, PolicyArrays(agent, TASK).of(state)), agent.publish(state)
    others = set(map(id, jax.tree.leaves(published))) - set(held)
    assert others & set(map(id, published.statistics[0])) == {id(published.statistics[0].total)}
    assert len(others) == free + 1


def test_the_distance_between_discrete_policies_is_the_share_of_real_steps_on_which_they_differ():
    def act(threshold, carry, obs, context, key):
        return 7 * (obs[:, 0] > threshold), carry, ()

    agent = dataclasses.replace(climber(), policy=Policy(act), publish=lambda state: state)
    chunk = chunk_of([0, 1, 2, 3, 1])._replace(weight=np.float32([[1], [1], [1], [1], [0]]))
    assert action_distance(agent, TASK, 0.5, 1.5, chunk, KEY) == 0.25


def test_the_continuous_part_of_a_mixed_action_is_measured_in_action_units():
    def act(params, carry, obs, context, key):
        return jnp.concatenate([params * obs, 0 * obs], axis=1), carry, ()

    agent = dataclasses.replace(climber(), policy=Policy(act), publish=lambda state: state)
    task = dataclasses.replace(TASK, action_scale=(0.2,))
    assert action_distance(agent, task, 0.0, 0.1, chunk_of([1]), KEY) == pytest.approx((0.1 / 0.2 + 0) / 2)
