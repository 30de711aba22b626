"""Recording a policy, and learning from the recording alone."""

import functools
import importlib.util

import envs
import harness
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory import cli


def aiming(count, noise=0.0):
    """One-step episodes of Aim. Each action is the best one, or with chance `noise` a random one."""
    random, space = np.random.default_rng(0), envs.Aim.action_space
    sides = random.integers(2, size=count)
    at_random = random.uniform(space.low, space.high, (count, 3))
    actions = np.where(random.random((count, 1)) < noise, at_random, envs.Aim.best[sides])
    rewards = -np.sum(envs.Aim.miss(actions, sides) ** 2, axis=1)
    return {
        "observations": 99 + 2.0 * sides,
        "actions": actions,
        "rewards": rewards,
        "terminals": np.ones(count),
    }


def worst_miss(out):
    policy = repertory.load_policy(out)
    return max(np.abs(envs.Aim.miss(policy([99 + 2 * side]), side)).max() for side in (0, 1))


def test_bc_copies_actions_with_no_actors_in_epochs_with_validation(tmp_path):
    result = repertory.train("bc", envs.Aim, dataset=aiming(1000), epochs=43, launcher="inline", out=tmp_path)
    assert worst_miss(tmp_path) < 0.05 and result.eval_return > -0.01
    assert (result.env_steps, result.updates) == (0, 303), "43 x 900 / 128, rounded up"
    assert {node["role"] for node in harness.nodes(tmp_path)} == {"learner", "replay", "evaluator"}
    losses = [row["validation_loss"] for row in harness.metrics(tmp_path) if "validation_loss" in row]
    assert len(losses) > 10 and losses[-1] < losses[0] - 0.5
    assert harness.last(tmp_path, "epoch") == pytest.approx(43, abs=0.2)


@pytest.mark.slow
def test_offline_awr_prefers_the_better_half_of_the_data_where_bc_cannot(tmp_path):
    for agent in ("bc", "awr"):
        options = {
            "dataset": aiming(2000, noise=0.5),
            "steps": 800,
            "launcher": "inline",
            "out": tmp_path / agent,
        }
        repertory.train(agent, envs.Aim, **options)
    assert worst_miss(tmp_path / "awr") < 0.75 * worst_miss(tmp_path / "bc")


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "launcher"), [("iql", "inline"), ("td3-bc", "processes")])
def test_it_finds_the_best_action_in_random_data(agent, launcher, tmp_path):
    config = {"agent": {"hidden": [64, 64], "learning_rate": 2e-3, "target_rate": 0.05}}
    options = {"steps": 1500, "launcher": launcher, "config": config}
    repertory.train(agent, envs.Aim, dataset=aiming(2000, noise=1), out=tmp_path, **options)
    assert worst_miss(tmp_path) < 0.25, "cloning this data misses by 0.5"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "continuous", "name"), [("iql", False, "value/mean"), ("td3-bc", True, "critic/value")]
)
def test_its_values_bootstrap_at_a_time_limit_alone(agent, continuous, name, tmp_path):
    random, ones = np.random.default_rng(0), np.ones((500, 1))
    actions = random.uniform(-1, 1, (500, 2)) if continuous else random.integers(2, size=500)
    data = {"observations": ones, "next_observations": ones, "actions": actions, "rewards": ones}
    config = {"agent": {"hidden": [16], "learning_rate": 5e-3, "target_rate": 0.1, "discount": 0.5}}
    env = functools.partial(envs.Constant, continuous=continuous)
    for ending, value in [("terminals", 1), ("timeouts", 2)]:
        dataset, out = {**data, "terminals": 0 * ones, ending: ones}, tmp_path / ending
        repertory.train(agent, env, dataset=dataset, steps=800, launcher="inline", out=out, config=config)
        assert harness.last(out, name) == pytest.approx(value, rel=0.03)
    if agent == "td3-bc":  # Validation measures the actor too, whether or not it is due for an update.
        assert harness.last(out, "validation/actor/cloning") == pytest.approx(1 / 3, rel=0.25)


@pytest.mark.slow
def test_with_no_env_it_trains_and_its_rate_follows_the_validation_loss(tmp_path, capsys):
    random = np.random.default_rng(0)  # Noise, which can only be learned by heart.
    data = {"observations": random.normal(size=(60, 4)), "actions": random.integers(2, size=60)}
    config = {"schedule": "plateau", "patience": 1, "hidden": [32]}
    result = repertory.train(
        "bc", dataset=data, steps=1600, launcher="inline", out=tmp_path, config={"agent": config}
    )
    losses = [row["validation_loss"] for row in harness.metrics(tmp_path) if "validation_loss" in row]
    assert (
        result.eval_return is None
        and abs(losses[1] - losses[0]) > 1e-3
        and abs(losses[-1] - losses[-2]) < 1e-4
    )
    assert cli.main(["eval", str(tmp_path)]) == 2 and "Give --env" in capsys.readouterr().err
    assert cli.main(["eval", str(tmp_path), "--env", "CartPole-v1", "--episodes", "2"]) == 0


def nested():
    parts = {
        "a": spaces.Discrete(3, start=5),
        "b": spaces.Tuple([spaces.Box(0, 1, (2,), np.float64), spaces.MultiBinary(2)]),
    }
    return envs.Random(spaces.Dict(parts), spaces.Box(np.float32([0, -3]), np.float32([1, 7])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "observations"),
    [
        (nested, {"observations/a", "observations/b/0", "observations/b/1"}),
        (envs.Masked, {"observations", "action_masks"}),
    ],
)
def test_a_recording_has_the_envs_own_values_and_trains_bc(env, observations, tmp_path, capsys):
    teacher, file = tmp_path / "teacher", tmp_path / "new folder/demos"
    options = {"steps": 1, "launcher": "inline", "eval_episodes": 0, **harness.SMALL}
    repertory.train("a2c", env, out=teacher, **options)
    words = [str(teacher), "--episodes", "13", "--max-steps", "4", "--sample"]
    assert cli.main(["record", *words, "--out", str(file)]) == 0
    assert cli.main(["record", *words, "--out", str(file)]) == 2 and "--overwrite" in capsys.readouterr().err
    with np.load(file) as data:
        steps = {"actions", "rewards", "terminals", "timeouts", "repertory_format", "repertory_spaces"}
        assert set(data) == steps | observations | {f"next_{name}" for name in observations}
        ends = data["terminals"] | data["timeouts"]
        assert ends.sum() == 13 == data["timeouts" if env is nested else "terminals"].sum()
        assert all(map(env().action_space.contains, data["actions"]))
        for name in observations:
            np.testing.assert_array_equal(data[f"next_{name}"][:-1][~ends[:-1]], data[name][1:][~ends[:-1]])
        assert env is not nested or (
            data["observations/a"].min() == 5 and data["observations/b/0"].dtype == float
        )
        assert (data["rewards"] == (1 if env is nested else data["actions"])).all()
    assert repertory.train("bc", dataset=file, out=tmp_path / "bc", **{**options, "steps": 16}).updates == 16
    assert (
        repertory.load_policy(tmp_path / "bc").observation_space
        == repertory.load_policy(teacher).observation_space
    )


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(name, harness.ROOT / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_trainer_alone_fits_a_line_and_leaves_the_fixed_parameter():
    slope, intercept = example("supervised_fit").fit()
    assert slope == pytest.approx(3, abs=0.05) and intercept == 1


@pytest.mark.slow
def test_meta_imitation_adapts_to_unseen_tasks_better_for_its_inner_loop(tmp_path):
    meta, plain = (example("meta_imitation").error(each, tmp_path / str(each)) for each in (True, False))
    assert meta < plain / 3
