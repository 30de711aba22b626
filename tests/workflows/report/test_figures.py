"""Figures and tables of several runs."""

import csv
import json
import re
import shutil
from xml.etree import ElementTree

import harness
import matplotlib.image
import pandas
import pytest

import repertory
from repertory import cli

NAMES = ["=cmd|' /C calc'!A0", r"_$\frac{a$ <b>&amp; \x", "bell\a"]


@pytest.fixture
def runs(tmp_path):
    """Two groups of four seeds. At step 100 x, a run's return is x times its score."""
    for batch, scores in {5: [0, 10, 20, 1000], 6: [1, 1, 1, 1]}.items():
        for seed, score in enumerate(scores):
            out = tmp_path / f"runs/{batch}-{seed}"
            shutil.copytree(
                harness.FIXTURES / "launchpad-dqn-1", out, ignore=shutil.ignore_patterns("checkpoints")
            )
            text = re.sub(r"(?m)^batch = .*", f"batch = {batch}", (out / "config.toml").read_text())
            (out / "config.toml").write_text(re.sub(r"(?m)^seed = .*", f"seed = {seed}", text))
            rows = [
                {"env_steps": 100 * x, "updates": x, "seconds": 2 * x, "eval_return": x * score, NAMES[0]: x}
                for x in (1, 2)
            ]
            (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "runs"


def texts(svg):
    return [
        "".join(each.itertext()) for each in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")
    ]


def test_a_table_has_the_interquartile_mean_and_its_interval(runs, tmp_path):
    assert cli.main(["report", str(runs), "--out", str(tmp_path / "a.csv")]) == 0
    last = pandas.read_csv(tmp_path / "a.csv").groupby("group").last()
    columns = ["env_steps", "updates", "seconds", "interquartile_mean", "low", "high", "seeds"]
    assert last.loc["agent.batch = 5", columns].tolist() == [200, 2, 4, 30, 0, 2000, 4]
    assert last.loc["agent.batch = 6", columns].tolist() == [200, 2, 4, 2, 2, 2, 4]


def test_a_figure_has_labelled_axes_and_a_legend_of_what_differs(runs, tmp_path):
    found = set(texts(repertory.report(runs, tmp_path / "a.svg")))
    assert {
        "Evaluation return",
        "Environment steps",
        "CartPole-v1",
        "agent.batch = 5",
        "agent.batch = 6",
    } <= found
    assert "Interquartile mean of 4 seeds, with 95% bootstrap interval" in found
    assert "Seconds" in texts(repertory.report(runs, tmp_path / "a.svg", x="seconds"))


def test_users_names_stay_text_in_every_format(runs, tmp_path):
    def report(suffix):
        return repertory.report(runs, tmp_path / f"a.{suffix}", metric=NAMES[0], label=NAMES[1:])

    assert {*NAMES[:2], r"bell\x07"} <= set(texts(report("svg")))
    assert b"/FontFile2" in report("pdf").read_bytes() and "<b>" not in report("html").read_text()
    assert matplotlib.image.imread(report("png")).shape[1] == 840
    with open(report("csv"), newline="") as file:
        assert {row["metric"] for row in csv.DictReader(file)} == {f"'{NAMES[0]}"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out a.pdf --metric eval_retrun", "Did you mean 'eval_return'"),
        ("--out a.pdf --label one", "one label for each of the 2 groups"),
        ("--out a.pdf --x time", "should be env_steps"),
        ("--out a.jpg", "cannot write .jpg"),
        ("--out a.eps", "cannot write .eps"),
    ],
)
def test_a_bad_request_leaves_no_file(flags, message, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", str(runs), *flags.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("a.*"))


def test_metrics_load_as_a_table(runs):
    assert pandas.DataFrame(repertory.load_metrics(runs / "5-1"))["eval_return"].tolist() == [10, 20]
    table = pandas.DataFrame(repertory.load_metrics(runs))
    assert table.groupby("agent.batch")["eval_return"].max().to_dict() == {5: 2000, 6: 2}
    assert table.query("seed == 3")["run"].unique().tolist() == ["5-3", "6-3"]
    with pytest.raises(ValueError, match="not a run folder"):
        repertory.load_metrics(runs.parent)


def test_an_evaluation_with_no_flag_has_no_success_if_the_environment_is_known_to_give_one(runs, tmp_path):
    rows = [json.loads(line) for line in (runs / "5-0/metrics.jsonl").read_text().splitlines()]
    rows[0] |= {"eval_success": 1, "rare": 1}
    (runs / "5-0/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    seeds = [runs / "5-0", runs / "5-1"]
    points = pandas.read_csv(repertory.report(seeds, tmp_path / "a.csv", metric="eval_success"))
    assert points["interquartile_mean"].iloc[[0, -1]].tolist() == [0.5, 0] and set(points["seeds"]) == {2}
    assert "One seed" in texts(repertory.report(seeds, tmp_path / "a.svg", metric="rare"))
