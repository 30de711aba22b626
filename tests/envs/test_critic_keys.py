"""Keys of the observation that critics see, and that no policy does."""

import functools
import json
import sys

import haiku as hk
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import robots

import repertory
from repertory import cli
from repertory.agents import ppo, sac
from repertory.core import Agent, Context, Policy, Queue, Report, distrax, network_checks, torso
from repertory.job import agent_lookup
from repertory.loops import fused_update

ENV = f"{robots.__file__}:Privileged"
SIDES = np.float32([[-1], [1]])
ONLINE = sorted(set(agent_lookup.AGENTS) - {*harness.OFFLINE, "dagger"})
WITH_A_CRITIC = {*harness.CONTINUOUS, "a2c", "awr", "impala", "mappo", "ppo", "reinforce"}


def update_reads(experiment):
    """Whether the update depends on `privileged_state`, and on `state`, of its batch."""
    agent, key = experiment.agent, jax.random.key(0)
    state, inputs = experiment.state_shapes, fused_update.blank_inputs(experiment, {})
    batch = jax.eval_shape(experiment.items.window, inputs.items, inputs.offsets, inputs.importance)

    def update(batch, state):
        return agent.update(state, {"experience": batch}, Context(), key)[1].metrics

    return network_checks.needed_inputs(update, batch, state)[:2]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ONLINE)
def test_every_critic_reads_them_and_every_policy_passes_the_check(agent):
    kwargs = {"continuous": agent in harness.CONTINUOUS}
    experiment = harness.experiment(agent, ENV, env_kwargs=kwargs)
    assert experiment.env.critic_keys == ("privileged_state",)
    assert update_reads(experiment) == [agent in WITH_A_CRITIC, True]


def own_actor_critic(task, config=ppo.Config()):
    def network(obs):
        x = jnp.concatenate(jax.tree.leaves(obs), axis=1)
        return distrax.Categorical(hk.Linear(2)(x)), hk.Linear(1)(x)[:, 0]

    return ppo.make_agent(task, config, network=network)


def own_actor_and_critic(task, config=sac.Config()):  # noqa: B008
    def actor(obs):
        mean = hk.Linear(1)(torso(task.observation_space, obs, [8]))
        return distrax.MultivariateNormalDiag(mean, jnp.ones_like(mean))

    def critic(obs, action):
        return hk.Linear(2)(jnp.concatenate([torso(task.observation_space, obs, [8]), action], axis=1))

    return sac.make_agent(task, config, actor=actor, critic=critic)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {"agent.memory": "lstm", "agent.shared": True}),
        (own_actor_critic, {}),
        (own_actor_and_critic, {"env_kwargs": {"continuous": True}}),
    ],
)
def test_so_it_is_with_memory_and_with_a_users_own_networks(agent, settings):
    assert update_reads(harness.experiment(agent, ENV, **settings)) == [True, True]


def test_a_policy_that_reads_one_is_refused_even_through_its_memory():
    def peeking(task):
        def act(params, carry, obs, context, key):
            return (carry > 0).astype(int), obs["privileged_state"][:, 0], ()

        return Agent(
            sources={"experience": Queue(length=2, batch=2)},
            policy=Policy(act, lambda count, key: jnp.zeros(count)),
            init=lambda key: 0.0,
            update=lambda state, batches, context, key: (state, Report()),
            publish=lambda state: state,
        )

    with pytest.raises(ValueError, match=r"depend on .*privileged_state.*--critic-keys none"):
        harness.prepare(peeking, ENV)
    assert harness.prepare(peeking, ENV, critic_keys="none").job.run.critic_keys == ()


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [("critic", "auto", ("critic",)), ("map", "auto", ()), ("map", "map", ("map",))],
)
def test_the_usual_names_are_the_default(key, given, expected):
    said = []
    job = harness.prepare("a2c", ENV, said.append, env_kwargs={"key": key}, critic_keys=given).job
    assert job.run.critic_keys == expected and ("Only critics see" in " ".join(said)) == bool(expected)


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (ENV, "privileged", "no key of the observations.*'privileged_state'"),
        (ENV, "state,privileged_state", "the policy needs one"),
        ("CartPole-v1", "state", "not a Dict"),
    ],
)
def test_wrong_keys_are_refused(env, keys, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare("ppo", env, critic_keys=keys)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("privileged")
    robots.train("a2c", ENV, out, steps=4000, **harness.SMALL, **{"agent.learning_rate": 0.01})
    return out


def test_a_saved_policy_needs_none_and_ignores_any(trained):
    policy = repertory.load_policy(trained)
    assert json.loads((trained / "policy/policy.json").read_text())["format"] == 5
    assert list(policy.observation_space) == ["state"] and policy({"state": SIDES}).tolist() == [0, 1]
    assert policy({"state": SIDES, "privileged_state": -SIDES}).tolist() == [0, 1]


def test_a_saved_policy_can_be_called_under_jit_and_vmap(trained):
    policy = repertory.load_policy(trained)
    assert jax.jit(policy)({"state": SIDES}).tolist() == [0, 1]
    assert jax.vmap(policy)({"state": np.stack([SIDES, -SIDES])}).tolist() == [[0, 1], [1, 0]]


def test_a_loaded_agents_critic_asks_for_them(trained):
    agent = repertory.load_agent(trained)
    values = functools.partial(dict, state=SIDES)
    assert not np.allclose(*(agent.values(values(privileged_state=each)) for each in (SIDES, -3 * SIDES)))
    with pytest.raises(ValueError, match="critic needs the observation's privileged_state"):
        agent.values(values())


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="jax2onnx needs Python 3.11")
def test_exports_take_only_what_the_robot_has(trained, tmp_path):
    import onnxruntime

    for name in ("policy.jax", "policy.onnx"):
        assert cli.main(["export", str(trained), "--out", str(tmp_path / name)]) == 0
    assert np.asarray(repertory.load_export(tmp_path / "policy.jax").call({"state": SIDES})).tolist() == [
        0,
        1,
    ]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (given,) = session.get_inputs()
    assert given.name.endswith("state") and "privileged" not in given.name
    assert session.run(None, {given.name: SIDES})[0].tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "least", "most"), [("auto", 0.3, 0.7), ("none", 1, 1)])
def test_only_a_policy_that_may_see_the_key_learns_from_it(keys, least, most, tmp_path):
    settings = {"env_kwargs": {"tells": False, "masked": True}, "agent.learning_rate": 0.01, **harness.SMALL}
    result = robots.train("a2c", ENV, tmp_path, steps=4000, eval_episodes=100, critic_keys=keys, **settings)
    assert least <= result.eval_return <= most
    assert repertory.resume(tmp_path, steps=4200).env_steps >= 4200


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_a_student_learns_a_privileged_teachers_actions(continuous, tmp_path):
    kwargs, teacher = {"continuous": continuous}, tmp_path / "teacher"
    settings = {"env_kwargs": kwargs, "eval_episodes": 50, "steps": 6000, **harness.SMALL}
    taught = robots.train(
        "a2c", ENV, teacher, critic_keys="none", **settings, **{"agent.learning_rate": 0.01}
    )
    result = harness.train_from_a_bad_start(
        "dagger", ENV, out=tmp_path / "student", teacher=teacher, launcher="inline", **settings
    )
    assert result.eval_return == taught.eval_return == 1
    assert list(repertory.load_policy(tmp_path / "student").observation_space) == ["state"]
    with pytest.raises(ValueError, match="a student that started from it would too"):
        robots.train("dagger", ENV, tmp_path / "warm", teacher=teacher, init_from=teacher, **settings)


def test_a_teacher_must_be_given_and_must_fit(trained):
    with pytest.raises(ValueError, match="--teacher"):
        harness.prepare("dagger", ENV)
    with pytest.raises(ValueError, match=r"cannot be this run's teacher. It takes .*state"):
        harness.prepare("dagger", "CartPole-v1", teacher=trained)
    with pytest.raises(ValueError, match="Its actions are Discrete"):
        harness.prepare("dagger", ENV, teacher=trained, env_kwargs={"continuous": True})
