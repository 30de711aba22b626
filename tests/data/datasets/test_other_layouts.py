"""Datasets as other libraries save them: other names, and the layout of a replay buffer."""

import numpy as np
import pytest
from gymnasium import spaces
from test_datasets import ENV_INFO, assert_same, clean, load

from repertory.data.datasets import convert, dataset_files
from repertory.envs.spec import EnvSpec

FOLLOWING = clean()["observations"] + 2


def full(**changes):
    return clean(**{"next_observations": FOLLOWING, **changes})


def account(data, env_info=ENV_INFO):
    with dataset_files.opened(data) as columns:
        convert.to_chunk(columns, env_info, ["rewards"])
    return " ".join(columns.account())


@pytest.mark.parametrize(
    ("field", "spelling"),
    [
        *(
            ("timeouts", each)
            for each in ("truncateds", "truncation", "time_outs", "Timeouts", "TimeLimit.truncated")
        ),
        *(("next_observations", each) for each in ("next_observation", "next_states", "next_obs", "new_obs")),
        ("timeouts", "infos/TimeLimit.truncated"),
        ("terminals", "terminateds"),
        ("rewards", "reward"),
    ],
)
def test_another_spelling_of_an_optional_field_is_read_and_reported(field, spelling):
    data = full()
    data[spelling] = data.pop(field)
    assert_same(load(data), load(full()))
    assert f"{spelling} as {field}" in account(data)


def test_the_parts_of_a_dict_and_a_mask_may_be_spelled_otherwise_too():
    env_info = EnvSpec(None, spaces.Dict(a=ENV_INFO.observation_space), ENV_INFO.action_space)
    data = clean(observations={"a": clean()["observations"]}, **{"next_obs/a": FOLLOWING})
    assert_same(load(data, env_info), load(full()))
    with dataset_files.opened(clean(actions=np.zeros(7, int), action_mask=np.ones((7, 2)))) as columns:
        assert convert.spec_from_columns(columns).masked


@pytest.mark.parametrize("typo", ["timeoutz", "next_observatons", "action_maks"])
def test_a_name_that_only_comes_near_is_refused(typo):
    with pytest.raises(ValueError, match=f"has '{typo}' and no"):
        load(clean(timeouts=None, **{typo: np.zeros(7)}))


def test_every_field_is_accounted_for():
    extras = dict.fromkeys(["states", "next_states", "next_actions", "returns", "action_masks"], np.ones(7))
    assert account(clean(**extras)) == (
        "Fields used from the dataset: actions, observations, rewards, terminals, timeouts. "
        "Not used: action_masks, next_actions, next_states, returns, states."
    )


def test_a_time_limit_that_sets_both_dones_and_timeouts_is_no_termination():
    both = clean()["terminals"] | clean()["timeouts"]
    assert_same(load(full(terminals=None, dones=both.astype(np.float32))), load(full()))
    assert "name it 'dones'" in account(full(terminals=np.ones(7), timeouts=both))


def in_a_buffer(data, unfilled):
    return {name: np.concatenate([rows, np.zeros_like(rows[:unfilled])]) for name, rows in data.items()}


@pytest.mark.parametrize("unfilled", [1, 5])
def test_a_buffers_unfilled_rows_are_left_out(unfilled):
    assert_same(load(in_a_buffer(full(), unfilled)), load(full()))
    assert f"{unfilled} of the dataset's" in account(in_a_buffer(clean(), unfilled))


@pytest.mark.parametrize("axis", [0, 1])
def test_several_envs_side_by_side_are_read_one_after_another(axis):
    one = full()
    other = {**one, "observations": -one["observations"], "next_observations": -FOLLOWING}
    side_by_side = {name: np.stack([one[name], other[name]], axis) for name in one}
    expected = load({name: np.concatenate([one[name], other[name]]) for name in one})
    assert_same(load(in_a_buffer(side_by_side, 2)), expected)
    padded = {name: np.stack([in_a_buffer(each, 6)[name] for each in (one, other)], axis) for name in one}
    assert_same(load(padded), expected)
    del side_by_side["next_observations"]
    with pytest.raises(ValueError, match=r"could be \(steps, envs\).*swapaxes"):
        load(side_by_side)


def test_a_second_axis_that_may_count_envs_is_not_taken_for_part_of_the_spaces():
    data = {"observations": np.ones((9, 4, 2)), "actions": np.ones((9, 4, 1))}
    with pytest.raises(ValueError, match=r"as \(steps, envs\)"), dataset_files.opened(data) as columns:
        convert.spec_from_columns(columns)
    with pytest.raises(ValueError, match=r"as \(steps, envs\)"):
        load(data, rewards=False)
    frames = {"observations": np.ones((9, 4, 8)), "actions": np.ones((9, 4))}
    with dataset_files.opened(frames) as columns:
        assert convert.spec_from_columns(columns).action_space.shape == (4,)


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv", b"x,y,action\n"), ("a.parquet", b"PAR1"), ("a", b"PAR1")]
)
def test_a_table_is_refused_with_the_way_to_convert_it(name, start, tmp_path):
    (tmp_path / name).write_bytes(start)
    with pytest.raises(ValueError, match=r"is a table.*np\.savez"):
        load(tmp_path / name)
