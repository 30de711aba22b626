"""Trees of arrays in a few shared buffers."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.acting.policy_runner import TreeBuffers

leaves = st.tuples(
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.sampled_from([np.float32, np.int32, np.uint32, np.uint8, np.int16, bool]),
)


@settings(max_examples=15)
@given(st.lists(leaves, max_size=5))
def test_tree_buffers_give_back_what_went_in_on_either_side_of_a_compiled_call(described):
    random = np.random.default_rng(0)
    tree = [np.asarray(100 * random.random(shape)).astype(dtype) for shape, dtype in described]
    layout = TreeBuffers(tree)
    buffers = layout.buffers(rows=2)
    for view, leaf in zip(layout.split(buffers), tree, strict=True):
        view[1] = leaf
    results = jax.jit(lambda row: layout.join(layout.split(row)))([buffer[1] for buffer in buffers])
    for buffer, result in zip(buffers, results, strict=True):
        buffer[0], buffer[1] = result, 0
    for view, leaf in zip(layout.split(buffers), tree, strict=True):
        np.testing.assert_array_equal(view[0, ...], leaf, strict=True)
