"""Every agent, close to its default settings, on tasks whose best behaviour and values are known."""

import functools
import importlib
import shutil
from pathlib import Path

import envs
import gymnasium
import harness
import numpy as np
import pin
import pytest
from gymnasium import spaces

import repertory
from repertory.envs import masks
from repertory.job import agent_lookup
from repertory.workflows import preflight

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
STEPS = {
    "a2c": 12_000,
    "awr": 12_000,
    "bootstrapped-dqn": 2_000,
    "btr": 8_000,
    "ddpg": 2_500,
    "dqn": 3_000,
    "flash-sac": 3_000,
    "impala": 12_000,
    "mpo": 5_000,
    "ppo": 20_000,
    "pqn": 12_000,
    "r2d2": 10_000,
    "reinforce": 3_000,
    "sac": 4_500,
    "td3": 2_500,
}
DISCRETE = sorted(set(STEPS) - set(harness.CONTINUOUS))
TEACHER = harness.FIXTURES / "launchpad-dqn-1"
NARROW = {"hidden": [32, 32], "batch": 64, "warmup": 300}


def train(agent, env, out, steps=None, goal=None, **config):
    """With a `goal`, the run starts from parameters that do not earn that return."""
    steps = steps or STEPS[agent.partition("+")[0]]
    if agent in harness.CONTINUOUS:
        config = (harness.QUICK_FLASH_SAC if agent == "flash-sac" else NARROW) | config
    options = {"steps": steps, "eval_every": steps, "eval_episodes": 50, "config": {"agent": config}}
    run = repertory.train if goal is None else functools.partial(harness.train_from_a_bad_start, goal=goal)
    return run(agent, env, out=out, launcher="inline", **options)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", agent_lookup.AGENTS)
def test_a_users_copy_of_its_file_passes_the_checks_before_a_run(name, tmp_path):
    """Those trace the update of a user's agent, and refuse it for any error."""
    original = Path(importlib.import_module(agent_lookup.module_of(name)).__file__)
    copy, env = shutil.copy(original, tmp_path / f"my_{original.name}"), "CartPole-v1"
    env = "Pendulum-v1" if name in (*harness.CONTINUOUS, "td3-bc") else env
    data = pin.random_play(env, 600) | {"rewards": np.ones(600)} if name in harness.OFFLINE else None
    settings = {"launcher": "inline", "teacher": TEACHER if name == "dagger" else None}
    prepared = preflight.prepare(f"{copy}:make_agent", env, tmp_path, [(settings, "")], print, data)
    assert prepared.job.agent_name == f"{copy}:make_agent"


def test_none_is_left_out():
    """The offline agents learn in test_offline.py, and mappo and dagger in the tests of envs."""
    assert {*STEPS, *harness.OFFLINE, "mappo", "dagger"} == set(agent_lookup.AGENTS)


@pytest.mark.parametrize("agent", [each if each == "ppo" else slow(each) for each in DISCRETE])
def test_it_credits_a_delayed_reward_within_a_mask_and_bootstraps_at_a_time_limit(agent, tmp_path):
    assert train(agent, envs.Looping, tmp_path, discount=0.8).eval_return == 1
    masks = [[1, 1], [1, 1], [1, 0], [0, 1]]
    assert repertory.load_policy(tmp_path)([10, 11, 13, 13], mask=masks).tolist() == [-1, 0, -1, 0]
    # The last states pay 0 and 1. All the rest of their values lies beyond the time limit.
    beyond, loaded = 0.8**3 / (1 - 0.8**3), repertory.load_agent(tmp_path)
    values = [loaded.values(each, mask=masks[1:], episode=True)[-1] for each in ([10, 12, 14], [10, 13, 15])]
    errors = np.array(values) - [beyond, 1 + beyond]
    # With a memory, a sign at an episode's end is unlike one at its start, and nothing holds its value down.
    assert errors.min() > -0.3 and errors.max() < (1 if agent == "r2d2" else 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        pytest.param(each, marks=[pytest.mark.ci, pytest.mark.oldest] if each == "sac" else [])
        for each in ("a2c", "awr", "ppo", "reinforce", *harness.CONTINUOUS)
    ],
)
def test_it_finds_the_best_action_in_several_dimensions_and_bootstraps_at_a_time_limit(agent, tmp_path):
    # A clipped Gaussian's best mean is too far out until its scale has shrunk, which takes many updates.
    steps = {"a2c": 60_000, "mpo": 8_000}.get(agent)
    train(agent, envs.AimAgain, tmp_path, steps, discount=0.5)
    sides = [[-1], [1]]
    assert np.abs(envs.Aim.miss(repertory.load_policy(tmp_path)(sides), [0, 1])).max() < 0.2
    # The best policy is worth 4. One that samples its actions is worth less, but no reward is above 2.
    least = 3.4 if agent in harness.CONTINUOUS else 2.1
    assert all(least < value < 4.6 for value in repertory.load_agent(tmp_path).values(sides))


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "memory"), [("r2d2", "lstm"), ("ppo", "transformer"), ("impala", "lstm")])
def test_it_remembers(agent, memory, tmp_path):
    assert train(agent, envs.Memory, tmp_path, goal=1, memory=memory).eval_return == 1


@pytest.mark.slow
def test_a_forbidden_action_is_no_part_of_a_target_and_a_loaded_policy_needs_its_mask(tmp_path):
    train("dqn", envs.Masked, tmp_path, n_step=1)
    # The second step is worth 1.5, and the first and last rows 3. With no mask in targets, 3.5.
    assert harness.last(tmp_path, "q/value") == pytest.approx((3 + 1.5 + 3) / 3, abs=0.15)
    policy = repertory.load_policy(tmp_path)
    assert policy([0, 0, 1], mask=[[1, 1, 0], [1, 0, 1], [1, 0, 0]]).tolist() == [1, 2, 0]
    policy.reset()
    assert policy([1, 1], mask=[[1, 1, 0], [1, 0, 1]]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="needs mask="):
        policy(0)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "solved"), [("dqn+rnd", True), ("bootstrapped-dqn", True), ("dqn", False)])
def test_directed_exploration_finds_what_dithering_does_not(agent, solved, tmp_path):
    assert train(agent, envs.Chain, tmp_path, steps=8_000).eval_return == solved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "config"),
    [
        ("dqn", {"quantiles": 8, "epsilon_per_env": True}),
        ("awr", {"prioritised": True}),
        ("bootstrapped-dqn", {"prioritised": True}),
        ("reinforce", {"baseline": False}),
        ("ppo+rnd", {}),
    ],
)
def test_variants_learn(agent, config, tmp_path):
    assert train(agent, envs.Delayed, tmp_path, goal=1, **config).eval_return == 1


@pytest.mark.slow
def test_the_online_q_learning_settings_learn(tmp_path):
    config = harness.ROOT / "examples/online_q_learning.toml"
    result = harness.train_from_a_bad_start(
        "dqn", envs.Delayed, steps=3000, launcher="inline", out=tmp_path, config=config
    )
    assert result.eval_return == 1


@pytest.mark.slow
def test_a_mask_of_floats_in_the_envs_own_observation_is_not_normalised(tmp_path):
    def env():
        inner = masks.MaskInObservation(envs.Masked())
        parts = {"action_mask": spaces.Box(0, 1, (3,)), "place": spaces.Discrete(2)}
        rename = lambda obs: {"action_mask": obs["action_mask"], "place": obs["observation"]}  # noqa: E731
        return gymnasium.wrappers.TransformObservation(inner, rename, spaces.Dict(parts))

    result = train("ppo", env, tmp_path, steps=5000, goal=3)
    assert result.restarts == 0 and result.eval_return > 2.6
