"""Sweeps over tasks, and reports that aggregate them."""

import csv
import json

import harness
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import repertory
from repertory import cli
from repertory.workflows.report import run_groups, suites, user_tables

# Normalised, the final scores of `ours` are 0, 1, 2 and 10. Those of `theirs` are all a half.
CURVES = """agent,env,seed,env_steps,return
ours,ALE/Pong-v5,0,0,-20.7
ours,ALE/Pong-v5,0,1e6,-20.7
ours,ALE/Pong-v5,1,0,-20.7
ours,ALE/Pong-v5,1,1e6,14.6
ours,ALE/Breakout-v5,0,0,1.7
ours,ALE/Breakout-v5,0,1e6,59.3
ours,ALE/Breakout-v5,1,0,1.7
ours,ALE/Breakout-v5,1,1e6,289.7
theirs,ALE/Pong-v5,0,1e6,-3.05
theirs,ALE/Breakout-v5,0,1e6,16.1
"""


def rows_of(file, **wanted):
    with file.open() as lines:
        return [row for row in csv.DictReader(lines) if wanted.items() <= row.items()]


@pytest.fixture
def curves(tmp_path):
    (file := tmp_path / "curves.csv").write_text(CURVES)
    return file


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_the_interquartile_mean_is_scipys_trimmed_mean_of_each_resample(tasks, seeds, seed):
    values, weights = (
        np.random.default_rng(seed).normal(size=tasks * seeds),
        suites.run_weights([seeds] * tasks)[:4],
    )
    resamples = [np.repeat(values, np.round(each * len(values)).astype(int)) for each in weights]
    expected = [scipy.stats.trim_mean(each, 0.25) for each in resamples]
    assert suites.weighted_interquartile_mean(values, weights) == pytest.approx(expected)


def test_a_task_with_more_seeds_counts_no_more():
    np.testing.assert_allclose(suites.run_weights([1, 4]) @ [1, 0, 0, 0, 0], 0.5)


def test_atari_is_normalised_with_no_flag(curves, tmp_path):
    table = repertory.report(curves, tmp_path / "out.csv")
    ours, theirs = (rows_of(table, env="all", group=name)[-1] for name in ("ours", "theirs"))
    assert float(ours["interquartile_mean"]) == pytest.approx(1.5)
    assert (float(ours["low"]), float(ours["high"])) == pytest.approx((1, 5.5))
    assert float(theirs["interquartile_mean"]) == pytest.approx(0.5) and not theirs["low"]
    (final,) = rows_of(table, group="ours", metric="final_normalised_eval_return")
    assert [float(final[name]) for name in ("interquartile_mean", "low", "high")] == pytest.approx(
        [1.5, 1, 5.5]
    )
    groups = run_groups.group(user_tables.read_curves(curves, {}))
    profile = suites.summarise(groups, "eval_return", None, {}).summaries[0].profile
    assert np.interp([-0.1, 0.5, 1.5, 5], profile.x, profile.y) == pytest.approx([1, 0.75, 0.5, 0.25])
    assert "Performance profile" in repertory.report(curves, tmp_path / "out.html").read_text()


def final_scores(*inputs, out, **options):
    rows = rows_of(
        repertory.report(inputs, out / "out.csv", **options), metric="final_normalised_eval_return"
    )
    return {row["group"]: pytest.approx(float(row["interquartile_mean"])) for row in rows}


def test_two_tables_of_one_agent_are_not_mixed_however_they_name_the_games(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    header = "agent,env,env_steps,return\n"
    (tmp_path / "a.csv").write_text(header + "ppo,ALE/Pong-v5,10,-20.7\n")
    (tmp_path / "b.csv").write_text(header + "ppo,pong,10,14.6\nppo,Breakout,10,30.5\n")
    assert final_scores("a.csv", "b.csv", out=tmp_path) == {"ppo (b.csv)": 1}
    assert "ppo (a.csv) has finished 1 of the 2 tasks" in capsys.readouterr().err


def test_a_task_takes_the_row_with_its_exact_name():
    given = {"gymnax/CartPole-v1": (0, 1), "CartPole-v1": (0, 2)}
    assert [user_tables.scores_of(task, given) for task in given] == [(0, 1), (0, 2)]


def test_a_longer_curve_is_cut_where_the_runs_end(curves):
    runs = user_tables.read_curves(curves, {"Breakout-v5": 250_000})
    assert [run.score("eval_return") for run in runs] == pytest.approx([16.1, 73.7, 16.1])
    assert [run.last["env_steps"] for run in runs] == [250_000, 250_000, 1_000_000]


def test_gaps_in_an_exported_table_are_skipped_and_names_stay_whole(tmp_path, capsys):
    lines = ["env,env_steps,seconds,return", "Walk on ice,1,,2", "Walk on ice,2,5,NaN", "Run on ice,1,,3"]
    (file := tmp_path / "t.csv").write_text("\n".join(lines))
    rows = rows_of(repertory.report(file, tmp_path / "out.csv"))
    assert {row["env"]: row["interquartile_mean"] for row in rows} == {"Walk on ice": "2", "Run on ice": "3"}
    assert "1 rows of" in capsys.readouterr().err
    with pytest.raises(ValueError, match="must give seconds"):
        repertory.report(file, tmp_path / "out.png", x="seconds")


def test_other_budgets_and_a_game_with_no_scores_are_named(curves, tmp_path, capsys):
    curves.write_text(CURVES.replace("0,1e6,-3.05", "0,9e6,-3.05"))
    repertory.report(curves, tmp_path / "out.csv")
    assert "ours: 1,000,000; theirs: 5,000,000" in capsys.readouterr().err
    curves.write_text(CURVES + "ours,ALE/Tetris-v5,0,1,1")
    assert not final_scores(curves, out=tmp_path)
    assert "a row for ALE/Tetris-v5" in capsys.readouterr().err


def test_every_built_in_score_is_of_a_real_game_and_only_atari_gets_one():
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    names = user_tables.read_scores(user_tables.ATARI_SCORES)
    assert len(names) == 57 and all(f"ALE/{name}-v5" in gymnasium.registry for name in names)
    for task in "MsPacman-v5", "envpool/MsPacman-v5", "MsPacmanNoFrameskip-v4", "MsPacman-v5 with mode=1":
        assert user_tables.scores_of(task, {}) == (307.3, 6951.6)
    assert not any(
        user_tables.scores_of(task, {}) for task in ("Breakout-v1", "gymnax/Breakout-MinAtar", "Pong")
    )


def test_a_table_from_a_spreadsheet_reads_as_a_clean_one(tmp_path):
    (file := tmp_path / "s.csv").write_bytes(
        b'\xef\xbb\xbfReference, ENV ,random,\r\n2e1, "A, b", -1,\r\n,,,\r\n'
    )
    assert user_tables.read_scores(file) == {"A, b": (-1, 20)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"env;random;reference\nPong;0;1", "with commas between them"),
        (b"env,random,reference\nPong,0,1,5", "line 2: there are 4 values for 3 columns"),
        (b'env,random,reference\nPong,0,"1,5"', "line 2: reference is '1,5'"),
        (b"env,random,reference\nPong,1,1", "are the same"),
        (b"env,random,reference\nPong,0,1\nPong,0,2", "line 3: Pong has other scores"),
        (b"env,random,reference\n", "no rows"),
        (b"env,random,reference\n,0,1", "line 2: env is blank"),
        ("env,random,reference".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_table_of_scores_is_refused_with_its_line(text, message, curves, tmp_path):
    (file := tmp_path / "s.csv").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        repertory.report(curves, tmp_path / "out.html", scores=file)


def test_curves_that_cannot_be_told_apart_are_refused_and_an_input_is_never_overwritten(curves, tmp_path):
    with pytest.raises(ValueError, match="one of the report's inputs"):
        repertory.report(curves, curves)
    curves.write_text(CURVES.replace("seed", "trial"))
    with pytest.raises(ValueError, match="column named seed"):
        repertory.report(curves, tmp_path / "out.html")


@pytest.mark.parametrize(
    ("env", "vary", "message"),
    [
        ("CartPole-v1", "env=Acrobot-v1", "both in --vary and given as ENV"),
        (None, "env=CartPole-v1,Acrobat-v1", "Acrobot"),
        ("CartPole-v1", "env-kwargs.=1,2", "one argument of the environment"),
    ],
)
def test_a_wrong_task_is_refused_before_anything_starts(env, vary, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        repertory.sweep("ppo", env, vary=vary, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_sweep_over_environments_and_their_arguments_is_reported_beside_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [
        "sweep",
        harness.TICKER,
        "--vary",
        "env=CartPole-v1,MountainCar-v0",
        "--steps",
        "200",
        "--out",
        "s",
    ]
    words += ["--vary", "env-kwargs.max_episode_steps=3,5", "--env-kwargs", '{"render_mode": null}']
    assert cli.main([*words, "--launcher", "inline"]) == 0
    before = {each: each.stat().st_mtime for each in tmp_path.glob("s/*/result.json")}
    assert cli.main([*words, "--launcher", "inline"]) == 0
    assert {each: each.stat().st_mtime for each in before} == before
    assert sorted(json.loads(each.read_text())["eval_return"] for each in before) == [-5, -3, 3, 5]
    (tmp_path / "scores.csv").write_text("env,random,reference\nCartPole-v1,0,10\nMountainCar-v0,-7,3\n")
    (tmp_path / "paper.csv").write_text("env,env_steps,return\nCartPole-v1 with max_episode_steps=3,100,2\n")
    for name in "a.csv", "a.svg", "a.html":
        assert cli.main(["report", "s", "paper.csv", "--scores", "scores.csv", "--out", name]) == 0
    assert len({row["env"] for row in rows_of(tmp_path / "a.csv")}) == 4 + 1
    assert float(rows_of(tmp_path / "a.csv", env="all")[-1]["interquartile_mean"]) == pytest.approx(0.35)
    assert [row["interquartile_mean"] for row in rows_of(tmp_path / "a.csv", group="paper")] == ["2"]
    assert all("All 4 tasks" in (tmp_path / name).read_text() for name in ("a.svg", "a.html"))
    (tmp_path / "scores.csv").write_text("env,random,reference\nCartPole-v1,0,10\n")
    with pytest.raises(ValueError, match="no row for MountainCar-v0"):
        repertory.report("s", scores="scores.csv")


@pytest.mark.slow
def test_a_method_is_scored_only_if_it_has_finished_every_task(tmp_path):
    tasks = "CartPole-v1", "MountainCar-v0"
    settings = {"launcher": "inline", "steps": 200, "env_kwargs": {"max_episode_steps": 3}}
    for env, episodes in (tasks[0], 1), (tasks[0], 2), (tasks[1], 1):
        repertory.train(
            harness.TICKER, env, out=tmp_path / f"{env}-{episodes}", eval_episodes=episodes, **settings
        )
    (scores := tmp_path / "scores.csv").write_text(
        "env,random,reference\nCartPole-v1,0,10\nMountainCar-v0,-7,3"
    )
    assert final_scores(tmp_path, out=tmp_path, scores=scores) == {"eval_episodes = 1": 0.35}
    (tmp_path / "MountainCar-v0-1" / "result.json").unlink()
    assert not final_scores(tmp_path, out=tmp_path, scores=scores)
