import json

import haiku as hk
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from repertory.core import Task, networks
from repertory.core.errors import UsageError
from repertory.core.spaces import MASK_KEY, leaves, pick
from repertory.envs import masks
from repertory.envs.actions import Actions
from repertory.envs.observations import Observations
from repertory.envs.space_json import from_json, to_json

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


@given(any_space)
def test_any_observation_keeps_its_values(space):
    space.seed(0)
    value = space.sample()
    encoded = encode(Observations(space), value)
    for path, leaf in leaves(space):
        np.testing.assert_allclose(
            pick(encoded, path)[0] + getattr(leaf, "start", 0), pick(value, path), 1e-6
        )


@given(any_space, st.booleans())
def test_any_nesting_of_actions_round_trips_through_the_array_that_agents_see(space, joint):
    space.seed(0)
    members = [space.sample() for _ in range(3)]
    can_be_joint = Actions(space).is_nested and isinstance(Actions(space).seen, spaces.MultiDiscrete)
    actions = Actions(space, joint and can_be_joint)
    encoded = actions.encode(jax.tree.map(lambda *each: np.stack(each), *members))
    assert all(actions.seen.contains(row) for row in encoded)
    # A saved policy knows the space only from its JSON, and an export decodes under jit.
    saved = Actions(from_json(to_json(space)), actions.joint)
    traced = jax.jit(saved.decode)(encoded)
    for index, (member, decoded) in enumerate(zip(members, saved.for_each_env(encoded), strict=True)):
        assert not actions.is_nested or space.contains(decoded)
        for path, _ in leaves(space):
            for found in (pick(decoded, path), pick(traced, path)[index]):
                np.testing.assert_allclose(np.float64(found), np.float64(pick(member, path)), atol=1e-4)


@pytest.mark.slow
@settings(max_examples=12)
@given(any_space, st.integers(0, 99))
def test_a_masked_policy_over_any_nesting_takes_only_allowed_options(space, seed):
    actions, random = Actions(space), np.random.default_rng(seed)
    assume(actions.choices)
    only = [random.integers(size) for size in actions.choices]
    mask = np.concatenate([np.arange(size) == each for size, each in zip(actions.choices, only, strict=True)])
    task = Task(observation_space=masks.folded_space(spaces.Discrete(1), space), action_space=actions.seen)

    def sample():
        policy = networks.action_distribution(actions.seen, np.ones((1, 1), np.float32))
        return networks.within_mask(task, {MASK_KEY: mask[None]}, policy).sample(seed=hk.next_rng_key())

    network, key = hk.transform(sample), jax.random.key(seed)
    action = jax.jit(lambda key: network.apply(network.init(key), key))(key)
    assert actions.chosen(np.asarray(action)).tolist() == [only]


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
    with pytest.raises(UsageError, match=r"action\[1\] is of type Sequence"):
        Actions(spaces.Tuple([spaces.Discrete(2), spaces.Sequence(spaces.Discrete(2))]))
