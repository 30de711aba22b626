"""Datasets load in their common forms, and a broken one is refused with the field's name and the row."""

import io
import pickle
import tracemalloc
import zipfile

import h5py
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given
from hypothesis import strategies as st

from repertory.core import Dataset
from repertory.data.datasets import convert, dataset_files
from repertory.data.datasets.sampler import DatasetSampler
from repertory.envs.spec import EnvSpec
from repertory.runtime import machine

ENV_INFO = EnvSpec(None, spaces.Box(-9, 9, (2,)), spaces.Box(0, 4, (1,)))


def clean(**changes):
    """Two steps to a termination, three to a time limit, and two more that are cut short."""
    fields = {
        "observations": np.arange(14, dtype=np.float32).reshape(7, 2),
        "actions": np.float32([[0], [1], [2], [3], [4], [0], [1]]),
        "rewards": np.arange(1, 8, dtype=np.float32),
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
        **changes,
    }
    return {name: value for name, value in fields.items() if value is not None}


def load(source, env_info=ENV_INFO, rewards=True):
    with dataset_files.opened(source) as columns:
        return convert.to_chunk(columns, env_info, ["rewards"] * rewards)


def assert_same(one, other):
    for ours, theirs in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def steps(chunk):
    """Each real step's observation, action, reward, terminal flag and next observation."""
    rows = np.flatnonzero(~chunk.first[1:])
    return list(
        zip(
            chunk.obs[rows, 0],
            chunk.action[rows, 0],
            chunk.reward[rows],
            chunk.terminal[rows],
            chunk.obs[rows + 1, 0],
            strict=True,
        )
    )


def test_a_step_whose_successor_is_unknown_gives_only_its_observation():
    assert steps(load(clean())) == [
        (0, -1, 1, 0, 2),
        (2, -0.5, 2, 1, 2),
        (4, 0, 3, 0, 6),
        (6, 0.5, 4, 0, 8),
        (10, -1, 6, 0, 12),
    ]


def test_next_observations_keep_every_step_and_show_where_transitions_do_not_join():
    following = clean()["observations"] + 2
    following[2] = -1
    chunk = load(clean(next_observations=following))
    assert [step[-1] for step in steps(chunk)] == [2, 4, -1, 8, 10, 12, 14]
    assert chunk.obs[chunk.first, 0].tolist() == [0, 4, 6, 10]


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.int64),
        lambda array: array.astype(">f4"),
        lambda array: array.reshape(7, -1),
        np.squeeze,
        lambda array: tuple(array.tolist()),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_ordinary_differences_load_the_same(change):
    assert_same(load({name: change(array) for name, array in clean().items()}), load(clean()))


def test_npz_and_hdf5_load_the_same_and_unused_fields_are_not_read(tmp_path):
    np.savez(tmp_path / "a.npz", **clean(), infos=np.array([{}] * 7))
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update({**clean(), "infos/qpos": np.zeros(3), "metadata/algorithm": "sac"})
    with np.load(tmp_path / "a.npz") as opened:
        assert_same(load(opened), load(clean()))
    for name in ("a.npz", "a.hdf5"):
        assert_same(load(tmp_path / name), load(clean()))


def test_rewards_and_flags_may_be_absent_where_none_are_needed():
    assert not load(clean(rewards=None), rewards=False).reward.any()
    assert len(steps(load(clean(rewards=None, terminals=None, timeouts=None), rewards=False))) == 6


def with_value(name, row, value):
    array = clean()[name].astype(float)
    array[row] = value
    return clean(**{name: array})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (clean(actions=None), "no field 'actions'"),
        (clean(rewards=None), "no field 'rewards'"),
        (clean(terminals=None), "no field 'terminals'"),
        (
            clean(observations=None, observation=np.zeros((7, 2))),
            "no field 'observations'. Is it 'observation'",
        ),
        (clean(rewards=np.zeros(6)), "'rewards' has 6 rows, and 'actions' has 7"),
        (clean(observations=np.zeros((8, 2))), "'observations' has 8 rows"),
        (clean(observations=np.zeros((7, 3))), r"'observations' has rows of shape \(3,\), where \(2,\)"),
        (clean(observations=[[0, 0]] * 6 + [[0]]), "'observations' holds Python objects"),
        (clean(rewards=np.array(["1"] * 7)), "'rewards' holds <U1"),
        (with_value("observations", 3, np.nan), "'observations' has NaN or infinity at row 3"),
        (with_value("rewards", 6, 1e300), "'rewards' has NaN or infinity at row 6"),
        (with_value("actions", 5, 4.5), "'actions' is outside Box.* at row 5.* Rescale"),
        (with_value("terminals", 2, 0.5), "'terminals' is neither 0 nor 1 at row 2"),
        ({name: array[:0] for name, array in clean().items()}, "is empty"),
        (clean(timeouts=None, dones=np.zeros(7)), "has 'dones', which is not read"),
        ([1, 2], "should be a path"),
    ],
)
def test_a_broken_dataset_is_refused_by_name_and_row(data, message):
    with pytest.raises(ValueError, match=message):
        load(data)


@pytest.mark.parametrize(
    ("action", "bound", "is_said"), [(4.3, 4, True), (-0.3, 0, True), (4.0001, 4, False)]
)
def test_an_action_just_outside_its_bounds_is_clipped(action, bound, is_said):
    with dataset_files.opened(with_value("actions", 5, action)) as columns:
        assert_same(convert.to_chunk(columns, ENV_INFO, []), load(with_value("actions", 5, bound)))
    assert any("In 1 of 7 steps, 'actions'" in notice for notice in columns.notices) == is_said


@pytest.mark.parametrize("action", [1.5, 0, 4])
def test_a_discrete_action_must_be_in_its_space(action):
    env_info = EnvSpec(None, ENV_INFO.observation_space, spaces.Discrete(3, start=1))
    assert load(clean(actions=np.full(7, 3.0)), env_info).action[0] == 2
    with pytest.raises(ValueError, match=r"'actions' is outside Discrete.* at row 2"):
        load(clean(actions=[1, 1, action, 1, 1, 1, 1]), env_info)


def test_masks_join_the_observation_and_a_forbidden_action_is_refused():
    data = clean(actions=np.zeros(7, int), action_masks=np.tile([1, 0], (7, 1)))
    data["next_observations"] = data["observations"] + 2
    with dataset_files.opened(data) as columns:
        env_info = convert.spec_from_columns(columns)
    chunk = load(data, env_info)
    assert chunk.first.sum() == 3 and chunk.obs["action_mask"][0].tolist() == [1, 0]
    with pytest.raises(ValueError, match="forbidden by 'action_masks' at row 6"):
        load({**data, "actions": np.arange(7) // 6}, env_info)


def test_the_memory_estimate_covers_the_peak(monkeypatch):
    data = {"observations": np.zeros((10**5, 30), np.uint8), "actions": np.zeros((10**5, 30), np.float32)}
    estimates, box = [], spaces.Box(-1, 1, (30,))
    monkeypatch.setattr(machine, "require_memory", lambda size, *rest, **more: estimates.append(size))
    tracemalloc.start()
    load(data, EnvSpec(None, box, box), rewards=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < max(estimates) < 2 * peak


def test_nothing_is_unpickled(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.savez(tmp_path / "a.npz", **clean(observations=np.array([Touches()] * 7)))
    (tmp_path / "b.npz").write_bytes(pickle.dumps(Touches()))
    for name in ("a.npz", "b.npz"):
        with pytest.raises(ValueError, match=r"never (unpickled|loaded)"):
            load(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_a_file_that_is_cut_short_too_new_or_too_large_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **clean(), repertory_format=2)
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        load(tmp_path / "a.npz")
    (tmp_path / "b.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"Cannot read .*b\.npz"):
        load(tmp_path / "b.npz")
    with zipfile.ZipFile(tmp_path / "c.npz", "w") as archive:  # It has only headers, so reading would fail.
        for name, array in clean().items():
            header, shape = io.BytesIO(), (10**12, *array.shape[1:])
            np.lib.format.write_array_header_1_0(
                header, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"1,000,000,000,000 steps would take about [\d,.]+ GB"):
        load(tmp_path / "c.npz")


def test_with_no_environment_the_spaces_come_from_the_data():
    obs = {"place": np.arange(7), "both": (np.zeros((7, 2)), np.zeros((7, 3, 3), np.uint8))}
    with dataset_files.opened(clean(observations=obs)) as columns:
        env_info = convert.spec_from_columns(columns)
    both = spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 255, (3, 3), np.uint8)])
    assert env_info.observation_space == spaces.Dict(place=spaces.Discrete(7), both=both)
    assert env_info.action_space == ENV_INFO.action_space


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_loads_by_id_by_folder_and_as_an_object(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data, space = clean(), spaces.Dict(a=ENV_INFO.observation_space)
    following = data["observations"] + 2
    episodes = [
        EpisodeBuffer(
            observations={"a": np.concatenate([data["observations"][part], following[part][-1:]])},
            actions=data["actions"][part],
            rewards=data["rewards"][part].tolist(),
            terminations=data["terminals"][part].tolist(),
            truncations=data["timeouts"][part].tolist(),
        )
        for part in (slice(2), slice(2, 5), slice(5, 7))
    ]
    made = minari.create_dataset_from_buffers(
        "own/test-v0", episodes, observation_space=space, action_space=ENV_INFO.action_space
    )
    for source in ("own/test-v0", tmp_path / "own/test-v0", made):
        assert_same(
            load(source, EnvSpec(None, space, ENV_INFO.action_space)),
            load(clean(next_observations=following)),
        )


def counting(lengths):
    """Every step's reward is its number, from 1."""
    count = sum(lengths)
    data = {"observations": np.zeros((count, 2)), "actions": np.zeros(count), "rewards": 1 + np.arange(count)}
    return load({**data, "terminals": np.isin(1 + np.arange(count), np.cumsum(lengths))})


@given(st.lists(st.integers(1, 6), min_size=3, max_size=30), st.integers(1, 4), st.integers(1, 9))
def test_each_epoch_starts_one_window_at_each_training_step_and_none_sees_a_held_out_one(
    lengths, length, batch
):
    sampler = DatasetSampler(
        counting(lengths), {"a": Dataset(length=length, batch=batch)}, seed=0, validation=0.3
    )
    # With fewer than 10 episodes, the sampler holds out twentieths of the rows and not whole episodes.
    # Under 40 rows, the rows that it chooses may all lie between episodes, and then nothing is held out.
    assume(sampler.validation or len(lengths) >= 10 or sum(lengths) + len(lengths) > 40)
    held = sampler.validation["a"]
    held = set(held.reward[held.weight > 0])
    count = sum(lengths) - len(held)
    assert held and sampler.updates_per_epoch("a") == count / batch
    drawn = sampler.draw(0, 2 * count)["a"]
    assert not held & set(drawn.reward[drawn.weight > 0])
    for epoch in drawn.reward[..., 0].reshape(-1, count):
        assert set(epoch) == set(range(1, sum(lengths) + 1)) - held
    assert_same(sampler.draw(1, 1)["a"], jax.tree.map(lambda leaf: leaf[1:2], drawn))
    if len(lengths) >= 10:
        episodes = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
        assert all(len({step in held for step in episode}) == 1 for episode in episodes)
