"""`--wrapper`, and evaluating on another environment."""

import functools
import json
import shutil

import gymnasium
import harness
import levels
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.envs import wrappers

FILE = harness.SUPPORT / "levels.py"
LEVELS = f"{FILE}:Levels"
SHORT = {"agent.source": "rounds", "steps": 400, "eval_episodes": 2}


def returns(out):
    return {*harness.series(out, "episode_return")}, {*harness.series(out, "eval_return")}


@pytest.mark.parametrize(
    ("spec", "earned"),
    [
        ("Scaled=3", 3),
        ("Scaled=[3, 1]", 5),
        ('Scaled = {"factor": 3, "offset": 1}', 5),
        ("doubled", 2),
    ],
)
def test_json_gives_a_wrappers_arguments(spec, earned, tmp_path):
    (folder := tmp_path / "a=b:c").mkdir()
    shutil.copy(FILE, folder / "mine.py")
    make_env = harness.prepare(harness.TICKER, LEVELS, wrapper=f"{folder}/mine.py:{spec}").job.env.make_env
    (env := make_env(0)).reset()
    assert env.step(0)[1] + env.step(0)[1] == earned


def test_the_run_remembers_its_wrappers_in_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(harness.SUPPORT)
    out, wrappers = tmp_path / "run", ["--wrapper", "levels.py:Scaled=[1,1]", "--wrapper", "levels:doubled"]
    flags = [*harness.flags({name: str(value) for name, value in SHORT.items()}), "--launcher", "inline"]
    assert cli.main(["train", harness.TICKER, LEVELS, *wrappers, *flags, "--out", str(out)]) == 0
    monkeypatch.chdir(tmp_path)
    assert repertory.resume(out, steps=800, launcher="inline").env_steps >= 800
    assert returns(out) == ({6}, {6})
    for more, earned in (([], 6), (["--wrapper", "none"], 1)):
        assert cli.main(["eval", str(out), "--json", "--episodes", "1", *more]) == 0
        assert json.loads(capsys.readouterr().out)["mean_return"] == earned
    assert cli.main(["record", str(out), "--episodes", "1", "--out", "data.npz"]) == 0
    assert np.load("data.npz")["rewards"].tolist() == [2, 4]


def test_from_python_a_wrapper_may_be_a_class_or_a_function():
    given = [functools.partial(levels.Scaled, factor=3), levels.doubled]
    stored = harness.prepare(harness.TICKER, LEVELS, wrapper=given).job.run.wrapper
    assert list(map(wrappers.short_name, stored)) == [
        'levels.py:Scaled={"factor": 3}',
        "levels.py:doubled",
    ]


@pytest.mark.parametrize(
    ("env", "wrapper"),
    [
        (levels.batch, "gymnasium.wrappers.vector:ClipReward=[0,0.25]"),
        pytest.param(
            levels.jax_levels, "gymnasium.wrappers.vector:ClipReward=[0,0.25]", marks=pytest.mark.slow
        ),
        (levels.jax_levels, "gymnasium.wrappers:ClipReward=[0,0.25]"),
    ],
)
def test_batches_and_jax_environments_take_wrappers(env, wrapper, tmp_path):
    assert harness.prepare(harness.TICKER, env, wrapper=wrapper, launcher=None).job.run.launcher != "compiled"
    repertory.train(harness.TICKER, env, wrapper=wrapper, out=tmp_path, launcher="inline", **SHORT)
    training, evaluation = returns(tmp_path)
    assert min(training | evaluation) >= 1, "returns are from before the clipping"
    (made := harness.prepare(harness.TICKER, env, wrapper=wrapper).job.env.make(0)).reset()
    assert max(made.step(0)[1] for _ in range(2)) == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("module", ["gymnasium.wrappers", "gymnasium.wrappers.vector"])
def test_an_atari_game_takes_either_kind(module):
    experiment = harness.experiment(harness.TICKER, "ALE/Pong-v5", wrapper=f"{module}:ClipReward=[3,4]")
    (env := experiment.env.make(0)).reset()
    assert env.step(0)[1] == 3 and experiment.env.make_env.batched == module.endswith("vector")


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (LEVELS, {"wrapper": "gymnasium.wrappers.ClipReward"}, "Did you mean gymnasium.wrappers:ClipReward"),
        (LEVELS, {"wrapper": "gymnasium.wrappers:ClipRewards"}, "Did you mean 'ClipReward'"),
        (LEVELS, {"wrapper": f"{FILE}:Scaled={{factor: 2}}"}, "should be JSON"),
        (LEVELS, {"wrapper": f"{FILE}:Scaled"}, "Scaled fails.*'factor'"),
        (LEVELS, {"wrapper": f"{FILE}:forgets_to_return"}, "returned NoneType"),
        (LEVELS, {"wrapper": lambda env: env}, "remembers its wrappers by name"),
        (LEVELS, {"wrapper": gymnasium.wrappers.vector.ClipReward}, "is for a batch"),
        (levels.batch, {"wrapper": f"{FILE}:Scaled=2"}, "is for a single environment"),
        (levels.jax_levels, {"wrapper": levels.doubled, "launcher": "compiled"}, "cannot run a --wrapper"),
        (LEVELS, {"eval_env": "CartPole-v1"}, r"same spaces.*observation_space.*\(4,\)"),
        (LEVELS, {"eval_env_kwargs": {"size": 2}}, "same spaces"),
        (LEVELS, {"eval_env_kwargs": {"typo": 2}}, "for evaluation.*typo"),
        (levels.jax_levels, {"eval_env": LEVELS, "launcher": "compiled"}, "--eval-env runs in Python"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(env, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        repertory.train(harness.TICKER, env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_minigrid_learns_from_the_command_line(tmp_path):
    env, flags = "minigrid:MiniGrid-Empty-5x5-v0", ["--launcher", "inline", "--eval-episodes", "1"]
    flags += ["--stop-at-return", "0.9", "--eval-every", "2000"]
    wrapper = ["--wrapper", "minigrid.wrappers:ImgObsWrapper"]
    assert cli.main(["train", "ppo", env, *wrapper, *flags, "--out", str(tmp_path)]) == 0
    assert harness.result(tmp_path)["eval_return"] >= 0.9


@pytest.mark.parametrize("launcher", ["inline", pytest.param("processes", marks=pytest.mark.slow)])
def test_evaluations_are_elsewhere_and_stay_there_after_a_resume(launcher, tmp_path):
    settings = {"env_kwargs": {"level": 2}, "eval_env_kwargs": {"level": 5}, "wrapper": levels.doubled}
    repertory.train(harness.TICKER, LEVELS, out=tmp_path, launcher=launcher, **settings, **SHORT)
    repertory.resume(tmp_path, steps=800, launcher="inline")
    assert returns(tmp_path) == ({4}, {10})


def test_another_environment_does_not_get_the_training_arguments_and_may_have_no_name(tmp_path):
    settings = {"env_kwargs": {"level": 2}, "eval_env": lambda: levels.Levels(7), "launcher": "inline"}
    repertory.train(harness.TICKER, LEVELS, out=tmp_path, **settings, **SHORT)
    assert returns(tmp_path) == ({2}, {7})
    with pytest.raises(ValueError, match="eval_env has no importable name"):
        repertory.resume(tmp_path, steps=800)


@pytest.mark.slow
def test_a_compiled_run_evaluates_elsewhere(tmp_path):
    repertory.train(harness.TICKER, levels.jax_levels, out=tmp_path, eval_env_kwargs={"level": 5.0}, **SHORT)
    assert "compiled" in (tmp_path / "config.toml").read_text()
    assert (*{*harness.series(tmp_path, "info/level")}, *{*harness.series(tmp_path, "eval_info/level")}) == (
        1,
        5,
    )
