"""The ways to watch a run: the report, the metrics callback and TensorBoard."""

import contextlib
import functools
import html.parser
import json
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import agents
import envs
import harness
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import repertory
from repertory import cli
from repertory.agents import dqn
from repertory.job import origins
from repertory.launch.supervision.run_state import EventFile
from repertory.store import run_description
from repertory.workflows.report import charts, run_groups

FIXTURE = harness.FIXTURES / "launchpad-dqn-1"
MARKUP = '<script>alert("x")</script><img src=x>'


def copy(folder, score, **changes):
    shutil.copytree(FIXTURE, folder)
    text = (folder / "config.toml").read_text()
    for name, value in changes.items():
        text = re.sub(rf"(?m)^{name} = .*", f"{name} = {value}", text)
    (folder / "config.toml").write_text(text)
    rows = [{**row, "eval_return": score} if "eval_return" in row else row for row in harness.metrics(folder)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)


def test_seeds_are_grouped_and_scored_by_their_interquartile_mean(tmp_path):
    runs = [copy(tmp_path / f"a{n}", score, seed=n) for n, score in enumerate([0, 10, 20, 1000])]
    runs.append(copy(tmp_path / "b", 7, batch=5))
    assert cli.main(["report", *runs, "--out", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    rows = re.findall(
        r'agent.batch = (\d+)</td><td class="n">(\d)</td><td class="n">(.*)</td>\n.*?>(.*?)<', page
    )
    assert [row[1:] for row in rows] == [("4", "15", "0 to 1,000"), ("1", "7", "")] and "<polygon" in page


def test_an_unfinished_seed_a_repeated_seed_and_a_folder_that_is_not_a_run_stay_out_of_a_score(
    tmp_path, capsys
):
    runs = [
        copy(tmp_path / name, score, seed=seed)
        for name, seed, score in [("a", 0, 9), ("b", 1, 1), ("c", 0, 5)]
    ]
    (tmp_path / "b/result.json").unlink()
    (tmp_path / "notes").mkdir()
    assert cli.main(["report", *runs, str(tmp_path / "notes"), "--out", str(tmp_path / "page.html")]) == 0
    rows = re.findall(
        r'(\(2\))?</td><td class="n">([\w ]+)</td><td class="n">(\d)</td>\n',
        (tmp_path / "page.html").read_text(),
    )
    assert rows == [("", "1 of 2", "9"), ("(2)", "1", "5")] and "left out" in capsys.readouterr().err


def test_a_sweeps_seeds_stay_one_group_under_another_launcher_and_split_if_a_file_has_changed(tmp_path):
    def groups(*folders):
        return [
            (len(each.runs), each.differences) for each in run_groups.group([*map(run_groups.Run, folders)])
        ]

    def run(name, seed, digest=None, **settings):
        out = Path(copy(tmp_path / name, 1, seed=seed, **settings))
        description = run_description.read(out)
        description.model_copy(update={"checksums": {"loss.py": digest} if digest else {}}).write(out)
        return out

    inline = {"launcher": '"inline"', "actors": 1, "envs_per_actor": 3}
    assert groups(run("a/seed=0", 0), run("a/seed=1", 1, "1", **inline)) == [(2, [])]
    assert [size for size, _ in groups(run("b/x=1,seed=0", 0), run("b/x=2,seed=1", 1, **inline))] == [1, 1]
    edited = groups(run("c", 0, "1"), run("d", 1, "1"), run("e", 2, "2"))
    assert edited == [(2, ["checksum of loss.py = 1"]), (1, ["checksum of loss.py = 2"])]


def test_lambdas_that_differ_are_not_seeds_of_one_experiment(tmp_path):
    def train(name, seed, env):
        options = {"steps": 20, "eval_episodes": 1, "launcher": "inline"}
        return str(repertory.train(agents.ticker, env, seed=seed, out=tmp_path / name, **options).out)

    runs = [
        train(f"{n}", n, lambda length=length: envs.Constant(length)) for n, length in enumerate([2, 2, 3])
    ]
    runs.append(train("other", 3, lambda length=2: envs.Constant(length + 2)))
    assert cli.main(["report", *runs, "--out", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    rows = re.findall(r'(\(\d\))?</td><td class="n">(\d)</td><td class="n">(\d)</td>\n', page)
    assert rows == [("", "2", "2"), ("(2)", "1", "3"), ("(3)", "1", "4")]


def test_a_long_run_is_thinned_without_moving_its_score_or_its_curve(tmp_path):
    out = Path(copy(tmp_path / "run", 0))
    rows = ({"env_steps": n, "updates": n, "seconds": n / 9, "episode_return": n} for n in range(50_000))
    (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = run_groups.Run(out)
    assert run.score("episode_return") == pytest.approx(47_499.5, abs=1)
    assert len(run.series["episode_return"].value) < 4000
    np.testing.assert_allclose(*run.curve("episode_return", "env_steps")[:2])


def test_the_seeds_of_a_short_run_make_a_line_by_seconds_that_fills_its_chart():
    seeds = [run_groups.thinned([(start, 0), (start + 0.4, 100)]) for start in (4, 4.5, 5)]
    points = charts.chart("", "", {0: run_groups.combined(seeds, whole_range=True)})["lines"][0]["points"]
    across = [float(point.split(",")[0]) for point in points.split()]
    assert across[-1] - across[0] > 0.8 * (charts.RIGHT - charts.LEFT)


@pytest.mark.slow
@pytest.mark.reverb
def test_tensorboard_hides_what_a_runs_first_rewind_undid(tmp_path):
    events = EventFile(tmp_path)
    for step in (1, 2, 3):
        events.add(step, {"loss": 0})
    events.forget_after(1)
    events.add(2, {"loss": 1})
    events.close()
    code = (
        "import sys; from tensorboard.backend.event_processing.plugin_event_accumulator import *\n"
        "print([each.step for each in EventAccumulator(sys.argv[1]).Reload().Tensors('loss')])"
    )
    assert harness.python("-c", code, tmp_path).stdout == "[1, 2]\n"


def test_a_factory_with_no_name_is_titled_by_its_parts():
    assert origins.label(functools.partial(dqn.make_agent, loss=copy)) == "dqn with test_report.copy"


def test_a_crashed_runs_page_is_self_contained_and_names_stay_text(tmp_path):
    out = Path(copy(tmp_path / "<b>", 1))
    (out / "result.json").unlink()
    (out / "run.json").write_text(json.dumps({"format": 1, "agent": "<i>", "env": "<u onclick=x>"}))
    (out / "history.jsonl").write_text(json.dumps({"event": "restart", "cause": MARKUP}) + "\n")
    with open(out / "metrics.jsonl", "a") as file:
        file.write(
            json.dumps({"env_steps": 9999, "updates": 999, "seconds": 99, f"{MARKUP}/loss": 1}) + '\n{"env'
        )
    assert cli.main(["report", str(out)]) == 0
    tags, text, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), text.append
    parser.feed((out / "report.html").read_text())
    assert not {tag for tag, _ in tags} & {"script", "img", "b", "i", "u", "link"}
    assert not {name for _, attributes in tags for name, _ in attributes} & {"src", "href", "onclick"}
    assert {MARKUP, f"{MARKUP}/loss", "<i> on <u onclick=x>", "live, or crashed"} <= set(text)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=12))
def test_any_values_have_scipys_trimmed_mean_and_a_chart_that_holds_them(values):
    mean = run_groups.interquartile_mean(np.array(values))
    assert mean == pytest.approx(scipy.stats.trim_mean(values, 0.25), abs=1e-9 * max(map(abs, values)))
    chart = charts.chart("", "", {0: run_groups.thinned(list(enumerate(values)))})
    labels = [label for _, label in chart["y_ticks"]]
    assert 2 <= len(labels) == len(set(labels)) <= 8
    for point in chart["lines"][0]["points"].split():
        x, y = map(float, point.split(","))
        assert charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([9, 500], "0 100 200 300 400 500"),
        ([-0.3, 0.3], "-0.3 -0.2 -0.1 0 0.1 0.2 0.3"),
        ([0, 2.5e6], "0 500k 1M 1.5M 2M 2.5M"),
        ([500, 500], "470 480 490 500 510 520 530"),
        ([0, 0], "-0.06 -0.04 -0.02 0 0.02 0.04 0.06"),
        ([0, 3e-9], "0 5e-10 1e-09 1.5e-09 2e-09 2.5e-09 3e-09"),
        ([0, 1e30], "0 2e+29 4e+29 6e+29 8e+29 1e+30"),
    ],
)
def test_an_axis_has_short_round_labels(values, labels):
    chart = charts.chart("", "", {0: run_groups.thinned(list(enumerate(values)))})
    assert " ".join(label for _, label in chart["y_ticks"]).replace("\N{MINUS SIGN}", "-") == labels


def test_a_point_is_drawn_at_the_ticks_that_name_its_values():
    chart = charts.chart("", "", {0: run_groups.thinned([(0, 0), (2000, 100), (5000, 500)])})
    x, y = ({label: place for place, label in chart[axis]} for axis in ("x_ticks", "y_ticks"))
    assert chart["lines"][0]["points"] == f"56.0,200.0 {x['2k']},{y['100']} 428.0,10.0"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["svg", "not-installed"])
def test_matplotlib_is_imported_only_to_write_a_report_whatever_its_backend(backend, tmp_path):
    code = f"""
import os, sys
from pathlib import Path
os.environ["MPLBACKEND"] = {backend!r}
import repertory.workflows.training
from repertory.workflows.report import writing
assert "matplotlib" not in sys.modules
writing.write([Path({str(FIXTURE)!r})], Path("page.html"))
assert "matplotlib.ticker" in sys.modules and "matplotlib.figure" not in sys.modules
assert os.environ["MPLBACKEND"] != "svg" or sys.modules["matplotlib"].get_backend() == "svg"
"""
    done = harness.python("-c", code, cwd=tmp_path)
    assert done.returncode == 0 and "<polyline" in (tmp_path / "page.html").read_text(), done.stderr


def test_a_callback_gets_every_row_and_can_stop_the_run_which_still_writes_a_report(tmp_path):
    rows, options = [], {"steps": 10**8, "eval_episodes": 0, "actors": 1, "launcher": "inline"}

    def callback(row):
        rows.append(row)
        return np.True_ if row["updates"] > 50 else len(rows)

    result = repertory.train(agents.ticker, envs.Paced, out=tmp_path, callback=callback, **options)
    assert result.status == "stopped" and rows == harness.metrics(tmp_path)
    assert harness.final_state(tmp_path)["['count']"] == result.updates > 50
    assert "The bottleneck is" in (tmp_path / "report.html").read_text()


def test_what_a_callback_raises_reaches_the_caller_once_the_run_is_saved(tmp_path):
    options = {"steps": 10**8, "eval_episodes": 0, "launcher": "inline", "out": tmp_path}
    with pytest.raises(ZeroDivisionError):
        repertory.train(
            agents.ticker, envs.Constant, callback=lambda row: 1 / (not row["updates"]), **options
        )
    assert harness.result(tmp_path)["status"] == "stopped" and harness.checkpoints(tmp_path)


@pytest.mark.slow
@pytest.mark.reverb
def test_the_tensorboard_command_shows_the_curves(tmp_path):
    repertory.train(agents.ticker, envs.Constant, steps=500, launcher="inline", out=tmp_path / "runs/a")
    port = harness.free_port()

    def has_curves():
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/data/plugin/scalars/tags", timeout=5) as answer,
        ):
            return b"episode_return" in answer.read()

    command = [Path(sys.executable).with_name("tensorboard"), "--logdir", "runs", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path) as board:
        try:
            harness.wait_until(lambda: board.poll() is not None or has_curves(), 60)
            assert has_curves()
        finally:
            board.terminate()
