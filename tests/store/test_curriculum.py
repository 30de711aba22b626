"""A callback changes the actors' environments. The return of `Levels` shows the level that an episode had."""

import functools
import os
import shutil
import signal

import gymnasium
import harness
import launching
import levels
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.envs import curriculum
from repertory.store import curriculum_file
from repertory.store.callback import Caller

LEVELS = f"{harness.SUPPORT / 'levels.py'}:Levels"
ROUNDS = {"agent.source": "rounds", "eval_episodes": 2}


def once(change, after=200, has_arrived=lambda row: True):
    """A callback that makes one change, and stops the run once ten more rows have had episodes.

    Under load, the callback can get all ten at once, before the change `has_arrived` at the actors.
    """
    rows_since = []

    def callback(row, envs):
        if row["env_steps"] >= after and "episode_return" in row:
            rows_since.append(row)
            if len(rows_since) == 1:
                change(envs)
        return len(rows_since) > 10 and has_arrived(row)

    return callback


def to_five(envs):
    envs.set_attr("level", 3)
    envs.call("raise_level", 1, times=2)


def check_change_then_resume(env, tmp_path, name="episode_return", change=to_five, **settings):
    callback = once(change, has_arrived=lambda row: row.get(name) == 5)
    result = repertory.train(harness.TICKER, env, out=tmp_path, steps=40_000, callback=callback, **settings)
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


def annotated(row, actors: "repertory.ActorEnvs | None" = None):
    row["got"].append(actors)


@pytest.mark.parametrize(
    ("callback", "gets_envs"),
    [
        (lambda row, anything: row["got"].append(anything), True),
        (lambda row, envs=None: row["got"].append(envs), True),
        (lambda row, trial=7, *, envs=None: row["got"].append(envs), True),
        (lambda row, envs=None, /: row["got"].append(envs), True),
        (annotated, True),
        (lambda row, trial=7: row["got"].append(trial), False),
        (functools.partial(lambda row, envs: row["got"].append(envs), envs=7), False),
    ],
)
def test_an_argument_gets_the_environments_if_it_is_named_so_or_has_no_default(callback, gets_envs):
    caller, got = Caller(0, callback).follow(None), []
    caller.hear({"got": got})
    assert [type(each) for each in got] == [repertory.ActorEnvs if gets_envs else int]
    assert (caller.curriculum is not None) == gets_envs


@pytest.mark.parametrize("callback", [lambda: None, lambda row, envs, more: None])
def test_a_callback_that_cannot_be_called_is_refused_at_the_start(callback):
    with pytest.raises(ValueError, match=r"should take \(row\) or \(row, envs\)"):
        Caller(0, callback)


def test_a_change_that_is_refused_ends_the_run_with_status_1_since_it_had_started(tmp_path, capsys):
    (tmp_path / "typo.py").write_text("def harder(row, envs=None):\n    envs.set_attr('levle', 4)\n")
    flags = ["--callback", f"{tmp_path}/typo.py:harder", "--launcher", "inline", "--steps", "400"]
    assert cli.main(["train", harness.TICKER, LEVELS, *flags, "--out", str(tmp_path / "run")]) == 1
    assert "Did you mean 'level'" in capsys.readouterr().err and harness.checkpoints(tmp_path / "run")


def test_a_resume_from_an_earlier_checkpoint_returns_to_the_level_at_that_checkpoint(tmp_path):
    def harder(row, envs):
        envs.set_attr("level", 10)
        envs.call("raise_level", 1)

    options = {"launcher": "inline", "out": tmp_path, "steps": 160, **ROUNDS}
    repertory.train(harness.TICKER, LEVELS, callback=lambda row, envs: envs.set_attr("level", 3), **options)
    repertory.resume(tmp_path, steps=320, callback=harder)
    assert harness.last(tmp_path, "episode_return") == 11
    shutil.rmtree(harness.checkpoints(tmp_path)[-1])  # As if it had been killed before it saved.
    (tmp_path / "result.json").unlink()
    repertory.resume(tmp_path, callback=(rows := []).append)
    assert {row["episode_return"] for row in rows if "episode_return" in row} == {3}


@pytest.mark.slow
def test_actors_that_outlive_the_learner_return_to_the_level_at_its_checkpoint_too(tmp_path):
    killed, later = [], []

    def callback(row, envs):
        if not killed and row.get("episode_return") == 10:
            killed.append(harness.pid(tmp_path, "actor"))
            os.kill(harness.pid(tmp_path, "learner"), signal.SIGKILL)
        elif not curriculum_file.exists(tmp_path):
            envs.call("raise_level", 9)
        elif launching.restarts(tmp_path) and "episode_return" in row:
            later.append(row)
        return bool(later)

    options = {"steps": 10**8, "actors": 1, "inference": "learner", "eval_episodes": 0}
    result = repertory.train(harness.TICKER, LEVELS, out=tmp_path, callback=callback, **options)
    assert result.restarts == 1 and {row["episode_return"] for row in later} == {1}
    assert harness.pid(tmp_path, "actor") == killed[0]


def test_only_the_changes_since_a_checkpoint_are_undone_and_an_actor_can_tell():
    def after(changes, *more):
        for name, fields in more:
            changes = changes.with_change(name, **fields)
        return changes

    level, call = (lambda value: ("level", {"value": value})), ("raise_level", {"args": [1], "kwargs": {}})
    saved = after(curriculum_file.Curriculum(changes=[]), call, level(2))
    now = after(saved, level(np.nan), ("junk", {"value": False}), call, level(10))
    assert now.as_of(saved.text) == saved and now.as_of(now.text).text == now.text and not now.as_of("").text
    removed_by_hand = curriculum_file.Curriculum(
        changes=[each for each in now.changes if each["args"] is None]
    )
    assert [each.value for each in removed_by_hand.as_of(saved.text).decoded()] == [2]
    applier = curriculum.ChangeApplier([levels.Levels()])
    for changes in (saved, now, after(now, level(11), level(12))):
        assert not applier.has_undone_changes(changes.text) and applier.catch_up(changes.text)
    assert applier.has_undone_changes(saved.text) and applier.has_undone_changes("")
    assert applier.has_undone_changes(after(saved, *[level(3)] * 20).text), "its numbers have caught up"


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
