"""Numbers in an episode's last `info`, and success rates, from the environment to every record of a run."""

import json

import harness
import levels
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import repertory
from repertory import cli
from repertory.envs.episodes import InfoAverager, numbers_in

LEVELS = f"{harness.SUPPORT / 'levels.py'}"
ROUNDS = {"agent.source": "rounds", "steps": 1600, "eval_episodes": 80}


def test_only_single_finite_numbers_count():
    numbers = {"flag": True, "int": 3, 7: np.float16(0.5), "array": np.array([[2]]), "np": np.bool_(False)}
    others = {"huge": 10**400, "nan": np.nan, "inf": np.inf, "text": "1", "pair": np.ones(2), "list": [1]}
    others |= {"none": None, "complex": 1j, "words": np.array(["1"]), "empty": np.ones(0), "dict": {"a": 1}}
    assert numbers_in(numbers | others) == {"flag": 1, "int": 3, "7": 0.5, "array": 2, "np": 0}
    assert numbers_in(None) == numbers_in(["info"]) == {}


@given(
    st.dictionaries(st.text(st.characters()) | st.integers(), st.from_type(float | int | str | bytes | None))
)
def test_any_info_gives_strict_json(info):
    json.dumps(InfoAverager()([numbers_in(info)] * 2), allow_nan=False, ensure_ascii=False).encode()


def test_a_missing_flag_is_a_failure_and_a_missing_number_is_left_out():
    assert InfoAverager()([{"success": 1.0, "x": 4.0}, {"x": 2.0}, {}, {}]) == (0.25, {"success": 1, "x": 3})
    assert InfoAverager()([{"x": 1.0}]).success_rate is None


def mean_over_episodes(out, name):
    rows = [row for row in harness.metrics(out) if "episodes" in row]
    ended = np.diff([0, *(row["episodes"] for row in rows)])
    return np.average([row.get(name, 0) for row in rows], weights=ended)


def check_records(out):
    names = {name for row in harness.metrics(out) for name in row if "info/" in name}
    assert {name.partition("/")[2] for name in names} - {"success", "is_success"} == {
        "distance",
        "pid",
        "is_tuple",
    }
    assert (
        set(harness.series(out, "info/distance")) == set(harness.series(out, "eval_info/distance")) == {2.5}
    )
    assert set(harness.series(out, "eval_success")) == {0.25}
    assert mean_over_episodes(out, "episode_success") == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("launcher", ["inline", pytest.param("processes", marks=pytest.mark.slow)])
def test_they_reach_the_metrics_eval_tensorboard_and_the_report(launcher, tmp_path, capsys):
    repertory.train(harness.TICKER, f"{LEVELS}:Levels", out=tmp_path, launcher=launcher, actors=1, **ROUNDS)
    check_records(tmp_path)
    assert cli.main(["eval", str(tmp_path), "--episodes", "40", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["success_rate"], scores["info"]["distance"]) == (0.25, 2.5)
    events = b"".join(file.read_bytes() for file in (tmp_path / "tensorboard").iterdir())
    assert all(name in events for name in (b"info/distance", b"episode_success", b"eval_success"))
    page = (tmp_path / "report.html").read_text()
    assert "Evaluation success rate" in page and "info/distance" in page


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (levels.Levels, {"flag": "success", "only_on_success": True}),
        *((levels.batch, {"mode": mode}) for mode in ("NextStep", "SameStep", "Disabled")),
    ],
)
def test_every_kind_of_environment_gives_them(env, kwargs, tmp_path):
    repertory.train(harness.TICKER, env, out=tmp_path, launcher="inline", env_kwargs=kwargs, **ROUNDS)
    check_records(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["compiled", "inline"])
def test_a_jax_environment_gives_them(launcher, tmp_path):
    repertory.train(harness.TICKER, levels.jax_levels, out=tmp_path, launcher=launcher, **ROUNDS)
    for kind, prefix in (("episode", ""), ("eval", "eval_")):
        rates = np.array(harness.series(tmp_path, f"{kind}_success"))
        np.testing.assert_allclose(harness.series(tmp_path, f"{kind}_return"), 1 + rates / 2, rtol=1e-5)
        assert 0.3 < rates.mean() < 0.7 and set(harness.series(tmp_path, f"{prefix}info/level")) == {1}
    assert not any("nan" in name or "array" in name for row in harness.metrics(tmp_path) for name in row)


def test_once_a_success_has_been_flagged_an_evaluation_with_none_scores_zero(tmp_path):
    settings = {**ROUNDS, "eval_episodes": 1, "steps": 600, "eval_every": 50, "launcher": "inline"}
    repertory.train(
        harness.TICKER, levels.Levels, out=tmp_path, env_kwargs={"only_on_success": True}, **settings
    )
    assert harness.series(tmp_path, "eval_success")[:5] == [1, 0, 0, 0, 1]
