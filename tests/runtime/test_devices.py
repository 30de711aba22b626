"""The learner on several devices and in bfloat16, and everything else off the accelerator."""

import functools
import json
import os

import envs
import harness
import jax
import launching
import numpy as np
import pytest

import repertory
from repertory import cli
from repertory.loops import fused_update
from repertory.runtime import seeds, trees

FOUR = {**os.environ, "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=4"}
COMPARE = """
import json, sys
import harness, jax, numpy as np
from repertory.loops import fused_update
from repertory.runtime import seeds, trees
from repertory.runtime.devices import Devices
from repertory.runtime.nodes import Node
from repertory.loops.actor import Rollout

agent, env, settings = json.loads(sys.argv[1])
_, experiment, sampler = harness.prepare(agent, env, **settings)
plan, random = experiment.plan, np.random.default_rng(0)
state = jax.jit(lambda key: trees.without_weak_types(experiment.agent.init(key)))(seeds.random_key(0))
rollout, params = Rollout(experiment.actor_setup, Node("actor")), experiment.agent.publish(state)
items = np.concatenate([rollout.gather(params, 0) for _ in range(plan.batch // plan.envs_per_actor)])
fetch = fused_update.Fetch(plan.pack, 0, items, random.uniform(0.05, 1, len(items)))
windows = sampler.draw(0, plan.pack) if sampler else {}
context = fused_update.make_context(experiment, 0, 0, 0)
inputs = fused_update.make_inputs(experiment, fetch, windows, context, random)

def update(count, inputs):
    devices = Devices(count, experiment.batches)
    arguments = devices.put(state), inputs.on(devices)
    assert count == 1 or len(arguments[1].importance.addressable_data(0)) == len(items) // count
    compiled = fused_update.jit(fused_update.updates, experiment, devices).lower(*arguments).compile()
    assert ("all-reduce" in compiled.as_text()) == (count > 1)
    return jax.tree.leaves(compiled(*arguments))

one, four = update(1, inputs), update(4, inputs)
for a, b in zip(one, four, strict=True):
    assert b.is_fully_replicated and len(b.devices()) == 4
    np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)
unweighted = update(1, inputs._replace(importance=np.ones(len(items), np.float32)))
assert not all(np.allclose(a, b, rtol=1e-3, atol=1e-5) for a, b in zip(one, unweighted))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        pytest.param(
            "dqn",
            "CartPole-v1",
            {"agent.batch": 16, "agent.pack": 2, "agent.optimiser": "sgd"},
            marks=pytest.mark.ci,
        ),
        ("ppo", "Pendulum-v1", {"agent.length": 16, "agent.minibatch": 32, "agent.epochs": 2}),
        ("a2c+gail", "CartPole-v1", {"dataset": str(harness.FIXTURES / "dataset-1.npz")}),
    ],
)
def test_four_devices_equal_one_with_importance_weights_and_normalisers(agent, env, settings):
    case = json.dumps([agent, env, {**harness.SMALL, **settings}])
    done = harness.python("-c", COMPARE, case, env=FOUR, cwd=harness.SUPPORT)
    assert done.returncode == 0, done.stderr


def test_a_batch_that_does_not_divide_and_devices_that_are_not_there_are_refused(tmp_path, capsys):
    words = [
        "train",
        harness.TICKER,
        "CartPole-v1",
        "--launcher",
        "inline",
        "--out",
        str(tmp_path),
        "--devices",
    ]
    assert (cli.main([*words, "3"]), cli.main([*words, "2"])) == (2, 2)
    said = capsys.readouterr().err
    assert (
        "batch of 4 from 'experience' does not divide among 3" in said and "the learner has 1 (cpu)" in said
    )


@pytest.mark.slow
def test_the_learner_takes_every_device_and_its_run_resumes_on_fewer(tmp_path):
    words = ["-m", "repertory", "train", "dqn", f"{launching.ENVS}:Delayed", "--launcher", "processes"]
    words += ["--out", tmp_path, "--steps", 2500]
    words += ["--agent.hidden", 16, "--agent.learning-rate", 0.01, "--actors", 1, "--eval-every", 2500]
    refused = harness.python(*words, "--agent.batch", 30, env=FOUR)
    assert refused.returncode == 2 and "does not divide among 4" in refused.stderr
    done = harness.python(*words, env=FOUR)
    assert done.returncode == 0, done.stderr
    assert "The learner runs on 4 x cpu" in done.stderr and harness.result(tmp_path)["eval_return"] == 1
    assert repertory.resume(tmp_path, steps=2800, launcher="inline").eval_return == 1


# Acting must leave the plug-in alone, and the user's own later use of JAX must still find it.
LOADER = """
import os, jax, numpy, repertory
policy = repertory.load_policy("run")
for shape in (4, (3, 4), (3, 4), 4):
    policy(numpy.ones(shape))
print(os.path.exists("touched"))
jax.devices()
policy(numpy.ones((2, 4))), policy(numpy.ones(4))
print(os.path.exists("touched"))
"""


@pytest.mark.slow
def test_a_loaded_policy_leaves_the_accelerator_alone(tmp_path):
    options = {"steps": 100, "eval_episodes": 0, "launcher": "inline", **harness.SMALL}
    repertory.train("dqn", "CartPole-v1", out=tmp_path / "run", **options)
    done = harness.python("-c", LOADER, env=launching.with_pretend_accelerator(tmp_path), cwd=tmp_path)
    assert done.stdout == "False\nTrue\n", done.stderr


@pytest.mark.parametrize(("precision", "halved"), [("float32", False), ("bfloat16", True)])
def test_bfloat16_is_for_wide_layers_and_leaves_the_state_in_float32(precision, halved):
    experiment = harness.experiment("dqn", "CartPole-v1", precision=precision)
    state = jax.eval_shape(
        lambda key: trees.without_weak_types(experiment.agent.init(key)), seeds.random_key(0)
    )
    traced = jax.jit(functools.partial(fused_update.updates, experiment)).trace(
        state, fused_update.blank_inputs(experiment, {})
    )
    program = str(traced.jaxpr)
    assert ("bf16[64,128] = dot_general" in program) == halved and "bf16[64,2]" not in program
    assert {np.dtype(leaf.dtype).name for leaf in jax.tree.leaves(traced.out_info)} == {"float32", "int32"}


@pytest.mark.slow
def test_it_learns_in_bfloat16(tmp_path):
    options = {"steps": 2500, "agent.hidden": [32, 32], "launcher": "inline", "precision": "bfloat16"}
    assert harness.train_from_a_bad_start("dqn", envs.Delayed, out=tmp_path, **options).eval_return == 1
