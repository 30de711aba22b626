"""The pieces of the accelerator's form give what the CPU's do. All of this runs on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.core import accelerator
from repertory.runtime import jaxprs

pytestmark = [pytest.mark.oldest, pytest.mark.usefixtures("accelerator_form")]


def test_the_platform_chooses_the_form_unless_the_environment_does(monkeypatch):
    for form, platform, expected in [("", "gpu", True), ("", "cpu", False), ("cpu", "tpu", False)]:
        monkeypatch.setenv(accelerator.FORM, form)
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        assert accelerator.in_use() == expected
    monkeypatch.setenv(accelerator.FORM, "gpu")
    with pytest.raises(ValueError, match="REPERTORY_FORM should be cpu or accelerator, not 'gpu'"):
        accelerator.in_use()


@pytest.mark.parametrize("size", [0, 1, 257, 256, 17 * 31, 4096 * 24])
def test_an_order_has_every_index_once(size):
    order = jax.jit(accelerator.permutation, static_argnums=1)(jax.random.PRNGKey(size), size)
    np.testing.assert_array_equal(np.sort(order), np.arange(size))


def test_an_order_without_a_sort_is_as_mixed_as_one_with_it():
    keys, size = jax.random.split(jax.random.PRNGKey(0), 4000), 16 * 20
    draw = jax.jit(jax.vmap(lambda key: accelerator.permutation(key, size)))
    assert "sort" not in str(draw.trace(keys).jaxpr)
    minibatch = np.argsort(draw(keys)) // 80  # That of each step, with four to an epoch.
    assert np.abs((minibatch == 0).mean(0) - 1 / 4).max() < 0.035
    # Neighbours in time, and the same time in two rollouts, share a minibatch as often as any two steps do.
    for gap in 1, 16, 20:
        assert (minibatch[:, gap:] == minibatch[:, :-gap]).mean() == pytest.approx(79 / 319, abs=0.004)


@settings(max_examples=8)
@given(st.integers(1, 9), st.booleans(), st.integers(0, 2**32 - 1))
def test_a_recurrence_equals_its_loop(length, reverse, seed):
    factors, terms = np.random.default_rng(seed).uniform(-1, 1, (2, 3, length)).astype(np.float32)
    expected, x = np.zeros_like(terms), 0
    for t in reversed(range(length)) if reverse else range(length):
        expected[:, t] = x = factors[:, t] * x + terms[:, t]
    found = jax.jit(accelerator.recurrence, static_argnums=2)(factors, terms, reverse)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_one_gather_for_each_dtype_takes_a_minibatch():
    batch = {
        "floats": [np.arange(12.0, dtype=np.float32).reshape(4, 3), np.arange(4.0, dtype=np.float32)],
        "empty": np.zeros((4, 0), np.float32),
        "flags": np.array([[True], [False], [True], [True]]),
        "image": np.arange(4 * 2000, dtype=np.float32).reshape(4, 40, 50),
    }
    pick, picks = jax.jit(lambda batch, picks: accelerator.row_picker(batch)(picks)), np.array([3, 1])
    expected = jax.tree.map(lambda leaf: leaf[picks], batch)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), pick(batch, picks), expected)
    assert str(pick.trace(batch, picks).jaxpr).count(" gather[") == 3  # The image is too large to join.


def test_a_scan_that_joins_its_carry_and_outputs_gives_the_same():
    def body(carry, x):
        new = {"a": carry["a"] * x, "b": carry["b"] + carry["a"].sum(), "n": carry["n"] + 1}
        return {**new, "key": jax.random.fold_in(carry["key"], 1)}, (
            new,
            x > 1,
            jax.random.uniform(carry["key"]),
        )

    start = {"a": jnp.ones((2, 3)), "b": jnp.zeros(()), "n": jnp.int32(0), "key": jax.random.key(0)}
    found, expected = (
        jax.tree.leaves(scan(body, start, jnp.arange(1.0, 5)))
        for scan in (lambda *given: accelerator.scan(*given, joins_carry=True), jax.lax.scan)
    )
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert all((a == b).all() for a, b in zip(found, expected, strict=True))


def _loops(traced):
    return [each for each in traced.eqns if each.primitive.name == "scan"]


@pytest.mark.parametrize(("copies", "draws_in_the_loop"), [(1, False), (10**9, True)])
def test_random_numbers_are_drawn_before_the_loop_if_they_fit_and_are_the_same(copies, draws_in_the_loop):
    def walk(scan, scale):
        @jax.jit
        def step(position, key):
            noise, choice = jax.random.split(key)
            position = jax.nn.relu(position + scale * jax.random.normal(noise, (3,)))
            return position, (jax.random.categorical(choice, position), jax.random.bits(noise), 7)

        return scan(step, jnp.zeros(3), jax.random.split(jax.random.PRNGKey(0), 12))

    def ahead(scale):
        return walk(lambda *given: jaxprs.scan_drawing_first(*given, copies), scale)

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), jax.jit(ahead)(2.0), walk(jax.lax.scan, 2.0)
    )
    (loop,) = _loops(jax.make_jaxpr(ahead)(2.0))
    assert ("random_bits" in str(loop.params["jaxpr"])) == draws_in_the_loop and loop.params["unroll"] == 6


def test_a_loops_operations_count_for_each_turn():
    def repeated(x, turns):
        return jax.lax.scan(lambda x, _: (jax.jit(lambda x: jnp.sin(x) * x)(x), None), x, length=turns)[0]

    counts = [jaxprs.operations(jax.make_jaxpr(repeated, static_argnums=1)(1.0, turns)) for turns in (1, 201)]
    assert counts[1] - counts[0] == 400
