"""A callback changes the actors' environments. The return of `Levels` shows the level that an episode had."""

import os
import signal

import gymnasium
import harness
import levels
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.envs import curriculum
from repertory.store import curriculum_file

LEVELS = f"{harness.SUPPORT / 'levels.py'}:Levels"
ROUNDS = {"agent.source": "rounds", "eval_episodes": 2}


def once(change, after=200):
    """A callback that makes one change, and stops the run once ten more rows have had episodes."""
    rows_since = []

    def callback(row, envs):
        if row["env_steps"] >= after and "episode_return" in row:
            rows_since.append(row)
            if len(rows_since) == 1:
                change(envs)
        return len(rows_since) > 10

    return callback


def to_five(envs):
    envs.set_attr("level", 3)
    envs.call("raise_level", 1, times=2)


def check_change_then_resume(env, tmp_path, name="episode_return", change=to_five, **settings):
    result = repertory.train(
        harness.TICKER, env, out=tmp_path, steps=40_000, callback=once(change), **settings
    )
    before = harness.series(tmp_path, name)
    assert (before[0], before[-1]) == (1, 5) and before == sorted(before)
    repertory.resume(tmp_path, steps=result.env_steps + 1000)
    assert set(harness.series(tmp_path, name)[len(before) :]) == {5}


@pytest.mark.parametrize("launcher", ["inline", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_change_reaches_every_actor_and_survives_a_resume_and_the_evaluator_keeps_its_level(
    launcher, tmp_path
):
    check_change_then_resume(LEVELS, tmp_path, launcher=launcher, actors=2, **ROUNDS)
    assert set(harness.series(tmp_path, "eval_return")) == {1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"launcher": "inline", "agent.source": "replay"},
        {"launcher": "inline", "wrapper": "gymnasium.wrappers:TimeLimit=9"},
    ],
    ids=str,
)
def test_it_does_so_in_other_kinds_of_run(settings, tmp_path):
    check_change_then_resume(LEVELS, tmp_path, **ROUNDS | settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_it_reaches_the_members_of_a_batch(kind, tmp_path):
    kwargs = {"kind": kind, "junk": False}
    check_change_then_resume(levels.batch, tmp_path, launcher="inline", env_kwargs=kwargs, **ROUNDS)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["compiled", "inline"])
def test_it_sets_the_params_of_a_jax_environment(launcher, tmp_path):
    check_change_then_resume(
        levels.jax_levels,
        tmp_path,
        "info/level",
        lambda envs: envs.set_attr("level", 5),
        launcher=launcher,
        **ROUNDS,
    )
    assert set(harness.series(tmp_path, "eval_info/level")) == {1}


@pytest.mark.slow
def test_an_actor_that_is_replaced_has_the_change_from_its_first_episode(tmp_path):
    killed, later = [], []

    def callback(row, envs):
        if not curriculum_file.exists(tmp_path):
            to_five(envs)
        elif row.get("episode_return") == 5 and not killed:
            killed.append(harness.pid(tmp_path, "actor"))
            os.kill(killed[0], signal.SIGKILL)
        elif killed and "episode_return" in row:
            later.append(row)
        return bool(later) and later[-1]["info/pid"] == harness.pid(tmp_path, "actor") != killed[0]

    result = repertory.train(
        harness.TICKER, LEVELS, out=tmp_path, steps=10**8, actors=1, callback=callback, inference="learner"
    )
    assert result.restarts == 1 and {row["episode_return"] for row in later} == {5}


@pytest.mark.slow
def test_compiled_seeds_of_a_sweep_each_have_their_own_params(tmp_path):
    def callback(row, envs):
        if row["run"] == "seed=1":
            envs.set_attr("level", 5)

    runs = repertory.sweep(
        harness.TICKER, levels.jax_levels, seeds=2, out=tmp_path, steps=800, callback=callback, **ROUNDS
    )
    assert [harness.last(run.out, "info/level") for run in runs] == [1, 5]


def test_the_command_line_takes_a_callback(tmp_path):
    (tmp_path / "plan.py").write_text("def harder(row, envs):\n    envs.set_attr('level', 4)\n")
    flags = ["--callback", f"{tmp_path}/plan.py:harder", "--launcher", "inline", "--steps", "400"]
    assert cli.main(["train", harness.TICKER, LEVELS, *flags, "--out", str(tmp_path / "run")]) == 0
    assert set(harness.series(tmp_path / "run", "episode_return")) == {4}
    assert len(curriculum_file.read(tmp_path / "run").changes) == 1


def test_a_second_argument_with_a_default_stays_the_callbacks_own(tmp_path):
    seen = []
    repertory.train(
        harness.TICKER,
        LEVELS,
        out=tmp_path,
        launcher="inline",
        steps=40,
        callback=lambda row, to=seen: to.append(row),
    )
    assert seen


@pytest.mark.parametrize(
    ("env", "change", "message"),
    [
        (LEVELS, lambda envs: envs.set_attr("levle", 2), "no public attribute 'levle'. Did you mean 'level'"),
        (LEVELS, lambda envs: envs.call("__init__"), "no public method"),
        (LEVELS, lambda envs: envs.set_attr("level", object()), "object is not plain data"),
        (LEVELS, lambda envs: envs.set_attr("level", [0.5] * 10**6), "1,000,000 bytes"),
        (levels.jax_levels, lambda envs: envs.call("reset"), "compiled launcher"),
        (levels.jax_levels, lambda envs: envs.set_attr("levle", 2), "Did you mean 'level'"),
        (levels.jax_levels, lambda envs: envs.set_attr("level", [1, 2]), r"shape \(\)"),
        (levels.jax_levels, lambda envs: envs.set_attr("size", 2), "needs its value in order to compile"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused_and_not_kept(env, change, message, tmp_path):
    job = harness.prepare(harness.TICKER, env).job
    with pytest.raises(ValueError, match=message):
        change(repertory.ActorEnvs(job.__class__(**{**vars(job), "out": tmp_path})))
    assert not list(tmp_path.iterdir())


def test_each_change_is_made_once_on_the_layer_that_has_it_and_keeps_its_type():
    env = levels.Scaled(gymnasium.wrappers.TimeLimit(levels.Levels(), 9), 1)
    made = [
        curriculum.Change(0, "factor", 3),
        curriculum.Change(2, "raise_level", args=[1]),
        curriculum.Change(3, "shape", (3, 4)),
    ]
    follower = curriculum.ChangeApplier([env, env])
    assert [follower.catch_up(curriculum.encode(made[:count])) for count in (2, 2, 3)] == [True, False, True]
    assert (env.factor, env.unwrapped.level, env.unwrapped.shape) == (3, 2, (3, 4))
    with pytest.raises(RuntimeError, match=r"'raise_level' fails.*env-changes.json"):
        follower.catch_up(curriculum.encode([curriculum.Change(4, "raise_level", args=[])]))


def test_values_arrive_with_their_own_types():
    env, plain = levels.Levels(), [{0: 0.5, (1, 2): None}, [(1, 2)], {"$tuple": "text"}, {"a": (1,)}]
    sent = [curriculum.Change(0, "level", plain), curriculum.Change(1, "junk", np.uint8([[1, 2]]))]
    curriculum.ChangeApplier([env]).catch_up(curriculum.encode(curriculum.decode(curriculum.encode(sent))))
    assert env.level == plain and env.junk.dtype == np.uint8 and env.junk.tolist() == [[1, 2]]
