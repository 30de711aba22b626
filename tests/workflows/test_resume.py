"""Checkpoints, and going on from them."""

import functools
import json
import os
import shutil
import subprocess
import sys

import agents
import envs
import harness
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.data.replay import saved_replay
from repertory.data.replay.service import Table
from repertory.settings import fields
from repertory.settings.run_settings import RunSettings
from repertory.store import checkpoint
from repertory.store.result import read_result

COUNTING = f"{harness.SUPPORT / 'envs.py'}:Counting"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("original")
    repertory.train(harness.TICKER, COUNTING, steps=1000, launcher="inline", eval_episodes=1, out=out)
    repertory.resume(out, steps=2000)
    return out


@pytest.fixture
def run(original, tmp_path):
    """A finished run of 2000 steps, with checkpoints at 1000 and at 2000."""
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize("launcher", ["inline", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_resume_goes_on_where_the_run_was_under_another_launcher_and_actor_count(run, launcher, capfd):
    before, rows = harness.result(run), harness.metrics(run)
    assert cli.main(["resume", str(run), "--steps", "4000", "--launcher", launcher, "--actors", "3"]) == 0
    assert "refilled" not in capfd.readouterr().err
    after, new = harness.result(run), harness.metrics(run)[len(rows) :]
    assert harness.metrics(run)[: len(rows)] == rows and after["seconds"] > before["seconds"]
    harness.assert_never_backwards(run)
    assert 4000 <= after["env_steps"] <= 4000 + 3 * 8 * 4
    assert after["updates"] == pytest.approx(0.25 * (4000 - 200), abs=30), "no second warm-up"
    state = harness.final_state(run)
    assert state["['count']"] == state["['hidden']"] == after["updates"]
    first = next(row for row in new if "progress" in row)
    assert first["progress"] == pytest.approx(0.5, abs=0.03)
    assert first["most_lag"] > 50, "it learns from the steps that were saved"
    # A full replay spans 500 updates. Parameters from the beginning would be up to 950 old.
    assert max(row.get("most_lag", 0) for row in new) < 550, "no actor used parameters from the beginning"


@pytest.mark.slow
def test_networks_optimisers_normalisers_and_random_keys_all_go_on(tmp_path):
    """Offline, nothing is left to chance, so a run in two parts must equal one in one."""
    random = np.random.default_rng(0)
    data = {"observations": random.normal(5, 3, (300, 2)), "actions": random.normal(size=(300, 2))}
    data.update(rewards=random.random(300), terminals=random.random(300) < 0.1)
    options = {
        "dataset": data,
        "launcher": "inline",
        "agent.schedule": "constant",
        "agent.n_step": 2,
        **harness.SMALL,
    }
    whole = repertory.train("awr", steps=64, out=tmp_path / "whole", **options)
    half = repertory.train("awr", steps=32, out=tmp_path / "parts", **options)
    moved = shutil.move(tmp_path / "parts", tmp_path / "moved")
    assert repertory.resume(moved, steps=64).params_sha256 == whole.params_sha256 != half.params_sha256


def test_replay_comes_back_with_its_priorities_also_when_saved_behind_a_blocked_limiter(service, tmp_path):
    table = Table(item_bytes=3, size=5, exponent=0.5, min_size=2, min_diff=-1e9, max_diff=7)
    client = service(table)()
    items = np.uint8([[number, 0, 0] for number in range(9)])
    client.insert(items, 1.0 + np.arange(9))
    client.publish(b"parameters")
    client.post(b"an event")
    assert not client.flush(0.5)
    client.save(tmp_path / "saved")
    assert saved_replay.count(tmp_path / "saved") == 5
    ((found, priorities),) = saved_replay.blocks(tmp_path / "saved", 4, 3)
    assert found.tolist() == items[3:7].tolist() and priorities.tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    "launcher",
    ["inline", pytest.param("launchpad", marks=[pytest.mark.reverb, pytest.mark.slow])],
)
def test_learned_priorities_survive_a_resume(run, launcher):
    def saved():
        folder = harness.checkpoints(run)[-1]
        blocks = saved_replay.blocks(folder / "replay", checkpoint.saved_items(folder), size)
        return {bytes(item): priority for block in blocks for item, priority in zip(*block, strict=True)}

    size = np.load(harness.checkpoints(run)[-1] / "replay/items.npy").shape[1]
    before, old = saved(), harness.checkpoints(run)[-1]
    repertory.resume(run, steps=harness.result(run)["env_steps"] + 1, launcher=launcher)
    assert harness.checkpoints(run)[-1] != old, "the resumed run must save a replay of its own"
    kept = [before[item] == priority for item, priority in saved().items() if item in before]
    assert len(set(before.values())) > 30 and len(kept) > 450 and np.mean(kept) > 0.9
    assert not any("pending items" in log.read_text() for log in (run / "logs").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("why", ["was not saved", "was saved with other settings"])
def test_replay_that_cannot_come_along_is_refilled_first_with_a_notice(run, why, capfd):
    if why == "was not saved":
        repertory.resume(run, steps=2100, checkpoint_replay=False)
    before, rows = harness.result(run), len(harness.metrics(run))
    repertory.resume(run, steps=3000, **{"agent.pack": 4 if why == "was not saved" else 2})
    said = capfd.readouterr().err
    # Other tests take the absence of "refilled" to mean that replay was restored.
    assert f"Replay {why}" in said and "refilled" in said
    first = next(row for row in harness.metrics(run)[rows:] if row["updates"] > before["updates"])
    assert first["env_steps"] >= before["env_steps"] + 150 and first["most_lag"] < 20


def test_a_changed_setting_is_applied_from_a_flag_or_from_the_edited_file(run):
    count = harness.final_state(run)["['count']"]
    (run / "config.toml").write_text(
        (run / "config.toml").read_text().replace("steps = 2000", "steps = 2500")
    )
    assert cli.main(["resume", str(run), "--agent.gain", "0"]) == 0
    assert harness.final_state(run)["['count']"] > count == harness.final_state(run)["['hidden']"]
    assert "gain = 0.0" in (run / "config.toml").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--steps 3000 --agent.start 5", "agent.start cannot change on a resume"),
        ("--steps 3000 --seed 1", "seed cannot change"),
        ("--steps 500", "has already done 2,0"),
        ("--steps 3000 --env CartPole-v1", "was trained on. This resume changes env from"),
        ("--steps 3000 --add-normaliser true", "add_normaliser cannot change on a resume. It was false."),
        ("--steps 3000 --agent.gian 1", "Did you mean 'agent.gain'"),
    ],
)
def test_a_change_that_could_not_take_effect_is_refused_and_nothing_is_touched(run, words, message, capsys):
    def files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}

    before = files()
    assert cli.main(["resume", str(run), *words.split()]) == 2
    assert message in capsys.readouterr().err and files() == before


def test_whatever_takes_a_run_folder_takes_a_result(run, tmp_path):
    result = read_result(run)
    assert repertory.resume(result) == result and repertory.load_metrics(result) == harness.metrics(run)
    assert {row["run"] for row in repertory.load_metrics([result])} == {"run"}
    assert repertory.load_policy(result)([0, 0]) == 0
    assert repertory.export(result, tmp_path / "policy.jax").exists()
    assert fields.override(RunSettings(), {"init_from": result}).init_from == str(run)


def test_resuming_a_finished_run_changes_nothing(run, capsys):
    before = harness.result(run)
    assert repertory.resume(run).params_sha256 == before["params_sha256"]
    assert "already finished" in capsys.readouterr().err and harness.result(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("file", ["state.safetensors", "replay/items.npy", "manifest.json"])
def test_a_checkpoint_cut_short_gives_way_to_the_one_before(run, file, capsys):
    path = harness.checkpoints(run)[-1] / file
    os.truncate(path, path.stat().st_size - 1)
    result = repertory.resume(run, steps=2200)
    said = capsys.readouterr().err
    assert f"is damaged ({file}" in said and "from checkpoint 000001" in said
    assert harness.final_state(run)["['count']"] == result.updates
    harness.assert_never_backwards(run)
    assert (run / "logs/abandoned-metrics.jsonl").exists()


def test_with_no_sound_checkpoint_or_a_newer_format_a_resume_is_refused(run):
    manifest = harness.checkpoints(run)[-1] / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        repertory.resume(run, steps=3000)
    for folder in harness.checkpoints(run):
        (folder / "manifest.json").unlink()
    with pytest.raises(ValueError, match=r"Every checkpoint .* is damaged"):
        repertory.resume(run, steps=3000)


@pytest.mark.slow
def test_disk_use_stays_flat_and_the_best_policy_is_kept(tmp_path):
    class Falling(envs.Constant):
        episodes = 0

        def step(self, action):
            self.episodes += 1
            return np.ones(1, np.float32), -self.episodes, True, False, {}

    options = {"steps": 4000, "checkpoint_every": 0.001, "keep_checkpoints": 2, "eval_episodes": 1}
    repertory.train(agents.ticker, Falling, launcher="inline", out=tmp_path, **options)
    names = sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir())
    assert names[0] > 2 and names == [names[0], names[0] + 1]
    best = json.loads((tmp_path / "best/score.json").read_text())
    assert best["eval_return"] == -1 > harness.last(tmp_path, "eval_return")
    assert repertory.load_policy(tmp_path / "best")._saved.params == [best["updates"]]


@pytest.mark.slow
def test_factories_with_no_name_are_asked_for_again(tmp_path):
    agent, env = functools.partial(agents.ticker), functools.partial(envs.Constant)
    repertory.train(agent, env, steps=300, launcher="inline", eval_episodes=0, out=tmp_path)
    with pytest.raises(ValueError, match="agent that has no importable name"):
        repertory.resume(tmp_path, steps=600)
    assert repertory.resume(tmp_path, agent, env, steps=600).env_steps >= 600


FULL = """
mount -t tmpfs -o size=20m tmpfs "$1" && cp -r "$2" "$1/run" || exit 77
"$0" -m repertory resume "$1/run" --steps 1e8 --checkpoint-every 0.2 2> "$2.log" & run=$!
while [ -d "$1/run/checkpoints/000001" ]; do sleep 0.1; done
while :; do cat /dev/zero >> "$1/filler"; sleep 0.01; done 2> /dev/null & filler=$!
until grep -q "The one before" "$2.log" || ! kill -0 $run; do sleep 0.1; done
kill $run; wait $run; echo "full $?"
kill $filler
cp -r "$1/run" "$2-after"
"""


@pytest.mark.slow
def test_a_full_disk_is_reported_and_leaves_the_previous_checkpoint_whole(run, tmp_path, capsys):
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    words = ["unshare", "-rm", "sh", "-c", FULL, sys.executable, tmp_path / "disk", run]
    done = subprocess.run(words, capture_output=True, text=True, timeout=200)
    if done.returncode == 77:
        pytest.skip("cannot mount a small disk")
    said, after = (tmp_path / "run.log").read_text(), tmp_path / "run-after"
    assert done.stdout == "full 1\n" and "Traceback" not in said, said
    assert "No space left on device" in said and "The one before is whole" in said
    steps = harness.steps_done(after) + 500
    assert (
        repertory.resume(after, steps=steps).env_steps >= steps and "damaged" not in capsys.readouterr().err
    )
    harness.assert_never_backwards(after)
