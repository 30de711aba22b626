"""Every agent on its default settings, on tasks whose best behaviour is known."""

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
    "ddpg": 2_500,
    "dqn": 3_000,
    "flash-sac": 3_000,
    "impala": 12_000,
    "mappo": 12_000,
    "mpo": 5_000,
    "ppo": 12_000,
    "pqn": 12_000,
    "r2d2": 10_000,
    "reinforce": 3_000,
    "sac": 4_500,
    "td3": 2_500,
}


def train(agent, env, out, steps=None, where=None, goal=None, **config):
    """With a `goal`, the run starts from parameters that do not earn that return."""
    steps = steps or STEPS[agent]
    config = {**harness.QUICK_FLASH_SAC, **config} if agent == "flash-sac" else config
    options = {"steps": steps, "eval_every": steps, "eval_episodes": 50, "config": {"agent": config}}
    run = repertory.train if goal is None else functools.partial(harness.train_from_a_bad_start, goal=goal)
    return run(agent, env, out=out, **(where or {"launcher": "inline"}), **options)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", agent_lookup.AGENTS)
def test_a_users_copy_of_its_file_passes_the_checks_before_a_run(name, tmp_path):
    """Those trace the update of a user's agent, and refuse it for any error."""
    original = Path(importlib.import_module(agent_lookup.module_of(name)).__file__)
    copy, env = shutil.copy(original, tmp_path / f"my_{original.name}"), "CartPole-v1"
    env = "Pendulum-v1" if name in (*harness.CONTINUOUS, "td3-bc") else env
    data = pin.random_play(env, 600) | {"rewards": np.ones(600)} if name in harness.OFFLINE else None
    prepared = preflight.prepare(
        f"{copy}:make_agent", env, tmp_path, [({"launcher": "inline"}, "")], print, data
    )
    assert prepared.job.agent_name == f"{copy}:make_agent"


def test_none_is_left_out():
    assert {*STEPS, *harness.OFFLINE} == set(agent_lookup.AGENTS)  # Those are in test_offline.


@pytest.mark.parametrize(
    "agent",
    [
        "a2c",
        "awr",
        "bootstrapped-dqn",
        "impala",
        "reinforce",
        "dqn",
        "ppo",
        *map(slow, ["mappo", "pqn", "r2d2"]),
    ],
)
def test_it_credits_a_delayed_reward(agent, tmp_path):
    assert train(agent, envs.Delayed, tmp_path, goal=1).eval_return == 1


@pytest.mark.parametrize(("agent", "steps"), [("ddpg", 1400), ("mpo", 2400), ("sac", 1400), ("td3", 1400)])
def test_it_soon_moves_towards_the_best_action(agent, steps, tmp_path):
    # The middle of the action space, where a policy starts, earns -0.625.
    assert train(agent, functools.partial(envs.Aim, 0.0), tmp_path, steps).eval_return > -0.35


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["a2c", "awr", "impala", "ppo", "reinforce", *harness.CONTINUOUS])
def test_it_finds_the_best_action_in_several_dimensions(agent, tmp_path):
    # A clipped Gaussian's best mean is too far out until its scale has shrunk, which takes many updates.
    steps = {"a2c": 60_000, "impala": 60_000, "mpo": 8_000}.get(agent)
    train(agent, functools.partial(envs.Aim, 0.0), tmp_path, steps)
    policy = repertory.load_policy(tmp_path)
    for side in (0, 1):
        assert np.abs(envs.Aim.miss(policy([2 * side - 1]), side)).max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("agent", sorted(set(STEPS) - {"dqn", "ppo", "sac"}))  # Those are in test_probes.
def test_its_values_bootstrap_at_a_time_limit(agent, tmp_path):
    continuous = agent in harness.CONTINUOUS
    env = functools.partial(envs.Constant, length=2, terminated=False, truncated=True, continuous=continuous)
    plain = {"normalise_returns": False} if agent in ("a2c", "awr", "impala", "mappo", "reinforce") else {}
    plain.update({"target_rate": 0.05, "hidden": [32]} if agent in ("ddpg", "td3") else {})
    train(agent, env, tmp_path, discount=0.5, **plain)
    logged = {name: value for row in harness.metrics(tmp_path) for name, value in row.items()}
    (value,) = (logged[name] for name in logged if name.endswith("/value") and name != "alpha/value")
    assert value * logged.get("reward_divisor", 1) == pytest.approx(2.0, rel=0.08)


@pytest.mark.parametrize(
    ("agent", "memory"),
    [
        ("r2d2", "lstm"),
        slow("ppo", "transformer"),
        *(slow(a, "lstm") for a in ("a2c", "impala", "ppo")),
        slow("a2c", "transformer"),
    ],
)
def test_it_remembers(agent, memory, tmp_path):
    assert train(agent, envs.Memory, tmp_path, goal=1, memory=memory).eval_return == 1


@pytest.mark.parametrize(
    "agent", ["dqn", *map(slow, ["a2c", "bootstrapped-dqn", "pqn", "r2d2", "reinforce"])]
)
def test_it_honours_an_action_mask(agent, tmp_path):
    train(agent, envs.Masked, tmp_path, goal=3, **{"n_step": 1} if agent == "dqn" else {})
    policy = repertory.load_policy(tmp_path)
    assert policy([0, 0, 1], mask=[[1, 1, 0], [1, 0, 1], [1, 0, 0]]).tolist() == [1, 2, 0]
    policy.reset()
    assert policy([1, 1], mask=[[1, 1, 0], [1, 0, 1]]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="needs mask="):
        policy(0)
    if agent == "dqn":
        # The second step is worth 1.5, and the first and last rows 3. With no mask in targets, 3.5.
        assert harness.last(tmp_path, "q/value") == pytest.approx((3 + 1.5 + 3) / 3, abs=0.15)
        done = harness.python("-m", "repertory", "eval", tmp_path)
        assert done.returncode == 0 and "Return" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("agent", "solved"), [slow("dqn+rnd", True), slow("bootstrapped-dqn", True), slow("dqn", False)]
)
def test_directed_exploration_finds_what_dithering_does_not(agent, solved, tmp_path):
    assert train(agent, envs.Chain, tmp_path, steps=8_000).eval_return == solved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "config"),
    [
        ("dqn", {"quantiles": 8}),
        ("dqn", {"epsilon_per_env": True}),
        ("awr", {"prioritised": True}),
        ("bootstrapped-dqn", {"prioritised": True}),
        ("reinforce", {"baseline": False}),
        ("ppo+rnd", {}),
    ],
)
def test_variants_learn(agent, config, tmp_path):
    steps = STEPS[agent.partition("+")[0]]
    assert train(agent, envs.Delayed, tmp_path, steps, goal=1, **config).eval_return == 1


@pytest.mark.slow
def test_the_online_q_learning_settings_learn(tmp_path):
    config = harness.ROOT / "examples/online_q_learning.toml"
    result = harness.train_from_a_bad_start(
        "dqn", envs.Delayed, steps=3000, launcher="inline", out=tmp_path, config=config
    )
    assert result.eval_return == 1


@pytest.mark.parametrize(
    "agent", [slow("reinforce"), slow("impala"), slow("pqn"), slow("r2d2"), slow("dqn+rnd")]
)
def test_each_kind_of_source_learns_across_processes(apart, agent, tmp_path):
    steps = STEPS[agent.partition("+")[0]]
    assert train(agent, envs.Delayed, tmp_path, steps, apart, goal=1).eval_return == 1


@pytest.mark.slow
def test_a_mask_of_floats_in_the_envs_own_observation_is_not_normalised(tmp_path):
    def env():
        inner = masks.MaskInObservation(envs.Masked())
        parts = {"action_mask": spaces.Box(0, 1, (3,)), "place": spaces.Discrete(2)}
        rename = lambda obs: {"action_mask": obs["action_mask"], "place": obs["observation"]}  # noqa: E731
        return gymnasium.wrappers.TransformObservation(inner, rename, spaces.Dict(parts))

    result = train("ppo", env, tmp_path, steps=5000, goal=3)
    assert result.restarts == 0 and result.eval_return > 2.6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "best"),
    [(spaces.MultiDiscrete([2, 4], start=[1, 0]), [1, 3]), (spaces.MultiBinary(3), [1, 0, 1])],
)
def test_it_learns_several_choices_at_once(space, best, tmp_path):
    class Choices(envs.Constant):
        def __init__(self):
            self.action_space = space

        def step(self, action):
            return np.ones(1, np.float32), np.mean(action == best), True, False, {}

    assert train("a2c", Choices, tmp_path, goal=1).eval_return == 1
