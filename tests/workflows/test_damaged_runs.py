"""A damaged run folder gives a clear error or a correct recovery, and never a wrong or a worse policy."""

import contextlib
import dataclasses
import functools
import json
import shutil

import agents
import envs
import harness
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import repertory
from repertory import cli
from repertory.core.errors import UsageError
from repertory.store import checkpoint
from repertory.workflows.report import writing

AGENT, ENV = f"{harness.SUPPORT / 'agents.py'}:drifter", f"{harness.SUPPORT / 'envs.py'}:Aim"
OBSERVATIONS = np.array([[99.0], [101.0]])
POLICY_FILES = ["policy.json", "params.safetensors", "greedy.jaxexport", "sample.jaxexport"]
FILES = [
    *[
        "run.json",
        "config.toml",
        "result.json",
        "metrics.jsonl",
        "history.jsonl",
        "nodes.json",
        "has-saved",
    ],
    *["best/score.json", *(f"{folder}/{name}" for folder in ("policy", "best") for name in POLICY_FILES)],
    *(
        f"checkpoints/000002/{name}"
        for name in ("manifest.json", "manifest.json.sha256", "state.safetensors")
    ),
    *["checkpoints/000002/replay/items.npy", "checkpoints/000002/replay/priorities.npy"],
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("original")
    repertory.train(AGENT, ENV, steps=400, launcher="inline", eval_episodes=1, out=out)
    repertory.resume(out, steps=800)
    assert all((out / name).is_file() for name in FILES)
    return out


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def actions(folder):
    return repertory.load_policy(folder)(OBSERVATIONS).tolist()


undamaged_actions = functools.cache(actions)


def damage(file, how, place):
    data = bytearray(file.read_bytes())
    at = int(place * max(0, len(data) - 1))
    if how == "flip" and data:
        data[at] ^= 1
    elif how == "digit":  # The damage that a text file is least likely to show.
        digits = [index for index, byte in enumerate(data) if chr(byte) in "12345678"] or [None]
        if (at := digits[int(place * (len(digits) - 1))]) is not None:
            data[at] += 1
    replaced = {"cut": data[:at], "empty": b"", "list": b"[1]\n", "object": b'{"format": 1}\n'}
    file.unlink() if how == "delete" else file.write_bytes(replaced.get(how, data))


def check_damage(original, folder, name, how, place):
    out = shutil.copytree(original, folder / "run")
    damage(out / name, how, place)
    policy = "best" if name.startswith("best/") else "policy"
    with contextlib.suppress(UsageError):
        assert actions(out / policy) == undamaged_actions(original / policy)
    with contextlib.suppress(UsageError):
        writing.write([out], None)
    policy_files = {file: file.read_bytes() for file in out.glob("policy/*")}
    try:
        result = repertory.resume(out)
    except UsageError:
        assert (
            name in ("run.json", "config.toml")
            or name.endswith("/manifest.json")
            or name.endswith("/policy.json")
        ), name
        assert all(file.read_bytes() == data for file, data in policy_files.items())
    else:
        # The drifter's action follows its count of updates, so a policy that lost any would show.
        before, count = harness.result(original)["updates"], repertory.load_policy(out)._saved.params[0]
        assert count >= before and result.status == "finished"
        assert count > before or actions(out) == undamaged_actions(original / "policy")


KINDS = ["delete", "cut", "empty", "flip", "digit", "list", "object"]


@settings(max_examples=3)
@given(name=st.sampled_from(FILES), how=st.sampled_from(KINDS), place=st.floats(0, 1))
def test_any_damaged_or_missing_file_gives_an_error_or_a_recovery(
    original, tmp_path_factory, name, how, place
):
    check_damage(original, tmp_path_factory.mktemp("damaged"), name, how, place)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"),
    [(name, KINDS[(n + shift) % len(KINDS)]) for n, name in enumerate(FILES) for shift in (0, 3)],
)
def test_so_does_each_file_in_two_ways(original, tmp_path, name, how):
    check_damage(original, tmp_path, name, how, 0.6)


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("checkpoints/")])
def test_one_changed_bit_in_any_file_of_a_checkpoint_is_noticed(run, name):
    checkpoint.verify(run / "checkpoints/000002")
    damage(run / name, "flip", 0.99)
    with pytest.raises(checkpoint.Damaged, match="does not match its checksum"):
        checkpoint.verify(run / "checkpoints/000002")


@pytest.mark.parametrize("name", POLICY_FILES[:3])
def test_one_changed_bit_anywhere_in_a_policy_is_noticed_or_harmless(run, name):
    file, expected, refused = run / "policy" / name, actions(run), 0
    whole = file.read_bytes()
    for place in np.linspace(0, 1, 40):
        damage(file, "flip", place)
        try:
            assert actions(run) == expected
        except UsageError as error:
            refused += name in str(error)
        file.write_bytes(whole)
    assert refused > 30


@pytest.mark.parametrize(
    "also", [["result.json", "history.jsonl"], ["has-saved", "history.jsonl"], ["result.json", "has-saved"]]
)
def test_a_run_whose_checkpoints_are_gone_is_not_started_again(run, also, capsys):
    expected = actions(run)
    shutil.rmtree(run / "checkpoints")
    for name in also:
        (run / name).unlink()
    assert cli.main(["resume", str(run), "--steps", "900"]) == 2
    assert "are gone" in capsys.readouterr().err and actions(run) == expected


@pytest.mark.slow
def test_a_run_with_no_env_keeps_its_spaces_and_acts_on_states_that_its_data_lacked(tmp_path):
    data = {"observations": np.arange(40) % 4, "actions": np.arange(40) % 2, "action_mask": np.ones((40, 3))}
    options = {"steps": 16, "launcher": "inline", "action_masks": False, **harness.SMALL}
    repertory.train("bc", dataset=data, out=tmp_path, **options)
    assert repertory.load_policy(tmp_path)(12) in (0, 1)
    np.savez(tmp_path / "fewer.npz", observations=np.arange(40) % 3, actions=np.zeros(40, int))
    assert repertory.resume(tmp_path, steps=32, dataset=tmp_path / "fewer.npz").updates == 32


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(run):
    shutil.rmtree(run / "checkpoints")
    for name in ("result.json", "has-saved", "history.jsonl"):
        (run / name).unlink()
    assert repertory.resume(run).status == "finished"
    harness.assert_never_backwards(run)


@pytest.mark.parametrize("folders", [["policy"], ["policy", "best"]])
def test_a_missing_policy_is_rebuilt_without_training(run, folders):
    expected, before = actions(run), harness.result(run)
    for name in folders:
        shutil.rmtree(run / name)
    with pytest.raises(ValueError, match=r"holds no policy\. `repertory resume"):
        repertory.load_policy(run)
    repertory.resume(run)
    assert actions(run) == expected and harness.result(run) == before


@pytest.mark.parametrize("command", ["resume", "eval", "report"])
def test_an_empty_settings_file_is_refused(run, command, capsys):
    (run / "config.toml").write_text("")
    assert cli.main([command, str(run)]) == 2 and "empty or cut short" in capsys.readouterr().err


def test_a_resume_says_what_changed_and_keeps_a_setting_whose_line_is_gone(run, capsys):
    text = (run / "config.toml").read_text()
    (run / "config.toml").write_text(text.replace("eval_episodes = 1\n", ""))
    repertory.resume(run, steps=900, **{"agent.gain": 2})
    changes = "steps from 800 to 900, agent.gain from 1.0 to 2.0"
    assert f"Changed {changes}." in capsys.readouterr().err and changes in (run / "report.html").read_text()
    assert "eval_episodes = 1\n" in (run / "config.toml").read_text()


def test_hand_edited_metrics_are_passed_over(run, capsys):
    rows = (run / "metrics.jsonl").read_text().splitlines()
    edits = ['{"note": "mine"}', '{"env_steps": "9", "updates": null, "seconds": []}', "# a comment", ""]
    edits.append(json.dumps({**json.loads(rows[3]), "episode_return": "high", "note": {"a": [1]}}))
    (run / "metrics.jsonl").write_text("\ufeff" + "\r\n".join([*rows[:4], *edits, *rows[4:]]))
    assert repertory.resume(run, steps=900).env_steps >= 900
    assert "3 lines of" in capsys.readouterr().err and not (run / "logs/abandoned-metrics.jsonl").exists()


@pytest.mark.parametrize("change", [{"agent": 5}, {"import_path": None}, {"env_spec": "{"}])
def test_a_hand_edited_description_is_refused_by_name(run, change, capsys):
    (run / "run.json").write_text(json.dumps({**json.loads((run / "run.json").read_text()), **change}))
    assert cli.main(["resume", str(run)]) == 2 and next(iter(change)) in capsys.readouterr().err


def test_the_best_policy_outlasts_the_loss_of_its_score(run):
    rows = [{**row, "eval_return": 100} if "eval_return" in row else row for row in harness.metrics(run)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (run / "best/score.json").unlink()
    expected = actions(run / "best")
    repertory.resume(run, steps=1000)
    assert actions(run / "best") == expected != actions(run)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("export --out p.tflite", "cannot write .tflite. Name the file p.jax"),
        ("record --out d.hdf5", "cannot write .hdf5"),
        ("report --out metrics.jsonl", "cannot write .jsonl"),
        ("export --out policy/greedy.jaxexport", "one of the files of the run"),
    ],
)
def test_no_file_is_written_under_a_name_that_promises_something_else(
    run, words, message, capsys, monkeypatch
):
    monkeypatch.chdir(run)
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert cli.main([*words.split(), "."]) == 2 and message in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


def test_a_state_with_bfloat16_arrays_resumes(tmp_path):
    def agent(task):
        ticker = agents.ticker(task)

        def update(state, *rest):
            new, report = ticker.update(state, *rest)
            return {**new, "half": state["half"] + 1}, report

        extra = {"half": jnp.zeros((), jnp.bfloat16)}
        return dataclasses.replace(ticker, init=lambda key: {**ticker.init(key), **extra}, update=update)

    first = repertory.train(agent, envs.Constant, steps=300, launcher="inline", eval_episodes=0, out=tmp_path)
    updates, half = (
        repertory.resume(tmp_path, agent, steps=400).updates,
        harness.final_state(tmp_path)["['half']"],
    )
    assert half.dtype == jnp.bfloat16 and float(half) == updates > first.updates > 0


def test_a_state_that_no_checkpoint_could_hold_is_refused_at_the_start():
    def agent(task):
        ticker = agents.ticker(task)
        extra = {"odd": jnp.zeros(2, jnp.int4)}
        return dataclasses.replace(ticker, init=lambda key: {**ticker.init(key), **extra})

    with pytest.raises(ValueError, match=r"cannot hold the agent's \['odd'\], whose dtype is int4"):
        harness.prepare(agent, envs.Constant)
