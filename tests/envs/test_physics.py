"""Brax's and Playground's physics: randomisation, curricula, reward terms, video and MuJoCo Warp."""

import functools
import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import robots

import repertory
from repertory import cli
from repertory.envs import maker
from repertory.envs.maker import EnvMaker

pytestmark = [
    pytest.mark.skipif(sys.version_info < (3, 11), reason="Brax and Playground need Python 3.11"),
    pytest.mark.slow,
    pytest.mark.timeout(600),
]
A2C = {"agent.length": 8, "agent.rollouts": 8, **harness.SMALL}


def scales():
    """A Brax environment that shows its model's mass, and pays `pay` for each of four steps."""
    from brax import envs

    class Scales(envs.Env):
        action_size, observation_size, backend = 1, 1, None

        def __init__(self):
            self.sys, self._pay = {"mass": jnp.ones(1)}, 1.0

        def reset(self, rng):
            metrics = {"reward/effort": 0.0, "success": 0.0}
            return envs.State(jnp.float32(0), self.sys["mass"], 0.0, 0.0, metrics)

        def step(self, state, action):
            time = state.pipeline_state + 1
            metrics = {"reward/effort": time, "success": 1.0 * (time == 2)}
            reward = self._pay * self.sys["mass"][0]
            return envs.State(time, self.sys["mass"], reward, 1.0 * (time == 4), metrics)

    return Scales()


def heavier(model, keys):
    return {"mass": jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=2, maxval=3))(keys)}, {
        "mass": 0
    }


def wrapped_by_brax():
    from brax.envs.wrappers import training

    keys = jax.random.split(jax.random.key(0), 16)
    return training.wrap(scales(), randomization_fn=functools.partial(heavier, keys=keys))


@pytest.mark.ci
@pytest.mark.parametrize(("env", "randomiser"), [(scales, heavier), (wrapped_by_brax, None)])
def test_each_copy_has_its_own_physics_for_a_whole_episode(env, randomiser):
    batch = EnvMaker(env, {}, randomiser=randomiser).batch(8, 0)
    masses, _ = batch.reset(seed=0)
    assert len(np.unique(masses)) == 8 and ((masses >= 2) & (masses <= 3)).all()
    for _ in range(4):
        observations, rewards, *_ = batch.step(np.zeros((8, 1), np.float32))
        assert np.array_equal(observations, masses) and np.array_equal(rewards, masses[:, 0])


@pytest.mark.parametrize("launcher", ["compiled", "inline"])
def test_a_run_is_randomised_and_sums_its_reward_terms_and_follows_a_curriculum(launcher, tmp_path):
    def pay_more(row, envs):
        if row["env_steps"] > 500:
            envs.set_attr("pay", 10.0)

    settings = {"randomise": f"{__file__}:heavier", "launcher": launcher, "eval_episodes": 50, **A2C}
    result = robots.train("a2c", f"{__file__}:scales", tmp_path, steps=6400, callback=pay_more, **settings)
    returns = harness.series(tmp_path, "episode_return")
    assert 9 < result.eval_return < 11 and 8 < returns[0] < 12 and 80 < returns[-1] < 120
    for prefix in ("", "eval_"):
        assert set(harness.series(tmp_path, f"{prefix}info/reward/effort")) == {1 + 2 + 3 + 4}
    assert {*harness.series(tmp_path, "episode_success"), *harness.series(tmp_path, "eval_success")} == {1}
    assert 9 < repertory.resume(tmp_path, steps=6500).eval_return < 11


@pytest.mark.parametrize(
    ("env", "randomise", "message"),
    [
        (scales, True, "no domain randomisation of its own"),
        (scales, "heavier", "module:name or file.py:name"),
        (scales, "operator:add", "The function of --randomise"),
        (wrapped_by_brax, f"{__file__}:heavier", "randomises it already"),
        ("CartPole-v1", f"{__file__}:heavier", "for Brax's and Playground's environments"),
    ],
)
def test_a_randomisation_that_cannot_work_is_refused(env, randomise, message):
    with pytest.raises(ValueError, match=message):
        harness.prepare("a2c", env, randomise=randomise)


def test_playgrounds_registered_randomisation_is_the_default():
    assert maker.find_env("playground/Go1JoystickFlatTerrain").randomiser.__name__ == "domain_randomize"
    assert maker.find_env("playground/CheetahRun").randomiser is None


def lighter_poles(model, keys):
    """As Playground's own functions are written."""
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=0.1))(keys)
    in_axes = jax.tree.map(lambda leaf: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), in_axes


def test_real_physics_differs_between_copies():
    def spread(randomiser):
        batch = EnvMaker(maker.find_env("playground/CartpoleBalance"), {}, randomiser=randomiser).batch(4, 0)
        before, _ = batch.reset(seed=0)
        after = batch.step(np.ones((4, 1), np.float32))[0]
        return np.ptp(after[:, 3] - before[:, 3])  # The cart's acceleration under one force.

    assert spread(lighter_poles) > 10 * spread(None)


def test_warp_trains_and_resumes(tmp_path):
    kwargs = {"impl": "warp", "episode_length": 10}
    settings = {"launcher": "compiled", "env_kwargs": kwargs, "eval_episodes": 4, **A2C}
    result = robots.train("a2c", "playground/CartpoleBalance", tmp_path, steps=256, **settings)
    assert 5 < result.eval_return <= 10 and set(harness.series(tmp_path, "episode_length")) == {10}
    assert repertory.resume(tmp_path, steps=512).env_steps >= 512


def test_a_video_shows_the_robot_move(tmp_path):
    import av

    settings = {"launcher": "compiled", "env_kwargs": {"episode_length": 20}, **A2C}
    robots.train("a2c", "playground/CartpoleSwingup", tmp_path / "run", steps=64, **settings)
    words = ["eval", tmp_path / "run", "--episodes", 1, "--video", tmp_path / "a.mp4"]
    done = harness.python("-m", "repertory", *words)
    if "OpenGL" in done.stderr:
        pytest.skip("this machine has no OpenGL")
    assert done.returncode == 0, done.stderr
    with av.open(tmp_path / "a.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert len(frames) > 5 and frames[0].std() > 5 and not np.array_equal(frames[0], frames[-1])


@pytest.mark.parametrize(
    ("env", "is_masked"),
    [
        ("jumanji/Snake-v1", True),
        ("jumanji/Sudoku-very-easy-v0", True),
        ("craftax/Craftax-Classic-Symbolic-v1", False),
    ],
)
def test_jumanji_and_craftax_train_by_id(env, is_masked, tmp_path):
    assert (
        cli.main(["train", "a2c", env, "--steps", "512", "--eval-episodes", "0", "--out", str(tmp_path)]) == 0
    )
    assert harness.trained_digest(tmp_path)
    assert (
        "action_mask" in getattr(repertory.load_policy(tmp_path).observation_space, "spaces", ())
    ) == is_masked


def test_jumanjis_time_limit_is_no_termination():
    env = EnvMaker(maker.find_env("jumanji/Snake-v1"), {"time_limit": 1})(0)
    observation, _ = env.reset(seed=0)
    assert env.step(int(np.argmax(observation["action_mask"])))[2:4] == (False, True)
