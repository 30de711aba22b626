"""A stored run keeps the rules that it began with, even where a new run would have others."""

import json
import shutil

import harness
import numpy as np
import pin_cases
import pytest

import repertory
from repertory import cli
from repertory.envs import curriculum
from repertory.store import curriculum_file

FORMAT_1 = harness.FIXTURES / "release-0.1.0/cases"
FOLDERS = sorted([*FORMAT_1.iterdir(), *(harness.FIXTURES / "format-2").iterdir()])
FOLDERS.append(ACTION_UNIT := harness.FIXTURES / "action-unit")
FOLDERS.append(CRITIC_KEYS := harness.FIXTURES / "critic-keys")
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda each: f"{each.parent.name}/{each.name}")


def assert_behaves_as_stored(folder, atol=1e-3):
    stored = json.loads((folder / "behaviour.json").read_text())
    for mode, actions in pin_cases.behaviour(folder.name, folder).items():
        np.testing.assert_allclose(actions, stored[mode], atol=atol, err_msg=mode)


@each_folder
def test_a_stored_policy_acts_as_it_did_on_any_python_with_no_code(folder):
    assert_behaves_as_stored(folder)


@pytest.mark.slow
@each_folder
def test_a_stored_run_resumes_with_its_weights_meaning_what_they_did(folder, tmp_path, capsys):
    out = shutil.copytree(folder, tmp_path / folder.name)
    before = harness.result(out)
    result = repertory.resume(out, steps=500, trust=True, **{"agent.learning_rate": 1e-12})
    assert result.updates > before["updates"] and "refilled" not in capsys.readouterr().err
    assert json.loads((out / "policy/policy.json").read_text())["format"] == {
        ACTION_UNIT: 4,
        CRITIC_KEYS: 5,
    }.get(folder, 2)
    # The normaliser's statistics go on changing, which may flip a sampled action or two.
    assert_behaves_as_stored(out, atol=0.05 if "normalised" in folder.name else 1e-3)
    assert cli.main(["eval", str(out), "--episodes", "2"]) == 0


@pytest.mark.parametrize(
    "folder",
    [
        *(FORMAT_1 / name for name in ("float-image", "wide-bounds", "mask-method")),
        harness.FIXTURES / "format-2/wide-bounds",
        ACTION_UNIT,
        CRITIC_KEYS,
    ],
    ids=lambda each: f"{each.parent.name}/{each.name}",
)
def test_a_stored_policy_is_rebuilt_under_its_own_rules(folder, tmp_path):
    out = shutil.copytree(folder, tmp_path / folder.name)
    for mode in ("greedy", "sample"):
        (out / f"policy/{mode}.jaxexport").unlink()
    assert_behaves_as_stored(out)


@pytest.mark.parametrize(
    ("name", "rule"),
    [("float-image", "scale_images"), ("wide-bounds", "explore_near_zero"), ("mask-method", "action_masks")],
)
def test_a_rule_cannot_be_changed_under_stored_weights(name, rule, tmp_path):
    out = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    with pytest.raises(ValueError, match=f"{rule} cannot change on a resume. It was false"):
        repertory.resume(out, steps=500, trust=True, **{rule: True})


@pytest.mark.parametrize(
    ("folder", "unit", "was"),
    [
        (ACTION_UNIT, 10, "3.0"),
        (ACTION_UNIT, "none", "3.0"),
        (harness.FIXTURES / "format-2/wide-bounds", 1, "none"),
    ],
)
def test_the_action_unit_cannot_be_changed_under_stored_weights(folder, unit, was, tmp_path):
    out = shutil.copytree(folder, tmp_path / "run")
    with pytest.raises(ValueError, match=f"action_unit cannot change on a resume. It was {was}"):
        repertory.resume(out, steps=500, trust=True, action_unit=unit)


@pytest.mark.oldest
def test_an_export_written_on_python_3_10_opens_on_any_python():
    folder = FORMAT_1 / "custom-agent"
    actions = repertory.load_export(folder / "exported.jax").call(np.arange(3, dtype=np.int32))
    np.testing.assert_allclose(
        actions, json.loads((folder / "behaviour.json").read_text())["greedy"], atol=1e-3
    )
    with pytest.raises(ValueError, match=r"Cannot read .*run\.json as an exported policy"):
        repertory.load_export(folder / "run.json")


def test_damage_to_the_parameters_of_format_1_shows_against_the_result(tmp_path):
    out = shutil.copytree(FORMAT_1 / "wide-bounds", tmp_path / "wide-bounds")
    file = out / "policy/params.safetensors"
    file.write_bytes(file.read_bytes()[:-3] + b"abc")
    with pytest.raises(ValueError, match=r"params\.safetensors is damaged.*resume"):
        repertory.load_policy(out)
    repertory.resume(out, trust=True)
    assert_behaves_as_stored(out)


def test_a_run_of_format_1_that_lost_its_checkpoints_is_not_started_again(tmp_path):
    out = shutil.copytree(FORMAT_1 / "wide-bounds", tmp_path / "run")
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(ValueError, match="are gone"):
        repertory.resume(out, steps=500)
    # As if it had been killed, well after a checkpoint was due.
    (out / "result.json").unlink()
    with open(out / "metrics.jsonl", "a") as file:
        print(json.dumps({"env_steps": 999, "updates": 99, "seconds": 300}), file=file)
    with pytest.raises(ValueError, match="are gone"):
        repertory.resume(out, steps=2000)


@pytest.mark.slow
def test_a_stored_game_plays_as_it_did_and_resumes_with_its_pool_and_its_curriculum(tmp_path):
    out = shutil.copytree(harness.FIXTURES / "self-play-2", tmp_path / "run")
    policy, before = repertory.load_policy(out), harness.final_state(out)
    for seat in ("first", "second"):
        moves = [policy({"observation": stones, "action_mask": [1, 1]}, agent=seat) for stones in (2, 4, 5)]
        assert moves == [1, 0, 1]
    assert curriculum.latest_values(curriculum_file.read(out).text) == {"forgets_last_turns": ()}
    assert repertory.resume(out, steps=3200, trust=True).env_steps >= 3200
    after = harness.final_state(out)
    assert (pool := [name for name in before if name.startswith(".pool")])
    assert all(np.array_equal(before[name], after[name]) for name in pool)
