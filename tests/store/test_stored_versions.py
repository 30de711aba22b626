"""Stored files from a later release, from an earlier one, and with edits that no release would make."""

import json
import shutil

import harness
import jax
import pytest

import repertory
from repertory.store import checkpoint, run_folder

OLD_RUN = harness.FIXTURES / "release-0.1.0/runs/dqn"


def test_an_export_in_a_later_format_is_refused(tmp_path):
    def repertory_policy_2(obs):
        return obs

    (tmp_path / "policy.jax").write_bytes(jax.export.export(jax.jit(repertory_policy_2))(1.0).serialize())
    with pytest.raises(ValueError, match="is in format 2, and this release reads up to 1"):
        repertory.load_export(tmp_path / "policy.jax")


@pytest.mark.parametrize("settings", ["[agent]\nbatch = 1\nbatch = 2\n", None])
def test_a_manifest_whose_settings_cannot_be_parsed_counts_as_damaged(settings, tmp_path):
    folder = shutil.copytree(checkpoint.folders(OLD_RUN / "checkpoints")[-1], tmp_path / "000001")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "settings": settings}))
    with pytest.raises(checkpoint.Damaged, match=r"manifest\.json"):
        checkpoint.verify(folder)


@pytest.mark.parametrize(
    ("has_trust_region", "env_changes", "version"),
    [(False, "", 1), (True, "", 3), (False, "[{}]", 4), (True, "[{}]", 4)],
)
def test_a_manifest_keeps_its_trust_region_and_its_curriculum_apart(has_trust_region, env_changes, version):
    old = checkpoint.Manifest.read(checkpoint.folders(OLD_RUN / "checkpoints")[-1])
    new = old.model_copy(update={"has_trust_region": has_trust_region, "env_changes": env_changes})
    assert old.env_changes is None and new.to_json()["format"] == version
    assert checkpoint.Manifest.from_json(new.to_json(), "manifest.json") == new


def test_a_run_of_the_first_release_has_a_value_for_every_setting_that_a_run_stores(tmp_path):
    repertory.train("dqn", "CartPole-v1", out=tmp_path, steps=8, launcher="inline", eval_episodes=0)
    assert run_folder.settings_in_effect(OLD_RUN).keys() == run_folder.settings(tmp_path).keys()
