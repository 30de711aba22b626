import json

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from repertory.core import networks
from repertory.core.envs.space_json import from_json, to_json
from repertory.core.envs.spaces import Actions, Observations
from repertory.core.errors import UsageError

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, np.uint32])
leaf_spaces = st.one_of(
    st.builds(
        lambda shape, dtype, high: spaces.Box(0, high, shape, dtype), shapes, dtypes, st.integers(1, 200)
    ),
    st.builds(lambda shape: spaces.Box(-np.inf, np.inf, shape), shapes),
    st.builds(lambda shape: spaces.Box(0, 1, shape, bool), shapes),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 9), st.integers(-5, 5)),
    st.builds(
        lambda n: spaces.MultiDiscrete(n, start=[-2] * len(n)),
        st.lists(st.integers(1, 4), min_size=1, max_size=3),
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([3, (2, 2)])),
)
any_space = st.recursive(
    leaf_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zyx"), parts, min_size=1).map(
            lambda d: spaces.Dict(list(d.items()))
        )
    ),
    max_leaves=5,
)


def encode(observations, value):
    arrays = observations.empty(1)
    observations.write(arrays, 0, value)
    return observations.nest(arrays)


@given(any_space)
def test_any_observation_lands_in_the_space_that_agents_see(space):
    space.seed(0)
    observations = Observations(space)
    value = space.sample()
    assert observations.batch_shape(value) == ()
    encoded = encode(observations, value)
    assert observations.seen.contains(jax.tree.map(lambda leaf: leaf[0, ...], encoded))
    assert all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves(encoded))
    assert jax.eval_shape(lambda obs: networks.features(observations.seen, obs, "flat"), encoded).ndim == 2


@given(any_space)
def test_a_space_survives_strict_json(space):
    assert from_json(json.loads(json.dumps(to_json(space), allow_nan=False))) == space


@given(leaf_spaces, st.floats(0, 50))
def test_any_action_lands_in_the_envs_own_space_and_dtype(space, wildness):
    actions = Actions(space)
    actions.seen.seed(0)
    chosen = np.stack([actions.seen.sample() for _ in range(4)])
    if isinstance(space, spaces.Box):
        chosen = chosen * np.float32(wildness)
    decoded = actions.decode(chosen)
    assert decoded.dtype == space.dtype
    assert all(space.contains(decoded[i, ...]) for i in range(4))


def test_each_bounded_dimension_spans_minus_one_to_one_and_the_rest_pass_through():
    top = np.finfo(np.float32).max
    actions = Actions(spaces.Box(np.float32([0, -10, 2, -top]), np.float32([1, 30, np.inf, top])))
    decoded = actions.decode(np.float32([[-1, 1, 0, -7], [0.5, 0, 9, 7]]))
    np.testing.assert_allclose(decoded, [[0, 30, 2, -7], [0.75, 10, 9, 7]])


def test_dict_keys_match_by_name_whatever_their_order():
    observations = Observations(spaces.Dict([("b", spaces.Discrete(9)), ("a", spaces.Discrete(9, start=1))]))
    assert (
        encode(observations, {"a": 3, "b": 7}) == encode(observations, {"b": 7, "a": 3}) == {"a": 2, "b": 7}
    )


def test_features_are_one_hot_choices_and_scaled_bytes():
    space = spaces.Tuple(
        [spaces.Discrete(3), spaces.Box(0, 255, (2,), np.uint8), spaces.MultiDiscrete([2, 2])]
    )
    obs = np.array([2]), np.uint8([[51, 255]]), np.array([[1, 0]])
    np.testing.assert_allclose(
        networks.features(space, obs, "auto"), [[0, 0, 1, 0.2, 1, 0, 1, 1, 0]], rtol=1e-6
    )


def test_unsupported_spaces_are_named_by_their_gymnasium_type():
    with pytest.raises(UsageError, match="type Text"):
        Observations(spaces.Dict(mission=spaces.Text(5)))
    with pytest.raises(UsageError, match="type Tuple"):
        Actions(spaces.Tuple([spaces.Discrete(2)]))
