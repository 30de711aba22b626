"""A Minari dataset is read whole, and without running what it names."""

import json
import os

import harness
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from repertory import cli
from repertory.data.datasets import convert, dataset_files
from repertory.envs import masks
from repertory.envs.space_json import from_json
from repertory.envs.spec import EnvSpec as Spec
from repertory.workflows import training

minari = pytest.importorskip("minari")
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.timeout(120)]

VECTOR, IMAGE = spaces.Box(-5, 5, (4,)), spaces.Box(0, 255, (32, 32, 3), np.uint8)
BOTH = ("observation_space", "action_space")


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Writes a dataset whose `env_spec` leaves the file `ran` behind if it is imported."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "their_env.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")

    def write(space, observations, infos=None, actions=None, action_space=None):
        episode = minari.data_collector.EpisodeBuffer(
            observations=observations,
            actions=np.array([0, 1, 1]) if actions is None else actions,
            infos=infos,
            rewards=[1.0, 2.0, 3.0],
            terminations=[False, False, True],
            truncations=[False] * 3,
        )
        minari.create_dataset_from_buffers(
            "test-v0", [episode], observation_space=space, action_space=action_space or spaces.Discrete(2)
        )
        return tmp_path / "test-v0/data"

    yield write
    assert not (tmp_path / "ran").exists()


def drop(folder, names):
    metadata = json.loads((folder / "metadata.json").read_text())
    kept = {name: value for name, value in metadata.items() if name not in names}
    kept["env_spec"] = EnvSpec("Theirs-v0", "their_env:make").to_json()
    (folder / "metadata.json").write_text(json.dumps(kept))


def read(folder):
    with dataset_files.opened(folder) as columns:
        return {name: each.read() for name, each in columns.fields.items()}, columns.spaces


def rows(space):
    space.seed(0)
    return np.array([space.sample() for _ in range(4)])


@pytest.mark.parametrize("missing", [BOTH[:1], BOTH[1:], BOTH])
def test_a_missing_space_comes_from_the_data_and_not_from_the_entry_point(missing, make):
    space = spaces.Dict(image=IMAGE, parts=spaces.Tuple([VECTOR, spaces.Discrete(3)]))
    folder = make(space, {"image": rows(IMAGE), "parts": (rows(VECTOR), np.array([0, 1, 2, 2]))})
    whole, _ = read(folder)
    drop(folder, missing)
    arrays, described = read(folder)
    np.testing.assert_equal(arrays, whole)
    observations = from_json(described["observation_space"])
    assert observations["image"] == IMAGE and observations["parts"][1] == spaces.Discrete(3)
    assert (observations == space) == (BOTH[0] not in missing)
    assert from_json(described["action_space"]) == spaces.Discrete(2)


def test_a_dataset_with_no_spaces_is_accepted_for_training(make):
    drop(folder := make(VECTOR, rows(VECTOR)), BOTH)
    prepared = harness.prepare("bc", "CartPole-v1", dataset=folder, validation=0, **{"agent.batch": 1})
    assert prepared.sampler.updates_per_epoch("dataset") == 3


def test_a_space_that_the_data_does_not_show_is_refused_with_the_entry_point(make, tmp_path, capsys):
    drop(folder := make(spaces.Text(3), ["a", "b", "c", "d"]), BOTH)
    assert cli.main(["train", "bc", "CartPole-v1", f"--dataset={folder}", f"--out={tmp_path}/run"]) == 2
    said = capsys.readouterr().err
    assert "their_env:make" in said and "minari.MinariDataset(" in said


def test_a_frame_of_postscript_is_not_run(make, tmp_path, monkeypatch):
    import h5py

    (tmp_path / "gs").write_text(f"#!/bin/sh\n: > '{tmp_path / 'ran'}'\n")
    (tmp_path / "gs").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    folder = make(IMAGE, rows(IMAGE))
    frame = np.frombuffer(
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 32 32\n%%EndComments\n%%EOF\n", np.uint8
    )
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = np.tile(frame, (4, 1))
    with pytest.raises(ValueError, match="Cannot read"):
        read(folder)


def load(folder, env=None):
    with dataset_files.opened(folder) as columns:
        chunk = convert.to_chunk(columns, env or convert.spec_from_columns(columns), [])
    return chunk, " ".join(columns.account())


@pytest.mark.parametrize("missing", [(), BOTH[:1]])
def test_text_that_a_wrapper_removes_is_left_out(missing, make, tmp_path):
    space = spaces.Dict(image=IMAGE, mission=spaces.Text(3), place=VECTOR)
    folder = make(space, {"image": rows(IMAGE), "mission": ["a", "b", "c", "d"], "place": rows(VECTOR)})
    drop(folder, missing)
    chunk, account = load(folder, Spec(None, spaces.Dict(place=VECTOR), spaces.Discrete(2)))
    np.testing.assert_array_equal(chunk.obs["place"], rows(VECTOR))
    assert "observations/mission" in account.partition("Not used")[2]
    only_image = Spec(None, IMAGE, spaces.Discrete(2))
    chunk, account = load(folder, only_image)
    assert chunk.obs.shape == (4, 32, 32, 3) and "observations/image as observations" in account
    training._store_dataset(folder, tmp_path)  # The copy that a run keeps of a dataset given in Python.
    np.testing.assert_array_equal(load(tmp_path / "dataset.npz", only_image)[0].obs, chunk.obs)
    with pytest.raises(ValueError, match=r"'observations/mission' is no array.*--wrapper"):
        load(folder)


MASKS = np.int8([[1, 0], [0, 1], [1, 1], [0, 0]])


@pytest.mark.parametrize("missing", [(), BOTH[:1]])
def test_the_masks_in_infos_reach_the_observations_and_other_infos_are_listed(missing, make):
    drop(folder := make(VECTOR, rows(VECTOR), {"action_mask": MASKS, "prob": np.ones(4)}), missing)
    masked = Spec(None, masks.folded_space(VECTOR, spaces.Discrete(2)), spaces.Discrete(2), masked=True)
    for env in (masked, None):
        chunk, account = load(folder, env)
        np.testing.assert_array_equal(chunk.obs["action_mask"], MASKS)
        assert "infos/action_mask as action_masks" in account and account.endswith("Not used: infos/prob.")
    _, account = load(folder, Spec(None, VECTOR, spaces.Discrete(2)))
    assert account.endswith("Not used: infos/action_mask, infos/prob.")


def test_a_nested_mask_is_flattened(make):
    space, actions = spaces.MultiDiscrete([2, 2]), np.array([[0, 1], [1, 0], [1, 0]])
    folder = make(VECTOR, rows(VECTOR), {"action_mask": (MASKS, MASKS[:, ::-1])}, actions, space)
    np.testing.assert_array_equal(load(folder)[0].obs["action_mask"], np.hstack([MASKS, MASKS[:, ::-1]]))


def test_masks_that_may_be_from_before_or_after_each_step_are_not_guessed_at(make):
    chunk, account = load(make(VECTOR, rows(VECTOR), {"action_mask": MASKS[:3]}))
    assert chunk.obs.shape == (4, 4) and "'infos/action_mask' is not read" in account
