"""What is done for speed alone must leave every number as it was."""

import subprocess
import sys

import haiku as hk
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import repertory
from repertory.core import Agent, Policy, Queue, Report, networks
from repertory.core.networks import _NARROW, _narrow_product
from repertory.runtime import cpu_kernels, xla
from repertory.runtime.xla import BackgroundCompile


def normal(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_close(found, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), found, expected)


@pytest.mark.parametrize("size", range(1, _NARROW + 1))
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_a_narrow_product_has_the_usual_derivatives(leading, size):
    x, dx, w, dw, dy = normal(size, *[(*leading, 7)] * 2, *[(7, size)] * 2, (*leading, size))

    @jax.jit
    def found():
        return jax.jvp(_narrow_product, (x, w), (dx, dw)), jax.vjp(_narrow_product, x, w)[1](dy)

    backwards = dy @ w.T, x.reshape(-1, 7).T @ dy.reshape(-1, size)
    assert_close(found(), ((x @ w, dx @ w + x @ dw), backwards))


def test_a_narrow_product_can_be_differentiated_twice_as_a_gradient_penalty_does():
    def penalty(product, x, w):
        return jnp.sum(jax.grad(lambda x: jnp.sum(jnp.tanh(product(x, w))))(x) ** 2)

    gradient = jax.jit(jax.grad(penalty, argnums=(1, 2)), static_argnums=0)
    arguments = normal(0, (5, 7), (7, 1))
    assert_close(gradient(_narrow_product, *arguments), gradient(jnp.matmul, *arguments), 1e-4)


def test_a_narrow_layer_has_haikus_parameters_so_either_opens_the_others():
    (x,), key = normal(0, (5, 7)), jax.random.key(0)
    init = hk.initializers.VarianceScaling(1.0, "fan_in", "uniform")
    ours = hk.transform(lambda x: networks.head(hk.Linear(7)(x), 2))
    theirs = hk.transform(lambda x: hk.Sequential([hk.Linear(7), hk.Linear(2, w_init=init)])(x))
    params = theirs.init(key, x)
    assert_close(ours.init(key, x), params)
    params = jax.tree.map(lambda leaf: leaf + 1, params)  # Biases start at zero.
    assert_close(ours.apply(params, key, x), theirs.apply(params, key, x))


@pytest.mark.parametrize(
    ("image", "kernel", "layouts", "more"),
    [
        ((2, 9, 8, 3), (3, 2, 3, 4), ("NHWC", "HWIO", "NHWC"), {"window_strides": (2, 1)}),
        ((2, 4, 7, 6), (6, 2, 3, 3), ("NCHW", "OIHW", "NCHW"), {"feature_group_count": 2}),
        ((2, 3, 9), (4, 3, 2), ("NCH", "OIH", "NHC"), {"window_strides": (1,), "rhs_dilation": (2,)}),
        ((2, 3, 9, 8), (4, 3, 3, 2), ("NCHW", "OIHW", "NCHW"), {"padding": "VALID"}),  # It becomes a product.
    ],
)
def test_convolutions_in_a_loop_are_laid_out_channels_last_with_the_same_results(
    image, kernel, layouts, more
):
    def loss(x, w):
        settings = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": layouts, **more}
        return jnp.mean(jnp.tanh(jax.lax.conv_general_dilated(x, w, **settings)))

    def descend(x, w):
        def step(pair, due):
            return jax.lax.cond(due, lambda: jax.grad(loss, (0, 1))(*pair), lambda: pair), loss(*pair)

        return jax.lax.scan(step, (x, w), np.array([False, True]))

    def layouts_in(function):
        lines = jax.jit(function).lower(*arguments).as_text().splitlines()
        return {
            line.split("dim_numbers = ")[1].split(", window")[0] for line in lines if "dim_numbers" in line
        }

    arguments, rewritten = normal(0, image, kernel), cpu_kernels.with_fast_kernels(descend)
    assert_close(jax.jit(rewritten)(*arguments), jax.jit(descend)(*arguments))
    space = ", ".join(map(str, range(len(image) - 2)))
    assert layouts_in(rewritten) == {f"[b, {space}, f]x[{space}, i, o]->[b, {space}, f]"}
    assert len(layouts_in(descend)) > 1


@pytest.mark.parametrize(
    ("pool", "shape", "window", "strides", "padding", "is_rewritten"),
    [
        (hk.max_pool, (2, 8, 7, 3), (1, 3, 3, 1), (1, 2, 2, 1), "SAME", True),
        (hk.max_pool, (2, 3, 9, 8), (1, 1, 2, 4), (1, 1, 3, 1), "VALID", True),
        (hk.max_pool, (2, 9, 3), (1, 2, 1), (1, 2, 1), "VALID", True),
        (hk.max_pool, (2, 9, 3), (1, 9, 1), (1, 1, 1), "VALID", False),
        (hk.max_pool, (2, 1, 3), (1, 3, 1), (1, 1, 1), "VALID", False),  # Nothing is left of the image.
        (
            lambda x, *more: jax.lax.reduce_window(x, np.inf, jax.lax.min, *more),
            (9,),
            (3,),
            (2,),
            "SAME",
            False,
        ),
    ],
)
def test_rewritten_max_pooling_has_xlas_own_gradient_even_at_ties(
    pool, shape, window, strides, padding, is_rewritten
):
    def loss(x):
        pooled = pool(x, window, strides, padding)
        return jnp.sum(pooled * normal(1, pooled.shape)[0])

    x = np.round(normal(0, shape)[0]) - 3
    rewritten = jax.jit(cpu_kernels.with_fast_kernels(jax.grad(loss)))
    assert_close(rewritten(x), jax.jit(jax.grad(loss))(x))
    assert ("select_and_scatter" not in rewritten.lower(x).as_text()) == is_rewritten


AFTER_A_LOOP = """
import jax, jax.numpy as jnp
from repertory.runtime.xla import BackgroundCompile

def function(x, w):
    w, x = jax.lax.fori_loop(0, 3, lambda _, pair: (jnp.tanh(pair[0]), pair[1] + 1), (w, x))
    return x @ w

arguments = jnp.zeros((512, 256)), jnp.ones((256, 256))
print(BackgroundCompile(jax.jit(function), *arguments, small=3).ready()(*arguments)[0, 0])
"""


@pytest.mark.oldest
def test_a_product_with_weights_that_left_a_loop_does_not_abort_the_compiler(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    printed = subprocess.check_output([sys.executable, "-c", AFTER_A_LOOP], timeout=60)
    assert float(printed) == pytest.approx(256 * 3 * np.tanh(np.tanh(np.tanh(1))), rel=1e-4)


@pytest.mark.oldest
def test_the_users_own_xla_flags_win(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 6, 2))
    lowered = jax.jit(jnp.sin).lower(1.0)
    assert xla.for_small_arrays(lowered, 3)["xla_cpu_use_thunk_runtime"] is False
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_use_thunk_runtime=true")
    assert "xla_cpu_use_thunk_runtime" not in xla.for_small_arrays(lowered, 3)


@pytest.mark.oldest
def test_small_arrays_of_16_bits_are_convolved_and_summed_as_usual():
    def function(x, w):
        return jax.lax.conv(x, w, (1, 1), "SAME"), x.reshape(4, -1) @ x.reshape(-1, 4)

    arguments = [jnp.asarray(each, jnp.bfloat16) for each in normal(0, (4, 32, 8, 8), (32, 32, 3, 3))]
    found = BackgroundCompile(jax.jit(function), *arguments, small=3).ready()(*arguments)
    assert_close(*jax.tree.map(np.float32, (found, jax.jit(function)(*arguments))))


@jax.tree_util.register_static
class MadeByInit:
    pass


@pytest.mark.parametrize(
    "where", [{"launcher": "inline"}, pytest.param({"inference": "learner"}, marks=pytest.mark.slow)]
)
def test_a_state_may_hold_what_init_made_and_a_greedy_policy_may_drop_its_extras(where, tmp_path):
    def act(params, carry, obs, context, key):
        return jnp.zeros(len(obs), int), carry, {} if context.greedy else {"ones": jnp.ones(len(obs))}

    def update(state, batches, context, key):
        return state, Report({"ones": jnp.mean(batches["experience"].extras["ones"])})

    def make_agent(task):
        return Agent(
            sources={"experience": Queue(length=4, batch=2)},
            policy=Policy(act),
            init=lambda key: (jnp.zeros(1), MadeByInit()),
            update=update,
            publish=lambda state: state,
        )

    options = {"steps": 32, "eval_episodes": 1, "out": tmp_path, **where}
    result = repertory.train(make_agent, "CartPole-v1", **options)
    assert result.restarts == 0 and 5 < result.eval_return < 15
    assert harness.last(tmp_path, "ones") == 1


ENV_THAT_CALLS_JAX = """
import os, gymnasium, jax, numpy as np
from repertory.runtime.xla import BackgroundCompile

class Calling(gymnasium.Wrapper):
    def step(self, action):
        if not hasattr(self, "said"):
            x = jax.block_until_ready(jax.device_put(np.ones((500, 500), np.float32)))
            self.said = BackgroundCompile(jax.jit(lambda x: x @ x @ x), x, small=1).ready()(x).is_ready()
            with open("said", "a") as file:
                print(self.said, os.environ["NPROC"], file=file)
        return super().step(action)

def make():
    return Calling(gymnasium.make("CartPole-v1"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["inline", "processes"])
def test_the_command_lines_actors_run_their_calls_in_their_own_thread_alone(launcher, tmp_path):
    (tmp_path / "calling.py").write_text(ENV_THAT_CALLS_JAX)
    words = f"train a2c calling.py:make --steps 100 --actors 1 --eval-episodes 0 --launcher {launcher}"
    subprocess.run([sys.executable, "-m", "repertory", *words.split()], cwd=tmp_path, timeout=100, check=True)
    assert set((tmp_path / "said").read_text().split()) == {"True", "1"}


@pytest.mark.slow
def test_a_process_first_compiles_in_the_calling_thread():
    """Two threads that both made XLA's first use of LLVM could crash the process."""
    script = """
import threading
import jax
from repertory.runtime.xla import BackgroundCompile

def note(event, *_, **__):
    if event.endswith("backend_compile_duration"):
        print(threading.current_thread() is threading.main_thread())

jax.monitoring.register_event_duration_secs_listener(note)
for function in (jax.lax.sin, jax.lax.cos):
    BackgroundCompile(jax.jit(function), jax.ShapeDtypeStruct((3,), "float32")).ready()
"""
    done = harness.python("-c", script)
    assert done.stdout.split() == ["True", "False", "False"], done.stderr
