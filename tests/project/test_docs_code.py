"""The manual's commands and Python snippets run as they stand, and produce what the pages say.

A page's blocks run in order, in one folder. A Python block whose first line is `# NAME.py` is saved under
that name, for a later command to use. The page's other Python blocks run last, as one script.
Commands and scripts run in the test's own process, with the limits of `small_runs` on their budgets.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import harness
import numpy as np
import pytest
import small_runs

from repertory import cli

ROOT = harness.ROOT
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
# These start many processes, so they have a test of their own.
LONG_RUNS = ("repertory train ppo HalfCheetah", "repertory train impala ALE/")
# `make` runs these tests, TensorBoard and `doctor` have tests of their own, and the next is no command.
# These are for a GPU. `test_drq.py` builds their presets, and `test_benchmarks.py` runs them at toy sizes.
ATARI = ("repertory train ppo ALE/", "repertory train btr ALE/")
NOT_RUN = ("make ", ". .venv/", "tensorboard ", "repertory doctor", "repertory train AGENT", *LONG_RUNS)
NOT_RUN += ATARI
# A page may use what the pages before it in its chain have made.
CHAINS = {
    "tutorial": ["docs/tutorial.md"],
    "readme": ["README.md", "docs/data.md"],
    "running": ["docs/running.md", "docs/reliability.md", "docs/policies.md"],
    "goals": ["docs/goals.md"],
    "games": ["docs/games.md"],
    "environments": ["docs/environments.md"],
    "experiments": ["docs/experiments.md"],
    "compiled": ["docs/compiled.md"],
    "robots": ["docs/robots.md"],
    "pixels": ["docs/pixels.md"],
    "writing": ["docs/writing-agents.md"],
    "deployment": ["docs/deployment.md"],
}
# On CartPole-v1, a random policy scores about 20.
LEARNED = 100


def blocks(page):
    return re.findall(r"(?s)```(sh|python)\n(.*?)```", page.read_text())


def commands(code):
    lines = code.replace("\\\n", "").splitlines()
    return [line for line in lines if line.strip() and not line.startswith(("#", *NOT_RUN))]


def run_command(line):
    """A shell splits and expands the line, and this process then runs it."""
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True, timeout=30)
    program, *arguments = words.split("\0")[:-1]
    if program == "python":
        small_runs.run_script(*arguments)
    else:
        assert program == "repertory" and cli.main(arguments) == 0, line


def run_page(page, wanted):
    found, snippets = [each for each in blocks(page) if wanted(each[1])], []
    for code in (code for language, code in found if language == "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
        else:
            snippets.append(code)
    for line in commands("".join(code for language, code in found if language == "sh")):
        run_command(line)
    Path("page.py").write_text("\n".join(snippets))
    small_runs.run_script("page.py")


@pytest.fixture
def run_chain(tmp_path, monkeypatch, capsys):
    """Runs a chain's blocks in a new working folder, and returns their standard output."""
    for folder in ("examples", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name, wanted=lambda code: True, **limits):
        with small_runs.limited(**limits):
            for page in CHAINS[name]:
                run_page(ROOT / page, wanted)
        return capsys.readouterr().out

    return run


def result(run):
    return json.loads((Path(run) / "result.json").read_text())


def logged(run, name):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


def trained_runs(count):
    """Every run in the working folder, once it is known that each has learned and written its files."""
    runs = sorted(file.parent for file in Path("runs").rglob("run.json"))
    assert len(runs) == count, runs
    for run in runs:
        assert result(run)["status"] in ("finished", "stopped") and result(run)["updates"] > 0, run
        assert (run / "report.html").exists() and (run / "policy/params.safetensors").exists(), run
    return runs


def has_setting(run, line):
    return line in (Path(run) / "config.toml").read_text().splitlines()


def test_every_page_with_code_is_in_a_chain():
    assert {page for page in PAGES if blocks(page)} == {
        ROOT / page for chain in CHAINS.values() for page in chain
    }


def test_the_readmes_loss_is_the_examples():
    [code] = [code for language, code in blocks(ROOT / "README.md") if language == "python"]
    assert code in (ROOT / "examples/custom_loss.py").read_text()


@pytest.mark.slow
def test_the_compiled_policy_scores_on_gymnasiums_environment(run_chain):
    printed = run_chain("compiled", eval_every=50_000)
    assert has_setting(*trained_runs(1), 'launcher = "compiled"')
    assert float(re.search(r"Return ([\d.]+)", printed)[1]) > LEARNED


@pytest.mark.slow
@pytest.mark.ci
def test_the_tutorials_loss_passes_its_check_and_is_trained_and_plotted(run_chain):
    import matplotlib.colors
    import matplotlib.image

    printed = run_chain("tutorial", steps=5000, eval_every=1000)
    assert "ok    credit over steps" in printed
    for run in trained_runs(4):
        assert bool(logged(run, "q/gap")) == run.name.startswith("advantage"), run
    assert re.search(r"Return [\d.]+ \+/- [\d.]+ over 20 episodes", printed)
    assert "dqn finished" in printed and "advantage finished" in printed
    assert "advantage.py" in Path("comparison.html").read_text()
    pixels = matplotlib.image.imread("comparison.png")[..., :3]
    for colour in ("tab:blue", "tab:orange"):
        columns = np.isclose(pixels, matplotlib.colors.to_rgb(colour), atol=0.05).all(axis=2).any(axis=0)
        assert columns.mean() > 0.5, f"No {colour} curve crosses the figure."


@pytest.mark.slow
@pytest.mark.ci
def test_the_readmes_policy_is_scored_recorded_and_imitated(run_chain):
    """The README's Python block is `examples/custom_loss.py`, which `test_examples.py` runs."""
    printed = run_chain("readme", lambda code: "def munchausen_loss" not in code, steps=240, eval_every=120)
    runs = trained_runs(6)
    assert "over 100 episodes" in printed and "Wrote 5,000 steps to demos.npz" in printed
    with np.load("demos.npz") as demos:
        assert demos["observations"].shape == (5000, 3)
    cloned = [losses for run in runs if (losses := logged(run, "validation_loss"))]
    assert len(cloned) == 3 and all(min(losses) < losses[0] for losses in cloned)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_robot_is_trained_exported_and_distilled(run_chain):
    import onnxruntime

    run_chain("robots", steps=11_000, eval_every=11_000)
    trained_runs(3)
    (given,) = onnxruntime.InferenceSession("go1.onnx").get_inputs()
    assert given.shape[1:] == [48] and logged("runs/student", "actor/loss")


@pytest.mark.slow
def test_a_suite_is_swept_and_drawn(run_chain):
    run_chain("pixels", steps=2100, seeds=1)
    trained_runs(2)
    assert Path("suite.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_hindsight_learns_to_flip_bits_and_takes_the_manuals_strategy(run_chain):
    run_chain("goals", eval_every=3000)
    trained_runs(2)
    assert result("runs/bits")["eval_return"] > -5, "a policy that never reaches the goal gets -8"
    assert has_setting("runs/final", "her_copies = 1")


@pytest.mark.slow
def test_a_run_is_followed_resumed_scored_filmed_and_exported(run_chain):
    printed = run_chain("running", steps=1200, actors=1, seeds=1)
    trained_runs(3 + 2)
    assert result("runs/acrobot")["env_steps"] >= 2400 and has_setting("runs/acrobot", "batch = 128")
    assert '"resume"' in Path("runs/acrobot/history.jsonl").read_text()
    assert "Acrobot-v1" in Path("compared.html").read_text()
    assert re.search(r"(?m)^\d+ \d+\.\d+$", printed), "The callback printed no return."
    [scores] = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert len(scores["returns"]) == 100 and scores["mean_return"] == pytest.approx(
        np.mean(scores["returns"])
    )
    assert Path("acrobot.mp4").read_bytes()[4:8] == b"ftyp"
    assert re.search(r"(?m)^action: [012]$", printed)
    assert re.search(r"(?m)^actions: \[[012] [012] [012]\]$", printed)
    assert re.search(r"(?m)^ONNX actions: \[[012] [012] [012]\]$", printed)
    assert len(re.search(r"(?m)^Q-values: \[(.*)\]$", printed)[1].split()) == 3


@pytest.mark.slow
def test_a_study_is_tuned_plotted_cloned_and_fine_tuned(run_chain):
    printed = run_chain("experiments", steps=1200)
    trained_runs(2 + 3)
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert "agent.learning_rate" in printed and "eval_return" in printed
    assert "agent.learning_rate" in Path("points.csv").read_text()
    assert logged("runs/fine-tuned", "eval_env_steps")[0] == 0


@pytest.mark.slow
def test_a_wrapper_and_a_curriculum_shape_the_manuals_environments(run_chain):
    run_chain("environments", steps=6000)
    trained_runs(2)
    assert max(logged("runs/minigrid", "episode_length")) <= 50
    [change] = json.loads(Path("runs/curriculum/env-changes.json").read_text())["changes"]
    assert (change["name"], change["value"]) == ("force_mag", 5.0)


@pytest.mark.slow
def test_the_manuals_games_are_trained_played_and_filmed(run_chain):
    printed = run_chain("games", steps=6000)
    trained_runs(2)
    assert logged("runs/talk", "eval_return/speaker")
    assert logged("runs/noughts", "eval_return/earlier_versions")
    [scores] = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert scores["win_rate"] > scores["loss_rate"]
    assert Path("game.gif").read_bytes().startswith(b"GIF")
    assert re.search(r"(?m)^all: \{'speaker_0': .*'listener_0': .*\}\none: [0-4]$", printed)


@pytest.mark.slow
@pytest.mark.ci
def test_the_manuals_loss_agent_and_add_on_train(run_chain):
    # The README has the same `check` command.
    run_chain("writing", lambda code: "repertory check examples/" not in code, steps=8000, eval_every=1000)
    trained_runs(3)
    assert logged("runs/sarsa", "q/error") and max(logged("runs/sarsa", "eval_return")) > LEARNED
    assert has_setting("runs/boltzmann", "temperature = 0.2") and logged("runs/boltzmann", "q/loss")
    assert has_setting("runs/effort", "effort_cost = 0.5")
    costs = logged("runs/effort", "effort/cost")
    assert costs and all(0 < cost <= 0.5 for cost in costs)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.reverb
def test_a_served_run_learns_from_actors_that_join(tmp_path, monkeypatch):
    """These commands run side by side, so they need a real shell."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for language, code in blocks(ROOT / "docs/deployment.md"):
        if "--launcher ray" not in code:
            command = ["bash", "-ec", f"{code}wait ${{!:-}}"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=110)
            assert language == "sh" and done.returncode == 0, done.stderr
    trained_runs(2)
    assert max(logged("runs/served", "joined_actors")) >= 1


@pytest.mark.slow
@pytest.mark.ray
def test_the_manuals_ray_command_trains_on_ray(run_chain):
    run_chain("deployment", lambda code: "--launcher ray" in code, steps=1200)
    [run] = trained_runs(1)
    assert has_setting(run, 'launcher = "ray"')


@pytest.mark.slow
@pytest.mark.parametrize("start", LONG_RUNS)
def test_the_long_examples_start_to_learn(start, tmp_path):
    (line,) = {line for page in PAGES for line in page.read_text().splitlines() if line.startswith(start)}
    with small_runs.limited(steps=400, actors=1):
        run_command(f"{line} --eval-episodes 0 --out '{tmp_path}'")
    assert result(tmp_path)["updates"] > 0
