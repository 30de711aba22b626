"""What a policy declares with `inspect`, and how that passes through add-ons."""

import dataclasses

import agents
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory.acting import policy_step
from repertory.core import Estimates, Network, Policy, Task, Trainer
from repertory.job import agent_lookup

KEY, OBS = np.zeros(2, np.uint32), np.float32([[1, 2]])
TRAINER = Trainer(
    {name: Network(lambda obs: obs * hk.get_parameter("w", (), init=jnp.ones), OBS) for name in ("q", "v")},
    {},
)
DECLARED = TRAINER.declare(
    q_values=lambda net, obs, carry: net.q(obs), values=lambda net, obs, carry: net.v(obs).sum(axis=1)
)


def act(params, carry, obs, context, key):
    return TRAINER.bind(params).q(obs).argmax(axis=1), carry, ()


def estimates(policy, params, state=None):
    return policy_step.estimates(policy, params, (), OBS, state, np.zeros(1, np.int32))


def test_it_sees_what_act_sees_inside_an_add_on_that_knows_nothing_of_it():
    inner = Policy(act, inspect=DECLARED)

    def scaling(params, carry, obs, context, key):
        return inner.act(params["inner"], carry, params["scale"] * obs, context, key)

    params = {"inner": TRAINER.init(KEY).nets, "scale": 10}
    for outer in (dataclasses.replace(inner, act=scaling), Policy(scaling)):
        assert estimates(outer, params).q_values.tolist() == [[10, 20]]
    assert (
        estimates(Policy(scaling, inspect=lambda *_: Estimates(values=np.ones(1))), params).q_values is None
    )


def test_a_network_that_is_not_published_comes_from_the_state_if_that_is_known():
    policy, state = Policy(act, inspect=DECLARED), TRAINER.init(KEY)
    assert estimates(policy, {"q": state.nets["q"]}).values is None
    assert estimates(policy, {"q": state.nets["q"]}, {"wrapped": state}).values.tolist() == [3]


def test_nothing_is_guessed_and_a_wrong_shape_is_named():
    params = TRAINER.init(KEY).nets
    assert estimates(Policy(act), params) is None
    with pytest.raises(ValueError, match=r"`values` of shape \(1, 2\)"):
        estimates(Policy(act, inspect=TRAINER.declare(values=lambda net, obs, carry: net.v(obs))), params)


DECLARES = {
    "q_values": ["dqn", "pqn", "r2d2", "bootstrapped-dqn"],
    "distribution": ["bc"],
    "distribution values": ["ppo"],
    "distribution values critic": ["iql"],
    "critic": ["td3", "td3-bc", "sac", "flash-sac", "mpo"],
}


@pytest.mark.parametrize(("name", "fields"), [(name, each) for each in DECLARES for name in DECLARES[each]])
def test_each_family_of_built_in_agents_declares_what_it_has(name, fields):
    actions = spaces.Box(-1, 1, (2,)) if fields == "critic" else spaces.Discrete(3)
    task = Task(observation_space=spaces.Box(-1, 1, (2,)), action_space=actions)
    agent, declared = agent_lookup.find_agent(name)(task), []

    def inspect(key):
        state, carry = agent.init(key), agent.policy.reset(1, key)
        found = policy_step.estimates(agent.policy, agent.publish(state), carry, OBS, state, task.action)
        declared.extend(field for field, value in found._asdict().items() if value is not None)

    jax.eval_shape(inspect, KEY)
    assert declared == fields.split()


def test_inspecting_an_agent_that_declares_nothing_says_what_to_declare(tmp_path):
    repertory.train(agents.ticker, "CartPole-v1", steps=1, eval_episodes=0, launcher="inline", out=tmp_path)
    with pytest.raises(ValueError, match=r"declares nothing.*inspect=trainer\.declare\(q_values="):
        repertory.load_agent(tmp_path, agent=agents.ticker).values([0.0] * 4)
